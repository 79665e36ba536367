"""R's formulas and expressions: tokens, syntax tree, terms, evaluation and rendering to R."""

"""The native backend: R's lm, glm and coxph, and their formulas, in numpy."""

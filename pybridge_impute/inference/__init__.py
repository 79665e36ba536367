"""Models fitted to multiple imputations, and their pooling."""

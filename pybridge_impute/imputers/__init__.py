"""The built-in imputation methods."""

"""Reference-based imputation of a continuous outcome in a trial with dropout."""

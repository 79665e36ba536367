"""The framework that every method shares: the estimator, its job, its result and their storage."""

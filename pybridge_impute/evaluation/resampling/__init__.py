"""The bootstrap, with imputation inside each resample."""

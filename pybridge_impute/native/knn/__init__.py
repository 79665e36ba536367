"""VIM's nearest-neighbour imputation."""

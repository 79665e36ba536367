"""Operations that build an imputation: import, derived columns, filtering and concatenation."""

"""Multiple imputation by chained equations, compatible with R's mice."""

impute <- function(data, arguments) {
  # missForest takes only numbers and factors.
  data[] <- lapply(data, function(x) if (is.logical(x)) factor(x, c(FALSE, TRUE)) else x)
  result <- muffle_warnings(
    "five or fewer unique values",
    call_with_data(quote(missForest::missForest), data, arguments)
  )
  c(extract_imputed_cells(data, result$ximp), list(oob_error = as.double(result$OOBerror)))
}

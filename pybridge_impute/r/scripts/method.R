# A method that is one R function. Its code may attach packages, so the worker is reset after it.

user <- load_script("user")

impute <- function(code, data, arguments) {
  on.exit(user$reset())
  method <- eval(parse(text = code, keep.source = FALSE), globalenv())
  result <- call_with_data(quote(method), data, arguments)
  tables <- if (is.data.frame(result)) list(result) else result
  list(tables = unname(lapply(tables, validate_and_extract_cells, data = data)), details = attr(result, "details"))
}

validate_and_extract_cells <- function(completed, data) {
  if (!is.data.frame(completed) || nrow(completed) != nrow(data) || !all(names(data) %in% names(completed))) {
    stop("the method must return a data frame with every row and column", call. = FALSE)
  }
  unname(Map(function(original, imputed, name) {
    before <- encode_values(original)
    after <- encode_values(if (is.logical(original) && is.factor(imputed)) as.logical(imputed) else imputed, like = original)
    if (!isTRUE(all.equal(before[!is.na(original)], after[!is.na(original)], tolerance = 1e-6))) {
      stop("the method changed observed values in ", name, ", or the order of the rows", call. = FALSE)
    }
    after[is.na(original)]
  }, data, completed[names(data)], names(data)))
}

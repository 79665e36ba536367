deparse_arguments <- function(arguments) {
  lapply(arguments, function(value) {
    # Use decimal digits if they round-trip exactly, and otherwise hexadecimal.
    options <- c("keepNA", "niceNames", "showAttributes")
    exact <- isTRUE(all.equal(eval(str2lang(deparse1(value, control = options))), value, tolerance = 0))
    lines <- deparse(value, width.cutoff = 70, control = c(options, if (!exact) "hexNumeric"))
    paste(trimws(lines), collapse = "\n    ")
  })
}

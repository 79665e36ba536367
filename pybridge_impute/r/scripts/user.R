# Evaluation of user code. The R session is reset after each call.

initial_options <- options()
initial_search <- search()
initial_directory <- getwd()

reset <- function() {
  while (sink.number() > 0) sink()
  grDevices::graphics.off()
  for (name in setdiff(search(), initial_search)) detach(name, character.only = TRUE, force = TRUE)
  options(initial_options)
  setwd(initial_directory)
  rm(list = setdiff(ls(globalenv(), all.names = TRUE), ".Random.seed"), envir = globalenv())
}

# Converts `value` recursively to types that can be sent to Python, with strings in UTF-8.
to_portable <- function(value) {
  if (inherits(value, "mids")) value <- load_script("mids")$serialize_mids(value)
  if (inherits(value, "POSIXlt")) return(as.POSIXct(value))
  if (is.character(value)) return(enc2utf8(value))
  if (is.factor(value)) levels(value) <- enc2utf8(levels(value))
  if (typeof(value) == "list") {
    saved_attributes <- attributes(value)
    value <- lapply(unclass(value), to_portable)
    attributes(value) <- saved_attributes
  }
  value
}

# Builds the mids objects among the variables.
build_variables <- function(value) {
  if (inherits(value, "mids_parts")) return(load_script("mids")$build_mids(value))
  if (identical(class(value), "list")) lapply(value, build_variables) else value
}

evaluate <- function(code, variables, directory) {
  on.exit(reset())
  setwd(directory)
  list2env(build_variables(variables), globalenv())
  eval(parse(text = code, keep.source = FALSE), globalenv())
}

run <- function(code, variables, directory) {
  structure(list(to_portable(evaluate(code, variables, directory))), class = "for_user")
}

impute <- function(code, data, arguments, directory) {
  on.exit(reset())
  setwd(directory)
  imputer <- eval(parse(text = code, keep.source = FALSE), globalenv())
  if (!is.function(imputer)) stop("the code must end in a function of the data", call. = FALSE)
  result <- call_with_data(quote(imputer), data, arguments)
  if (inherits(result, "mids")) result <- mice::complete(result, "all")
  if (is.data.frame(result) || is.matrix(result)) result <- list(result)
  unname(lapply(result, function(table) to_portable(as.data.frame(table))))
}

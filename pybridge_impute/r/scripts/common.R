# Functions that every script can use.

# Base functions that the older R of an environment lacks.
if (getRversion() < "4.0") {
  str2lang <- function(s) parse(text = s, keep.source = FALSE)[[1]]
  deparse1 <- function(expr, ...) paste(deparse(expr, width.cutoff = 500L, ...), collapse = " ")
  list2DF <- function(x, nrow = max(0L, lengths(x))) structure(x, class = "data.frame", row.names = seq_len(nrow))
}

get_versions <- function(packages) {
  package_versions <- lapply(stats::setNames(nm = packages), function(name) getNamespaceVersion(name)[[1]])
  blas <- basename(normalizePath(extSoftVersion()[["BLAS"]], mustWork = FALSE))
  c(list(R = as.character(getRversion())), package_versions, list(`R BLAS` = blas))
}

# Encodes `values` as Python does: as numbers, with codes from 0 if `like` is a factor.
encode_values <- function(values, like = values) {
  if (is.factor(like)) match(as.character(values), levels(like)) - 1 else as.double(values)
}

# Evaluates `expr` without the warnings whose text matches `pattern`.
muffle_warnings <- function(pattern, expr) {
  withCallingHandlers(expr, warning = function(condition) {
    if (grepl(pattern, conditionMessage(condition))) invokeRestart("muffleWarning")
  })
}

# Calls `fun` with `data` passed as a symbol, so that no call object contains a whole table. The
# columns listed in `arguments$characters` are converted to character first.
call_with_data <- function(fun, data, arguments) {
  for (name in arguments[["characters"]]) data[[name]] <- as.character(data[[name]])
  arguments[["characters"]] <- NULL
  eval(as.call(c(fun, quote(data), arguments)), list(data = data), parent.frame())
}

# Returns the values of `completed` in the cells that are missing in `data`, with counts by column.
extract_imputed_cells <- function(data, completed) {
  cells <- Map(function(original, imputed) encode_values(imputed[is.na(original)], like = original), data, completed)
  list(cells = unlist(cells, use.names = FALSE), counts = unname(lengths(cells)))
}

# A mids object for a table and its completed copies, whichever method and engine made them.
as_mids <- function(data, completed, ...) {
  # mice reads .Random.seed, which does not exist in a new worker before the first draw.
  if (!exists(".Random.seed", globalenv())) set.seed(NULL)
  where <- is.na(data) & !Reduce(`&`, lapply(completed, is.na))
  imp <- muffle_warnings("^Number of logged events", mice::mice(
    data, m = length(completed), method = "", where = where, maxit = 0, printFlag = FALSE,
    remove.constant = FALSE, remove.collinear = FALSE, ...
  ))
  for (j in which(colSums(where) > 0)) {
    imp$imp[[j]][] <- lapply(completed, function(table) table[[j]][where[, j]])
  }
  imp
}

# Stops if a compressed file fails its checksum. readRDS and load stop reading before it.
verify_checksum <- function(path) {
  connection <- gzfile(path, "rb")
  on.exit(close(connection))
  tryCatch(
    while (length(readBin(connection, "raw", 2^20))) next,
    warning = function(condition) stop(conditionMessage(condition), call. = FALSE)
  )
}

# Saves an rds file, and returns whether it reads back. saveRDS ignores a failed final write.
save_rds <- function(value, path) {
  force(value)
  tryCatch(
    {
      saveRDS(value, path)
      verify_checksum(path)
      readRDS(path)
      TRUE
    },
    error = function(condition) FALSE
  )
}

# The objects in an rda file by name, or the one object of an rds file, named `name`.
read_objects <- function(path, name) {
  verify_checksum(path)
  if (grepl("\\.rds$", path, ignore.case = TRUE)) {
    return(stats::setNames(list(suppressWarnings(readRDS(path))), name))
  }
  objects <- new.env()
  mget(suppressWarnings(load(path, envir = objects)), envir = objects)
}

# Reads the records in `directory` whose names match `pattern`. It runs in a worker.

as_utf8 <- function(text) iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "byte")

# The imputers treat dates and labelled values as the numbers that they are stored as.
strip_attributes <- function(column) {
  if (is.factor(column)) {
    kind <- if (is.ordered(column)) c("ordered", "factor") else "factor"
    return(structure(as.integer(column), levels = as_utf8(levels(column)), class = kind))
  }
  column <- as.vector(unclass(column))
  # An empty column, as for a passive formula, is logical only because NA is.
  if (is.logical(column) && all(is.na(column))) return(as.double(column))
  if (is.character(column)) as_utf8(column) else column
}

read_data <- function(name) {
  data <- as.data.frame(readRDS(file.path(directory, name)))
  is_atomic <- vapply(data, function(x) is.atomic(x) && NCOL(x) == 1 && !is.complex(x) && !is.raw(x), NA)
  if (all(is_atomic)) list2DF(stats::setNames(lapply(data, strip_attributes), as_utf8(names(data))))
}

# For each column, the rows that were to be imputed, and their values in one table after another.
get_cells <- function(record) {
  lapply(seq_len(ncol(record$where)), function(j) {
    rows <- which(record$where[, j])
    values <- lapply(record$draws[[colnames(record$where)[j]]], function(x) {
      if (is.factor(x) || is.character(x)) as_utf8(as.character(x)) else as.double(unclass(x))
    })
    list(rows = unname(rows) - 1L, values = unlist(values, use.names = FALSE))
  })
}

records <- lapply(list.files(directory, pattern, full.names = TRUE), readRDS)
names <- unique(unlist(lapply(records, `[[`, "data")))
tables <- lapply(stats::setNames(nm = as.character(names)), read_data)

records <- lapply(records, function(record) {
  if (!is.null(record[["where"]])) record$cells <- get_cells(record)
  if (!is.null(record[["setup"]]) && !is.null(data <- tables[[record$data]])) {
    defaults <- unlist(record$arguments$defaultMethod)
    if (is.null(defaults)) defaults <- eval(formals(mice::mice)$defaultMethod)
    record$setup$default_methods <- as.list(mice::make.method(data, record$where, defaultMethod = defaults))
  }
  # One word of the state in 2^32 has the bits of R's NA.
  if (!is.null(state <- record[["random_state"]])) record$random_state <- ifelse(is.na(state), -2^31, state)
  record[!names(record) %in% c("draws", "where")]
})
list(records = records, tables = tables)

# Completed tables that the repository ships, and that a script reads in place of an imputer's result.

# A statement that calls other functions may compute columns from the cells that a rerun replaces.
plain_read_pattern <- paste0(
  "^[fq]?read|^(load|import|select|as\\.data\\.frame|as_tibble|c|<-|=|::|%>%|-|\\[|\\(|", paste(path_builders, collapse = "|"), ")$"
)

completed_files <- get_setting_list("completed_files")

# For each imputation's id, the tables that were linked to it.
state$linked_tables <- list()

# Numbers and text that are equal after a round trip through a file get the same values.
normalize_values <- function(column) {
  values <- if (is.numeric(column)) column else utils::type.convert(as.character(column), as.is = TRUE)
  if (is.character(values)) values else as.double(values)
}

has_same_values <- function(a, b) isTRUE(all.equal(normalize_values(a), normalize_values(b), tolerance = 1e-6))

# The completed tables of an imputer's result, stacked, or NULL.
stack_tables <- function(value) {
  if (inherits(value, "mids")) return(mice::complete(value, "long"))
  if (inherits(value, "amelia")) return(do.call(rbind, value$imputations))
  if (inherits(value, "missForest")) value <- value$ximp
  if (is.data.frame(value) || is.matrix(value)) as.data.frame(value)
}

# For each column, the rows of `table` that fill a missing cell of the imputation `call`, and their
# indices in its stacked tables. NULL unless `table` has the observed values of those columns.
find_filled_cells <- function(table, call) {
  data <- as.data.frame(call$data)
  rows <- if (".imp" %in% names(table)) which(table[[".imp"]] != 0) else seq_len(nrow(table))
  if (!length(rows) %in% (nrow(data) * c(1, count_tables(call$value)))) return(NULL)
  cells <- list()
  for (name in intersect(names(data)[colSums(is.na(data)) > 0], names(table))) {
    expected <- rep(data[[name]], length.out = length(rows))
    values <- table[[name]][rows]
    if (!has_same_values(expected[!is.na(expected)], values[!is.na(expected)])) return(NULL)
    indices <- which(is.na(expected) & !is.na(values))
    if (length(indices)) cells[[name]] <- list(rows = rows[indices], indices = indices, values = values[indices])
  }
  cells
}

# Returns the id, step and cells of the imputation from which `table` came, or NULL. If no call
# gave its cells, as with another seed, that is the last one of its data, unless the imputers differ.
find_table_source <- function(table) {
  calls <- Filter(function(call) !state$steps[[call$step]]$has_failed, state$source_calls)
  links <- lapply(calls, function(call) c(call, list(cells = find_filled_cells(table, call))))
  links <- Filter(function(link) length(link$cells), links)
  exact <- Find(x = links, function(link) {
    stacked <- stack_tables(link$value)
    all(mapply(function(name, cells) has_same_values(stacked[[name]][cells$indices], cells$values), names(link$cells), link$cells))
  })
  if (!is.null(exact) || length(unique(lapply(links, `[[`, "name"))) != 1) return(exact)
  # One value for each column is a mean or a mode, and no imputer's draws.
  if (any(vapply(links[[1]]$cells, function(cells) length(unique(cells$values)) > 1, NA))) links[[1]]
}

# Makes a step that read a completed table depend on the imputation of the same data.
link_completed_tables <- function(step, variables) {
  paths <- as.character(setdiff(names(step$paths), names(state$file_writers)))
  paths <- paths[tolower(basename(paths)) %in% completed_files]
  if (!length(paths)) return()
  functions <- setdiff(all.names(step$code), c(all.vars(step$code), get_setting_list("packages"), "utils", "base"))
  if (!all(grepl(plain_read_pattern, functions))) return()
  for (name in names(Filter(is.data.frame, variables))) {
    link <- tryCatch(find_table_source(variables[[name]]), error = function(error) NULL)
    if (is.null(link)) next
    # The tables of one imputation may be in several files, which get successive tables.
    key <- paste(paths[1], if (length(variables) > 1) name)
    keys <- state$linked_tables[[link$id]] <- union(state$linked_tables[[link$id]], key)
    link$offset <- NROW(link$data) * ((match(key, keys) - 1) %% count_tables(link$value))
    step$completed_tables[[name]] <- link
    step$parents <- union(step$parents, link$step)
    record_event("completed_file", get_relative_path(paths[1]))
  }
}

# Gives the completed tables that a step has read the cells of this rerun's imputations.
refill_completed_tables <- function(step) {
  for (name in names(step$completed_tables)) {
    link <- step$completed_tables[[name]]
    table <- globalenv()[[name]]
    stacked <- stack_tables(state$rerun$values[[link$id]])
    for (column in intersect(names(link$cells), names(stacked))) {
      cells <- link$cells[[column]]
      values <- stacked[[column]][(cells$indices + link$offset - 1) %% nrow(stacked) + 1]
      table[[column]][cells$rows[!is.na(values)]] <- convert_values(values[!is.na(values)], table[[column]])
    }
    assign(name, table, globalenv())
  }
}

# Returns `values` as they are spelt in `column`.
convert_values <- function(values, column) {
  if (is.numeric(column)) return(normalize_values(values))
  categories <- unique(column[!is.na(column)])
  categories[match(normalize_values(values), normalize_values(categories))]
}

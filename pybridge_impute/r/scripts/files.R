# R's own file formats, and the data sets of its packages.

# The values of a column that haven imported, with NA for the codes that it declares missing.
mask_declared_missing <- function(column) {
  values <- as.vector(unclass(column))
  span <- attr(column, "na_range")
  values[values %in% attr(column, "na_values")] <- NA
  if (length(span)) values[which(values >= span[1] & values <= span[2])] <- NA
  values
}

# The value labels that occur in a table: a row for each.
list_used_labels <- function(table) {
  rows <- Map(function(column, name) {
    if (!inherits(column, "haven_labelled")) return(NULL)
    labels <- attr(column, "labels", exact = TRUE)
    labels <- labels[!is.na(labels) & labels %in% mask_declared_missing(column)]
    if (length(labels)) data.frame(name, code = as.character(labels), label = names(labels))
  }, table, names(table))
  empty <- data.frame(name = character(), code = character(), label = character())
  do.call(rbind, c(list(empty), unname(rows)))
}

# A column that haven imported, as a factor if its labels cover it.
convert_labelled <- function(column) {
  if (!inherits(column, "haven_labelled")) return(column)
  values <- mask_declared_missing(column)
  labels <- sort(attr(column, "labels", exact = TRUE))
  labels <- labels[labels %in% values]
  if (!length(labels) || !all(values %in% c(labels, NA))) return(values)
  factor(values, labels, make.unique(names(labels)))
}

# A base data frame, or NULL for an object that is not a table.
as_table <- function(object) {
  if (!is.data.frame(object) && !is.matrix(object)) return(NULL)
  table <- as.data.frame(object)
  table[] <- lapply(table, convert_labelled)
  table
}

# The tables in an rds or rda file, by name, each with its value labels.
read_tables <- function(path) {
  objects <- read_objects(path, "table")
  object <- objects[["table"]]
  is_collection <- identical(class(object), "list") && !is.null(names(object))
  if (is_collection && length(objects) == 1) objects <- object
  tables <- Filter(function(object) is.data.frame(object) || is.matrix(object), objects)
  if (!length(tables)) return(NULL)
  lapply(tables, function(object) {
    list(table = as_table(object), labels = list_used_labels(as.data.frame(object)))
  })
}

write_rds <- function(value, path) save_rds(value, path)

# data() lists an item that is stored under another name as "item (file)".
list_datasets <- function(packages) {
  installed <- Filter(function(name) nzchar(system.file(package = name)), unlist(packages))
  catalog <- suppressWarnings(utils::data(package = installed))$results
  data.frame(
    package = catalog[, "Package"],
    item = sub(" .*", "", catalog[, "Item"]),
    file = sub(".*\\((.*)\\)", "\\1", catalog[, "Item"])
  )
}

load_dataset <- function(package, item, file) {
  env <- new.env()
  utils::data(list = file, package = package, envir = env)
  as_table(env[[item]])
}

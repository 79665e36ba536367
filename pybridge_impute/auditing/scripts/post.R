# mice's `post` commands, which edit the sampler's own variables, as expressions over columns.

# Returns list(bounds =), list(delta =), list(post =), or the command as list(unknown =).
translate_post <- function(command, column, columns) {
  column_symbol <- as.name(column)
  value <- column_symbol
  for (statement in parse(text = command, keep.source = FALSE)) {
    step <- get_assigned_value(statement, column, columns)
    if (is.null(step)) return(list(unknown = command))
    value <- do.call(substitute, list(step, stats::setNames(list(value), column)))
  }
  name <- get_call_name(value)
  if (name == "squeeze" && identical(value[[2]], column_symbol)) return(list(bounds = value[[3]]))
  if (name %in% c("+", "-") && length(value) == 3 && identical(value[[2]], column_symbol)) {
    if (is.numeric(value[[3]])) return(list(delta = if (name == "+") value[[3]] else -value[[3]]))
  }
  list(post = deparse_code(expand_squeeze(value)))
}

# The column's new value after `imp[[j]][rows, i] <- value`, or NULL for any other statement.
get_assigned_value <- function(statement, column, columns) {
  if (!get_call_name(statement) %in% c("<-", "=") || !is_draws(statement[[2]], column)) return(NULL)
  rewrite <- function(code) rewrite_with_columns(code, column, columns)
  value <- rewrite(statement[[3]])
  if (!is_empty(statement[[2]], 3)) {
    value <- call("ifelse", rewrite(statement[[2]][[3]]), value, as.name(column))
  }
  if (all(all.vars(value) %in% columns)) value
}

is_empty <- function(code, index) identical(as.list(code)[index], unname(alist(x = )))

is_draws <- function(code, column) {
  forms <- list(quote(imp[[j]]), call("[[", quote(imp), column), call("$", quote(imp), as.name(column)))
  get_call_name(code) == "[" && length(code) == 4 && identical(code[[4]], quote(i)) &&
    any(vapply(forms, identical, NA, code[[2]]))
}

# The column in data$x[rows], data[["x"]][rows] or data[rows, "x"], for the rows being imputed.
get_data_column <- function(code) {
  if (get_call_name(code) != "[" || length(code) < 3 || is_empty(code, 3)) return(NULL)
  rows <- c("!r[, j]", "where[, j]", "wy", "!ry")
  if (!deparse1(code[[3]]) %in% rows) return(NULL)
  table <- code[[2]]
  if (length(code) == 4 && identical(table, quote(data)) && is.character(code[[4]])) return(code[[4]])
  if (get_call_name(table) %in% c("$", "[[") && identical(table[[2]], quote(data))) as.character(table[[3]])
}

rewrite_with_columns <- function(code, column, columns) {
  if (is_draws(code, column)) return(as.name(column))
  if (isTRUE(get_data_column(code) %in% columns)) return(as.name(get_data_column(code)))
  if (!is.null(value <- evaluate_constant(code))) return(value)
  # Any other variable is the sampler's, even if a column has its name.
  if (is.name(code)) return(quote(.unknown))
  if (!is.call(code)) return(code)
  if (get_call_name(code) == "squeeze") {
    code <- match.call(mice::squeeze, code)
    bounds <- evaluate_constant(code$bounds)
    if (length(code) != 3 || !is.numeric(bounds) || length(bounds) != 2) return(quote(.unknown))
    return(call("squeeze", rewrite_with_columns(code$x, column, columns), unname(bounds)))
  }
  as.call(c(code[[1]], lapply(as.list(code)[-1], rewrite_with_columns, column, columns)))
}

# The value of code that only looks up the script's variables. Other code is never run twice.
evaluate_constant <- function(code) {
  lookups <- c("c", "(", "-", "+", "*", "/", "[", "[[", "$", "levels", "min", "max", "range")
  sampler <- c("imp", "data", "r", "where", "i", "j", "k", "m", "h", "b", "y", "wy", "ry")
  variables <- all.vars(code)
  if (any(variables %in% sampler) || !all(setdiff(all.names(code), variables) %in% lookups)) return(NULL)
  value <- tryCatch(eval(code, globalenv()), error = function(error) NULL)
  if ((is.numeric(value) || is.character(value) || is.logical(value)) && length(value) <= 2) unname(value)
}

expand_squeeze <- function(code) {
  if (!is.call(code)) return(code)
  code <- as.call(lapply(code, expand_squeeze))
  if (get_call_name(code) != "squeeze") return(code)
  call("pmin", call("pmax", code[[2]], code[[3]][1]), code[[3]][2])
}

# The file and line at which a call is written.

location_cache <- new.env()

get_source_name <- function(source) {
  as_utf8(if (grepl("^\\.|^/|^[A-Za-z]:", source$filename)) get_relative_path(source$filename) else source$filename)
}

get_statement_location <- function() {
  list(file = get_source_name(attr(state$statement, "srcfile")), line = state$statement[1])
}

# The file and line of the running call to `name`. R knows only the statements that are running:
# the innermost one that names the function is taken, as an argument may be evaluated far away.
locate_call <- function(name) {
  statements <- c(lapply(rev(sys.calls()), attr, "srcref"), list(state$statement))
  statements <- Filter(function(statement) length(statement) && is_script_code(statement), statements)
  for (statement in statements) {
    location <- locate_in_statement(statement, name)
    if (location$named) return(location)
  }
  locate_in_statement(statements[[1]], name)
}

# Some packages are installed with their source references.
is_script_code <- function(statement) !inherits(attr(statement, "srcfile"), "srcfilealias")

locate_in_statement <- function(statement, name) {
  source <- attr(statement, "srcfile")
  key <- paste(c(source$filename, name, statement[1:4]), collapse = " ")
  if (is.null(location_cache[[key]])) {
    lines <- as_utf8(as.character(statement))
    code <- sub("#.*", "", lines)
    word <- paste0("(?<![\\w.])\\Q", name, "\\E")
    hits <- c(
      grep(paste0(word, "\\s*\\("), code, perl = TRUE),
      grep(paste0(word, "(?![\\w.:])"), code, perl = TRUE)
    )
    location_cache[[key]] <- list(
      file = get_source_name(source), line = statement[1] + c(hits, 1L)[1] - 1L,
      named = length(hits) > 0
    )
  }
  location_cache[[key]]
}

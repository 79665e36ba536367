# Invalidation of the variables, options and files that a failed statement would have changed.

# A statement such as `label(d$x) <- "Age"` changes no value.
label_setters <- c("label", "var_label", "variable.labels", "set_label", "units")
path_builders <- c("paste0", "paste", "file.path", "str_c", "here", ".here")
writer_pattern <- "^(f?write|q?save|export)"

# The script's own functions that code calls, directly or indirectly.
find_user_functions <- function(code, globals) {
  functions <- Filter(function(value) typeof(value) == "closure", globals)
  names <- intersect(all.names(code), names(functions))
  repeat {
    called <- unlist(lapply(functions[names], function(f) all.names(body(f))))
    if (!length(added <- setdiff(intersect(called, names(functions)), names))) return(functions[names])
    names <- c(names, added)
  }
}

handle_failure <- function(step, error, written, globals) {
  if (as.double(Sys.time()) >= state$deadline) {
    state$has_timed_out <- TRUE
    return(record_event("timeout", ""))
  }
  code <- step$code[[1]]
  bodies <- lapply(find_user_functions(code, globals), body)
  names <- c(all.names(code), unlist(lapply(bodies, all.names)))
  location <- if (is.null(step$blocker)) get_statement_location() else step$blocker
  invalidate_variables(c(written, find_failed_targets(step, bodies, globals)), location)
  state$invalid_options[find_set_options(code)] <- list(location)
  if ("attach" %in% names) {
    # The table would have masked those that are attached.
    columns <- setdiff(unlist(lapply(get_attached_tables(), ls)), c(names(globals), names(state$invalid)))
    invalidate_variables(as.character(columns), c(location, list(is_attached = TRUE)))
  }
  # A loop variable has further values, and a writer in a function or callback can get any argument.
  constants <- globals[setdiff(names(globals), find_assigned_names(code, "for"))]
  is_indirect <- any(grepl(writer_pattern, c(all.vars(code), unlist(lapply(bodies, all.names)))))
  patterns <- c(
    find_written_files(code, constants, if (is_indirect) "" else writer_pattern),
    unlist(lapply(bodies, find_written_files, constants))
  )
  if (length(patterns)) {
    state$unwritten_files <- c(state$unwritten_files, list(list(patterns = patterns, location = location, time = Sys.time())))
  }
  # The script does set a seed, although its value is unknown.
  if ("set.seed" %in% names && is.null(state$seed)) state$seed <- list()
  if (!is.null(step$blocker)) {
    record_event("skipped", paste0(step$blocker$file, ":", step$blocker$line))
  } else if (step$is_too_slow) {
    record_event("slow", format(statement_seconds))
  } else if (!is.null(state$missing_file)) {
    record_event("missing_file", state$missing_file)
  } else if (!inherits(error, "skipped_tuning") && !record_missing_package(error)) {
    record_event("failed", conditionMessage(error))
  }
  if (!isTRUE(step$has_pooled) && any(pooling_names %in% names)) record_event("not_pooled", "")
}

find_failed_targets <- function(step, bodies, globals) {
  code <- step$code[[1]]
  name <- get_call_name(code)
  if (name %in% c("<-", "=") && get_call_name(code[[2]]) %in% label_setters) return(character())
  targets <- c(find_assigned_names(code), unlist(lapply(bodies, find_assigned_names, "<<-")))
  # The targets of these functions are unknown, and could be any table.
  if (any(c("load", "source", "list2env", "assign") %in% all.names(code))) {
    targets <- c(targets, names(Filter(function(value) is.data.frame(value) || inherits(value, "mids"), globals)))
  }
  # The author's own check has rejected these values.
  if (is.null(step$blocker) && (name == "stopifnot" || name == "if" && "stop" %in% all.names(code))) {
    targets <- c(targets, intersect(all.vars(code), names(globals)))
  }
  targets
}

invalidate_variables <- function(names, location) {
  names <- unique(names[nzchar(names)])
  state$invalid[names] <- list(location)
  state$writers[names] <- NULL
  rm(list = intersect(names, ls(globalenv(), all.names = TRUE)), envir = globalenv())
}

# The `model_options` that code sets outside function definitions.
find_set_options <- function(code) {
  if (!is.call(code) || get_call_name(code) == "function") return(character())
  nested <- unlist(lapply(Filter(is.call, as.list(code)), find_set_options))
  intersect(model_options, c(if (get_call_name(code) == "options") names(code), nested))
}

check_model_options <- function() {
  if (!length(state$invalid_options) || !is.null(state$rerun)) return()
  state$step$blocker <- state$invalid_options[[1]]
  stop("An option is invalid.")
}

# A statement that sets an option or attaches a table replaces what a failed one left invalid.
clear_invalid_settings <- function(step) {
  if (length(state$invalid_options)) state$invalid_options[find_set_options(step$code[[1]])] <- NULL
  tables <- get_attached_tables()
  if (length(tables) <= length(step$attached_tables)) return()
  masked <- names(Filter(function(location) isTRUE(location$is_attached), state$invalid))
  state$invalid[intersect(masked, ls(tables[[1]]))] <- NULL
}

# Regular expressions for the names of the files that code passes to functions that match `pattern`.
find_written_files <- function(code, globals, pattern = writer_pattern) {
  if (!is.call(code)) return(NULL)
  arguments <- as.list(code)[-1]
  globs <- if (grepl(pattern, get_call_name(code))) vapply(arguments, build_glob, "", globals)
  globs <- grep("[^*]", sub(".*[/\\\\]", "", as_utf8(as.character(globs))), value = TRUE)
  patterns <- gsub("*", ".*", gsub("([][(){}.+?^$|])", "\\\\\\1", globs), fixed = TRUE)
  c(sprintf("^%s$", patterns), unlist(lapply(Filter(is.call, arguments), find_written_files, globals, pattern)))
}

# The string that code evaluates to, with "*" for each part that is unknown.
build_glob <- function(code, globals) {
  if (identical(code, quote(expr = ))) return("*")
  name <- get_call_name(code)
  if (name %in% path_builders) {
    parts <- as.list(code)[-1]
    separator <- switch(name, paste0 = , str_c = "", paste = " ", "/")
    if (!is.null(parts[["sep"]])) separator <- build_glob(parts[["sep"]], globals)
    parts[c("sep", "collapse")] <- NULL
    return(paste(vapply(parts, build_glob, "", globals), collapse = separator))
  }
  if (name %in% c("file", "gzfile") && length(code) > 1) return(build_glob(code[[2]], globals))
  if (name %in% c("sprintf", "glue") && length(code) > 1) {
    return(gsub("%[-0-9.]*[a-z]|\\{[^}]*\\}", "*", build_glob(code[[2]], globals)))
  }
  value <- if (is.name(code)) globals[[as.character(code)]] else code
  if (is.character(value) && length(value) == 1 && isTRUE(nchar(value, "bytes") < 255)) value else "*"
}

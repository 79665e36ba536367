# Stopping of slow statements that cannot give a conclusion, such as plots and simulations.

statement_seconds <- as.double(get_setting("STATEMENT_SECONDS"))
# These have effects that the variables of a statement do not show.
side_effect_pattern <- paste0(
  writer_pattern, "|^((sys\\.)?source|render|knit|load|attach|assign|list2env|library|require|options|<<-)$"
)

parse_statements <- function(texts) {
  unlist(recursive = FALSE, lapply(texts, function(text) {
    # Any name in a script with a syntax error may be needed.
    tryCatch(as.list(parse(text = text, keep.source = FALSE)), error = function(error) {
      words <- unique(regmatches(text, gregexpr("[[:alnum:]._]{1,200}", text))[[1]])
      list(as.call(lapply(c("pool", words), as.name)))
    })
  }))
}

# Finds the functions that impute, fit or pool, and the variables that can reach a call of one, in
# `statements` and those of earlier calls. Their order is ignored, which can only add variables.
update_needed_names <- function(statements) {
  used <- state$used_names <- c(state$used_names, lapply(statements, all.names, unique = TRUE))
  assigned <- state$assigned_names <- c(state$assigned_names, lapply(statements, find_assigned_names))
  pattern <- paste(c(fitters, other_imputers, side_effect_pattern), collapse = "|")
  # A script often continues its chains with mice.mids only to plot them.
  functions <- setdiff(c(grep(pattern, unique(unlist(used)), value = TRUE), unlist(recorded_functions), pooling_names), "mice.mids")
  is_definition <- vapply(used, function(names) "function" %in% names, NA)
  state$known_functions <- unlist(assigned[is_definition])
  state$needed_functions <- find_closure(functions, used[is_definition], assigned[is_definition])
  state$needed_variables <- find_closure(unlist(used[find_overlaps(used, state$needed_functions)]), assigned, used)
}

# The indices of the sets that have one of `names`.
find_overlaps <- function(sets, names) unique(rep(seq_along(sets), lengths(sets))[unlist(sets) %in% names])

# Adds to `names` each set in `to` whose set in `from` has one of them, until none is new.
find_closure <- function(names, from, to) {
  repeat {
    added <- setdiff(unlist(to[find_overlaps(from, names)]), names)
    if (!length(added)) return(unique(names))
    names <- c(names, added)
  }
}

# Analyses the functions that were defined by unknown code, such as files that a loop sources.
add_unknown_functions <- function(globals) {
  functions <- Filter(function(value) typeof(value) == "closure", globals[setdiff(names(globals), state$known_functions)])
  if (!length(functions)) return()
  update_needed_names(Map(function(name, f) call("<-", name, call("function", NULL, body(f))), names(functions), functions))
}

# The time at which a statement is stopped, which is never if a model may depend on it.
get_statement_deadline <- function(code) {
  is_needed <- any(all.names(code) %in% state$needed_functions, find_assigned_names(code) %in% state$needed_variables)
  if (is_needed) Inf else as.double(Sys.time()) + statement_seconds
}

# Runs before each imputation, whose call the statement's code may not show. After the deadline,
# the statement may have caught the error that was to stop it, and so lack some results.
clear_statement_deadline <- function(step) {
  if (is.finite(step$deadline) && as.double(Sys.time()) < step$deadline) set_time_limit(step$deadline <- Inf)
}

# Runs before each fit. The fits of a simulation or a bootstrap get no verdict, so a slow one is
# stopped. A forked worker is not: its parent would take the partial results for complete ones.
stop_slow_repetitions <- function(step) {
  # A replicate is one or more imputation calls and then a fit.
  step$replicate_count <- sum(step$replicate_count, step$call_count > sum(step$previous_call_count))
  step$previous_call_count <- step$call_count
  step$unpooled_fit_count <- sum(step$unpooled_fit_count, !"with.mids" %in% list_active_calls())
  is_repetitive <- step$replicate_count > as.integer(get_setting("FIRST_CALLS")) ||
    step$unpooled_fit_count > max_fits_per_step && !isTRUE(step$has_pooled)
  if (!is_repetitive || !is_main_process() || as.double(Sys.time()) < step$start_time + statement_seconds) return()
  step$deadline <- -Inf
  # Unlike an error, this is not caught by a try() in the loop.
  invokeRestart("stop_statement")
}

# The results of a stopped statement are incomplete, and repeating its calls would be as slow.
discard_records <- function(step) {
  state$estimates <- list()
  unlink(file.path(get_setting("RECORDS"), sprintf("record-%s", step$record_ids)))
  rm(list = as.character(step$site_keys), envir = sites)
}

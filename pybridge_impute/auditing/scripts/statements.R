# Execution of one top-level statement, with tracking of what it reads and writes.
#
# A statement is dependent if it imputes, or reads a variable or file that a dependent statement
# wrote. Each is stored as a step, with a snapshot of the session, so that it can be rerun.

state$steps <- list()
# For each variable and file that depends on an imputation, the index of the step that wrote it.
state$writers <- state$file_writers <- list()
# For each variable that a failed statement would have defined, the location of that statement.
state$invalid <- list()
# For each failed statement that writes, its location, its time and the patterns of its files' names.
state$unwritten_files <- list()
# The options that affect a model's estimates, and the failed statements that would have set them.
model_options <- c("contrasts", "na.action", "survey.lonely.psu")
state$invalid_options <- list()
placeholder <- new.env()
reference_setters <- c("set", "setnames", "setDT", "setorder")

get_globals <- function() {
  state$is_inspecting <- TRUE
  on.exit(state$is_inspecting <- FALSE)
  values <- as.list(globalenv(), all.names = TRUE)
  values[names(values) != ".Random.seed"]
}

set_globals <- function(values, random_state) {
  rm(list = ls(globalenv(), all.names = TRUE), envir = globalenv())
  if (length(values)) list2env(values, globalenv())
  set_random_state(random_state)
}

# Binds a variable to a promise, which reveals a read by any means: a function, get() or a formula.
bind_lazily <- function(name, get_value) {
  force(get_value)
  delayedAssign(name, get_value(), environment(), globalenv())
}

watch_dependent_variables <- function(step) {
  for (name in intersect(names(state$writers), names(step$globals))) local({
    name <- name
    bind_lazily(name, function() {
      if (!isTRUE(state$is_inspecting)) add_parents(state$writers[[name]])
      step$globals[[name]]
    })
  })
}

# Makes a read of an invalid variable fail. Returns the values that the unassigned ones will have.
block_invalid_variables <- function(step) {
  Map(function(name, location) {
    # R also evaluates a variable called `summary` when it looks for the function.
    masked <- if (!name %in% all.vars(step$code)) get0(name, parent.env(globalenv()), "function")
    bind_lazily(name, function() {
      if (!is.null(masked)) return(masked)
      if (isTRUE(state$is_inspecting)) return(placeholder)
      state$step$blocker <- location
      stop("The variable is invalid.")
    })
    if (is.null(masked)) placeholder else masked
  }, names(step$invalid), step$invalid)
}

add_parents <- function(indices) {
  step <- state$step
  if (!is.null(step) && is.null(state$rerun)) step$parents <- union(step$parents, indices)
}

is_dependent <- function(step) length(step$parents) > 0 || length(step$sources) > 0

# The ids of the imputation calls on which a step depends.
get_sources <- function(step) {
  unique(c(unlist(lapply(state$steps[sort(step$parents)], get_stored_sources)), step$sources))
}

get_stored_sources <- function(step) step$all_sources

set_time_limit <- function(deadline) {
  setTimeLimit(elapsed = max(min(deadline, state$deadline) - as.double(Sys.time()), 0.001), transient = TRUE)
}

# Returns the error, or NULL.
evaluate_statement <- function(code, should_print, deadline = Inf) {
  on.exit(setTimeLimit())
  tryCatch(
    withRestarts(quit_script = function() NULL, stop_statement = function() NULL, withCallingHandlers(
      {
        set_time_limit(deadline)
        # Printing matters: a lattice plot draws random numbers only when it is printed.
        result <- withVisible(eval(code, globalenv()))
        if (result$visible && should_print) eval(quote(base::print(x)), list(x = result$value), globalenv())
        NULL
      },
      message = function(condition) if (grepl("singular", conditionMessage(condition))) state$is_singular <- TRUE
    )),
    error = identity
  )
}

create_step <- function(code) {
  globals <- get_globals()
  add_unknown_functions(globals)
  list2env(list(
    index = length(state$steps) + 1, code = code, statement = state$statement, globals = globals,
    random_state = get_random_state(), directory = getwd(), search_path = search(),
    writers = state$writers, invalid = state$invalid, calls = list(), call_count = 0, paths = list(),
    options = lapply(stats::setNames(nm = model_options), getOption), attached_tables = get_attached_tables(),
    attaching_step = state$attaching_step, start_time = as.double(Sys.time()), deadline = get_statement_deadline(code[[1]])
  ))
}

# The environments that attach() has added to the search path. Packages use names with a dot.
get_attached_tables <- function() {
  names <- search()
  indices <- which(!grepl("^package:|^\\.", names) & !names %in% state$initial_search_path)
  stats::setNames(lapply(indices, as.environment), names[indices])
}

run_statement <- function(code) {
  state$step <- step <- create_step(code)
  state$missing_file <- NULL
  state$estimates <- list()
  watch_dependent_variables(step)
  blocked_values <- block_invalid_variables(step)
  add_parents(state$attaching_step)
  error <- evaluate_statement(code, should_print = TRUE, step$deadline)
  # The statement may have caught the error that was to stop it.
  step$is_too_slow <- as.double(Sys.time()) >= step$deadline
  if (step$is_too_slow) {
    error <- simpleError("The statement is too slow.")
    set_random_state(step$random_state)
    discard_records(step)
  }
  globals <- get_globals()
  state$step <- NULL
  retry_code <- if (!is.null(error)) {
    if (attach_missing_package(error) || load_missing_variable(error, step)) code else qualify_select(code, error)
  }
  if (!is.null(retry_code)) {
    set_globals(step$globals, step$random_state)
    return(run_statement(retry_code))
  }
  still_invalid <- find_same_bindings(globals, blocked_values)
  rm(list = as.character(still_invalid), envir = globalenv())
  globals <- globals[!names(globals) %in% still_invalid]
  # A variable stays invalid unless it was assigned or removed.
  state$invalid <- state$invalid[if (is.null(step$blocker)) still_invalid else names(state$invalid)]
  written <- setdiff(names(globals), find_same_bindings(globals, step$globals))
  step$has_failed <- !is.null(error) || !is.null(step$blocker)
  if (!step$has_failed) link_completed_tables(step, globals[written])
  update_writers(step, as.character(written), globals)
  save_estimates(0)
  if (step$has_failed) handle_failure(step, error, written, globals) else clear_invalid_settings(step)
}

find_same_bindings <- function(values, other_values) {
  names <- as.character(intersect(names(values), names(other_values)))
  names[as.logical(mapply(identical, values[names], other_values[names]))]
}

update_writers <- function(step, written, globals) {
  writers <- state$writers[names(state$writers) %in% names(globals)]
  written_files <- names(Filter(identity, Map(has_changed_on_disk, names(step$paths), step$paths)))
  step$parents <- union(step$parents, unlist(state$file_writers[setdiff(names(step$paths), written_files)]))
  if (!is_dependent(step)) {
    state$writers <- writers[!names(writers) %in% written]
    state$file_writers[written_files] <- NULL
    return()
  }
  # An assignment of an equal value, or one by reference, leaves the binding as it was.
  unchanged <- setdiff(intersect(find_assigned_names(step$code[[1]]), names(globals)), written)
  step$parents <- union(step$parents, unlist(writers[unchanged]))
  step$all_sources <- get_sources(step)
  writers[c(written, unchanged)] <- step$index
  state$writers <- writers
  state$file_writers[written_files] <- step$index
  state$steps[[step$index]] <- step
  # Reads of an attached table cannot be watched, so all later statements depend on it.
  if (length(get_attached_tables()) > length(step$attached_tables)) state$attaching_step <- step$index
}

# The variables that code assigns outside function definitions, or with `<<-` inside them.
find_assigned_names <- function(code, operators = c("<-", "=", "<<-", "%<>%", "for", "assign")) {
  # Recursion into a formula with hundreds of terms would overflow the stack.
  if (!is.call(code) || !any(all.names(code) %in% c(operators, ":=", reference_setters))) return(character())
  name <- get_call_name(code)
  if (name == "function") return(find_assigned_names(code[[3]], "<<-"))
  is_by_reference <- name == "[" && ":=" %in% all.names(code) || name %in% reference_setters
  target <- if (length(code) > 1 && (name %in% operators || is_by_reference)) code[[2]]
  while (is.call(target) && length(target) > 1 && name != "assign") target <- target[[2]]
  nested <- lapply(Filter(is.call, as.list(code)), find_assigned_names, operators)
  unique(c(if (is.name(target) || is.character(target)) as.character(target), unlist(nested)))
}

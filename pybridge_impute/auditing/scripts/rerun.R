# Reruns of the steps that lead to some models, with substitutes for their imputations.

serve_reruns <- function() {
  for (package in setdiff(unlist(lapply(state$steps, get_step_packages)), .packages())) attach_package(package)
  repeat {
    command <- send_request("next")
    state$deadline <- as.double(command$deadline)
    state$rerun <- list2env(list(
      kind = command$kind, seed = as.integer(command$seed), models = state$models[as.integer(command$models)],
      saved = list(), outputs = list(), values = list()
    ))
    state$estimates <- list()
    indices <- find_ancestors(unique(vapply(state$rerun$models, `[[`, 0, "step")))
    for (step in state$steps[indices]) rerun_step(step)
    save_estimates(as.integer(command$number))
  }
}

get_step_packages <- function(step) sub("^package:", "", grep("^package:", step$search_path, value = TRUE))

find_ancestors <- function(indices) {
  for (step in rev(state$steps)) if (step$index %in% indices) indices <- union(indices, step$parents)
  sort(indices)
}

rerun_step <- function(step) {
  rerun <- state$rerun
  if (any(step$parents %in% rerun$failed_steps)) return(rerun$failed_steps <- c(rerun$failed_steps, step$index))
  globals <- get_masked_functions(step$search_path)
  globals[names(step$globals)] <- step$globals
  for (name in names(step$writers)) {
    outputs <- rerun$outputs[[as.character(step$writers[[name]])]]
    if (name %in% names(outputs)) globals[name] <- outputs[name]
  }
  set_globals(lapply(globals, copy_if_mutable, step), step$random_state)
  block_invalid_variables(step)
  setwd(step$directory)
  options(step$options)
  # From the first attach() of imputed data on, the rerun attaches the tables itself.
  if (is.null(step$attaching_step)) set_attached_tables(step$attached_tables)
  state$step <- step
  state$statement <- step$statement
  step$call_count <- 0
  step$recorded_fit_count <- step$blocker <- NULL
  error <- evaluate_statement(step$code, should_print = FALSE)
  if (is.null(error) && length(step$completed_tables) && rerun$kind != "original") {
    error <- evaluate_statement(as.call(c(refill_completed_tables, step)), should_print = FALSE)
  }
  rerun$outputs[[as.character(step$index)]] <- get_globals()
  if (!is.null(error) && !step$has_failed) {
    rerun$failed_steps <- c(rerun$failed_steps, step$index)
    record_event("rerun_failed", conditionMessage(error))
  }
}

set_attached_tables <- function(tables) {
  for (name in names(get_attached_tables())) detach(name, character.only = TRUE)
  for (table in rev(tables)) attach(table, name = "table", warn.conflicts = FALSE)
}

# A step that modifies a data.table by reference must not change the snapshot.
copy_if_mutable <- function(value, step) {
  if (inherits(value, "data.table") && ":=" %in% all.names(step$code)) data.table::copy(value) else value
}

masked_function_cache <- new.env()

# The functions that were visible with an earlier search path, and that later packages have masked.
get_masked_functions <- function(search_path) {
  key <- paste(search_path, collapse = " ")
  if (is.null(masked_function_cache[[key]])) {
    packages <- grep("^package:", search(), value = TRUE)
    environments <- lapply(intersect(search_path, packages), as.environment)
    names <- unique(conflicts(match(packages, search())))
    functions <- lapply(stats::setNames(nm = names), function(name) {
      value <- Find(function(env) exists(name, env, inherits = FALSE), environments)[[name]]
      if (is.function(value) && !identical(value, get(name, parent.env(globalenv())))) value
    })
    masked_function_cache[[key]] <- Filter(Negate(is.null), functions)
  }
  masked_function_cache[[key]]
}

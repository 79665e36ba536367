# Evaluates the strings of class "r_code" in a nested list.
evaluate_code <- function(x) {
  if (inherits(x, "r_code")) return(eval(str2lang(unclass(x)), globalenv()))
  if (is.list(x) && !is.object(x)) lapply(x, evaluate_code) else x
}

# pan caches a normal deviate between calls, and no seed resets it. So its library is reloaded,
# unless this call continues the previous call's stream, as the next line of a script would.
pan_stream <- NULL
restart_pan <- function(stream) {
  start <- globalenv()$.Random.seed
  same_stream <- identical(stream$seed, pan_stream$seed) && !identical(start, pan_stream$start)
  if (same_stream && !stream$is_unused) return()
  pan_stream <<- list(seed = stream$seed, start = start)
  if (!is.null(library <- getLoadedDLLs()[["pan"]])) {
    dyn.unload(library[["path"]])
    dyn.load(library[["path"]])
  }
}

# Loads `dependencies`, which an old mice would download unasked, and attaches `extensions`, since
# mice finds a method on the search path. Loading a package can advance the random stream.
load_packages <- function(dependencies, extensions) {
  seed <- globalenv()$.Random.seed
  for (package in dependencies) loadNamespace(package)
  for (package in extensions) suppressMessages(library(package, character.only = TRUE))
  assign(".Random.seed", seed, globalenv())
}

impute <- function(data, arguments, stream, dependencies = NULL, extensions = NULL) {
  attached <- search()
  on.exit(for (name in setdiff(search(), attached)) detach(name, character.only = TRUE))
  load_packages(dependencies, extensions)
  if (any(arguments$method %in% c("2l.pan", "panImpute"))) restart_pan(stream)
  arguments <- evaluate_code(arguments)
  is_staged <- any(c("formulas", "start") %in% names(arguments))
  sampler <- if (is_staged) load_script("mice_staged")$staged_mice else mice::mice
  repaired_mice <- function(...) {
    correct <- load_script("mice_corrected", includes = "class_models")$draw_corrected
    load_script("mice_repaired")$repaired_mice(..., run = sampler, correct = correct)
  }
  run <- if ("corrections" %in% names(arguments)) quote(repaired_mice) else quote(sampler)
  # Python turns the log into notes.
  unfitted <- FALSE
  expected <- "^Number of logged events|lmer does not run|method logreg is for categorical data"
  imp <- muffle_warnings(expected, withCallingHandlers(
    call_with_data(run, data, arguments),
    warning = function(w) unfitted <<- unfitted || grepl("lmer does not run", conditionMessage(w))
  ))
  # mice 3.14 restores the global stream when it returns.
  assign(".Random.seed", imp$lastSeedValue, globalenv())
  # Before 3.17, the chains have rows only for the columns in blocks.
  flatten_chain <- function(x) as.double(x[match(names(data), rownames(x)), , , drop = FALSE])
  visited <- unlist(imp$blocks[names(imp$method)[imp$method != ""]])
  imputed <- names(data) %in% visited
  cells <- lapply(which(imputed), function(j) lapply(imp$imp[[j]], encode_values, like = data[[j]]))
  counts <- integer(ncol(data))
  counts[imputed] <- vapply(cells, function(draws) sum(lengths(draws)), 0L)
  events <- imp$loggedEvents
  list(
    cells = as.double(unlist(cells, use.names = FALSE)), counts = counts, imputed = imputed,
    unfitted = unfitted,
    mean = flatten_chain(imp$chainMean), variance = flatten_chain(imp$chainVar),
    events = unname(lapply(events, function(x) if (is.numeric(x)) as.integer(x) else as.character(x)))
  )
}

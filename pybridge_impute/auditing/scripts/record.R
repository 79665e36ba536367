# Recording of the calls that impute, fit and pool.

recorded_functions <- list(
  mice = c("mice", "mice.mids", "with.mids", "pool"), VIM = "kNN", missForest = "missForest"
)
# Calls of these are not translated to Python. Reruns call them with other seeds.
other_imputers <- c(
  mice = "^(futuremice|parlmice|pool\\.syn)$",
  VIM = "^(hotdeck|irmi|regressionImp|impPCA|vimpute|imputeRobust.*|.*Impute)$",
  Amelia = "^amelia$", Hmisc = "^(aregImpute|impute|transcan)$", missRanger = "^missRanger$",
  miceRanger = "^miceRanger$", mixgb = "^mixgb$", smcfcs = "^smcfcs", jomo = "^jomo", pan = "^pan$",
  mitml = "Impute$", norm = "^imp\\.norm$", missMDA = "^(impute|MI)", simputation = "^impute_",
  naniar = "^impute_", imputeTS = "^na_", zoo = "^na\\.(locf|approx|spline|aggregate)$",
  randomForest = "^(rfImpute|na\\.roughfix)$", DMwR = "Imputation$", DMwR2 = "Imputation$",
  impute = "^impute\\.knn$", softImpute = "^softImpute$", recipes = "^step_impute_",
  e1071 = "^impute$", micemd = "^mice\\.par$", JointAI = "_imp$"
)
# These fill time series, or shift values for a plot. mice's default is no alternative to them.
unrepaired_packages <- c("imputeTS", "zoo", "naniar")
# The order in which mice() evaluates its arguments once it has set the seed.
mice_order <- c(
  "data", "m", "blocks", "formulas", "predictorMatrix", "calltype", "where", "visitSequence",
  "maxit", "method", "defaultMethod", "post", "blots", "ignore", "data.init"
)
history_size <- 40
sites <- new.env()

start_recording <- function() {
  # Before R 4.0, bquote() does not substitute in a call without arguments.
  substitute_call <- as.call(c(get_substitute))
  add_hooks <- function(package, name, label = name) {
    add_prologue(
      package, name,
      bquote(on.exit(if (.(exit_call)(returnValue())) return(.(substitute_call)), add = TRUE)),
      bquote(if (.(enter_call)(.(label), .(package))) return(.(substitute_call)))
    )
  }
  Map(function(package, names) {
    call_on_load(package, function() for (name in names) add_hooks(package, name))
  }, names(recorded_functions), recorded_functions)
  for_each_export(other_imputers, function(package, name) add_hooks(package, name, paste0(package, "::", name)))
  add_prologue("base", "set.seed", bquote(on.exit(.(record_seed)(seed, substitute(seed)))))
  call_on_load("mice", function() {
    name <- if (exists("complete.mids", asNamespace("mice"))) "complete.mids" else "complete"
    add_prologue("mice", name, as.call(c(intercept_saved_imputation)))
    if (utils::packageVersion("mice") < "3.20") {
      add_prologue("mice", "D3", bquote(.(record_event)("old_d3", "D3")))
      add_prologue("mice", "ampute", bquote(if (!bycases) .(check_amputation_patterns)(patterns)))
    }
  })
}

get_substitute <- function() state$substitute

check_amputation_patterns <- function(patterns) {
  if (length(dim(patterns)) == 2 && length(unique(rowSums(patterns))) > 1) record_event("old_ampute", "ampute")
}

record_seed <- function(seed, code) {
  clocks <- c("Sys.time", "Sys.Date", "proc.time", "Sys.getpid")
  is_fixed <- !is.null(seed) && !inherits(seed, "POSIXt") && !any(all.names(code) %in% clocks)
  state$seed <- if (is_fixed) list(value = as.integer(seed[1]))
}

is_imputing <- function() is_active(state$imputer)

is_internal <- function(caller, package = NULL) {
  get_package_name(caller) %in% c(names(recorded_functions), package) || is_imputing()
}

# Evaluates the arguments before the function does. R keeps their values, so none is evaluated
# twice, and a call inside an argument is recorded first and as the script's own.
force_arguments <- function(name, frame, formal) {
  # Other imputers may quote their later arguments.
  if (grepl("::", name, fixed = TRUE)) formal <- formal[1][formal[1] != "..."]
  dots <- if ("..." %in% formal && name != "with.mids") eval(quote(list(...)), frame)
  formal <- setdiff(formal, c("...", "expr"))
  if (name == "mice") {
    # mice sets the seed before it evaluates the data, which may draw random numbers.
    if (isTRUE(!is.na(frame$seed))) {
      set.seed(frame$seed)
      frame$set.seed <- function(...) NULL
    }
    formal <- union(intersect(mice_order, formal), formal)
  }
  formal <- formal[vapply(formal, is_supplied, NA, frame)]
  c(mget(formal, frame), dots)
}

# Starts a call's record. At each line, keeps the first FIRST_CALLS calls and then powers of 2.
create_call_record <- function(name, call_name = name, sampled_out = FALSE) {
  location <- locate_call(call_name)
  key <- paste(location$file, location$line, name)
  site <- sites[[key]]
  if (is.null(site)) site <- list(file = location$file, line = location$line, name = name, calls = 0, offered = 0)
  site$calls <- site$calls + 1
  site$offered <- site$offered + !sampled_out
  sites[[key]] <- site
  state$step$site_keys <- union(state$step$site_keys, key)
  is_first <- site$offered <= as.integer(get_setting("FIRST_CALLS"))
  if (sampled_out || !(is_first || log2(site$offered) %% 1 == 0)) return(NULL)
  list(kind = "call", name = name, file = location$file, line = location$line, number = site$calls)
}

# Returns whether the call must return a substitute.
enter_call <- function(name, package) {
  frame <- parent.frame()
  is_imputer <- !name %in% c("with.mids", "pool")
  if (is.null(state$step) || is_internal(parent.frame(2), package)) return(FALSE)
  if (!is_imputer && !is.null(state$rerun)) return(FALSE)
  formal <- names(formals(sys.function(sys.parent())))
  arguments <- force_arguments(name, frame, formal)
  subject <- arguments[[formal[1]]]
  arguments[[formal[1]]] <- NULL
  call <- list(name = sub("with.mids", "with", name, fixed = TRUE), subject = subject)
  if (is_imputer) {
    if (name != "mice.mids") clear_statement_deadline(state$step)
    state$imputer <- frame
    state$is_singular <- FALSE
    call$key <- as.character(state$step$call_count <- state$step$call_count + 1)
  }
  if (is.null(state$rerun)) {
    call$record <- start_record(call$name, subject, arguments)
    is_recorded_mice <- name == "mice" && !is.null(call$record$data)
    # Any error in the arguments is raised again by the call itself.
    state$substitute <- if (is_recorded_mice) tryCatch(impute_in_python(call$record, subject, arguments, frame), error = rethrow_timeout)
    call$used_python <- !is.null(state$substitute)
  } else {
    state$substitute <- find_substitute(state$step$calls[[call$key]], subject, frame)
  }
  frame$.audit <- call
  !is.null(state$substitute)
}

rethrow_timeout <- function(error) if (as.double(Sys.time()) >= state$deadline) stop(error)

start_record <- function(name, subject, arguments) {
  source <- run_guarded(switch(name,
    mice.mids = , with = find_imputation(subject),
    pool = find_fits(subject)
  ))
  record <- create_call_record(name, sub(".*::", "", name), !is.null(source) && is.null(source$id))
  if (!is.null(record)) run_guarded(open_record(record, subject, arguments, source))
}

# An error in the audit's code must not propagate to the script.
run_guarded <- function(code) {
  tryCatch(code, error = function(error) {
    record_event("unrecorded", conditionMessage(error))
    NULL
  })
}

# Saved now as well as at the end, so that a call which never returns is still listed.
open_record <- function(record, subject, arguments, source) {
  arguments[intersect(names(arguments), c("xtrue", "formulas", "post", "blocks"))] <- NULL
  record$arguments <- lapply(arguments[nzchar(names(arguments))], to_serializable)
  record$source <- source$id
  if (isNamespaceLoaded("mice")) record$version <- getNamespaceVersion("mice")[[1]]
  if (!record$name %in% c("mice.mids", "with", "pool")) {
    # R would do the same at its first draw.
    if (is.null(get_random_state())) set.seed(NULL)
    record$random_state <- get_random_state()
    record$seeded <- !is.null(state$seed)
    record$seed <- state$seed$value
    if (is.data.frame(subject) || is.matrix(subject)) {
      record$data <- save_once(subject, "data")
      record$omitted_variables <- as.list(setdiff(list_available_variables(nrow(subject)), colnames(subject)))
    }
  } else if (is.null(source) && inherits(subject, "mids")) {
    record$mids <- save_once(subject, "mids")
  }
  record <- save_record(record)
  state$step$record_ids <- c(state$step$record_ids, record$id)
  record
}

save_once <- function(object, kind) {
  for (earlier in state$saved) if (identical(earlier$object, object)) return(earlier$name)
  name <- save_object(object, paste0(kind, "-", generate_id()))
  # A data.table can be changed in place, so only a copy shows what was saved.
  if (inherits(object, "data.table")) object <- unserialize(serialize(object, NULL))
  push_history("saved", list(object = object, name = name))
  name
}

push_history <- function(what, item) state[[what]] <- utils::head(c(list(item), state[[what]]), history_size)

# The names of the script's columns and vectors that have a value for each row.
list_available_variables <- function(rows) {
  fields <- lapply(names(state$step$globals), function(name) {
    value <- state$step$globals[[name]]
    if (is.data.frame(value) && nrow(value) >= rows) names(value)
    else if (is.atomic(value) && length(value) == rows) name
  })
  as_utf8(as.character(unique(unlist(fields))))
}

find_imputation <- function(imp) {
  if (!inherits(imp, "mids")) return(NULL)
  is_match <- function(entry) identical(entry$draws, imp$imp) && identical(entry$data, imp$data)
  Find(is_match, state$imputations)
}

get_fits <- function(object) if (inherits(object, "mira")) object$analyses else object

find_fits <- function(object) {
  estimates <- if (is.list(object) && length(object)) get_coefficients(get_fits(object))
  if (!is.null(estimates)) return(Find(function(entry) identical(entry$estimates, estimates), state$fits))
  Find(function(entry) identical(entry$first, get_fits(object)[1]), state$fits)
}

# Returns whether the call must return a substitute.
exit_call <- function(value) {
  frame <- parent.frame()
  call <- frame$.audit
  if (is.null(call)) return(FALSE)
  # The result may keep this frame alive, in a formula's environment.
  rm(list = intersect(c(".audit", "set.seed"), names(frame)), envir = frame)
  if (identical(state$imputer, frame)) state$imputer <- NULL
  if (is.null(value)) return(FALSE)
  if (is.null(state$rerun)) {
    run_guarded(close_record(call, value))
    return(FALSE)
  }
  # Later draws are then the script's own, so that only the imputation differs.
  original <- state$step$calls[[call$key]]
  set_random_state(original$random_state)
  state$substitute <- if (state$rerun$kind == "single") value <- repeat_first_table(value)
  if (!is.null(original)) state$rerun$values[[original$id]] <- value
  !is.null(state$substitute)
}

close_record <- function(call, value) {
  record <- call$record
  is_supported <- !grepl("::", call$name, fixed = TRUE)
  describe_result <- switch(call$name, with = describe_fits, pool = describe_pooled, describe_imputation)
  fields <- if (is_supported) run_guarded(describe_result(call, value))
  if (is.null(record)) return()
  if (!is.null(call$key)) {
    used_rng <- !identical(record$random_state, get_random_state())
    is_dry_run <- inherits(value, "mids") && isTRUE(value$iteration == 0)
    filled_columns <- if (!is_supported) find_filled_columns(value, call)
    is_source <- !is_dry_run && (is_supported || used_rng || length(filled_columns) > 0 || inherits(value, "mids"))
    original <- state$step$calls[[call$key]] <- list(
      id = record$id, name = call$name, step = state$step$index, data = get_input_table(call$subject), value = value,
      random_state = get_random_state(), is_dry_run = is_dry_run
    )
    if (is_source) push_history("source_calls", original)
    # These set the seed from an argument of their own, such as futuremice's `parallelseed`.
    if (!is_supported && !is.null(state$seed)) record$seeded <- TRUE
    if (is_source) state$step$sources <- c(state$step$sources, record$id)
    fields <- c(fields, list(
      used_rng = used_rng, is_source = is_source, m = count_tables(value), used_python = call$used_python,
      is_singular = state$is_singular, filled_columns = as.list(filled_columns)
    ))
  }
  save_record(c(record, fields, list(finished = TRUE, seconds = as.double(Sys.time()) - record$time)))
}

# The columns whose missing cells a call filled, if it returned its table, so that mice's can replace them.
find_filled_columns <- function(value, call) {
  table <- call$subject
  is_same_table <- is.data.frame(value) && is.data.frame(table) && nrow(value) == nrow(table) &&
    identical(names(value)[seq_along(table)], names(table))
  if (!is_same_table || sub("::.*", "", call$name) %in% unrepaired_packages) return(NULL)
  count_missing <- function(data) vapply(seq_along(table), function(j) sum(is.na(data[[j]])), 0)
  as_utf8(names(table)[count_missing(value) < count_missing(table)])
}

count_tables <- function(value) {
  if (inherits(value, c("mids", "amelia"))) value$m else if (inherits(value, "aregImpute")) value$n.impute else 1
}

describe_imputation <- function(call, value) {
  record <- call$record
  if (inherits(value, "mids")) {
    data <- value$data
    draws <- value$imp
    where <- value$where
  } else {
    if (is.null(record)) return(push_history("imputations", list()))
    data <- as.data.frame(call$subject)
    where <- is.na(data)
    completed <- as.data.frame(if (call$name == "missForest") value$ximp else value)
    if (is.null(colnames(call$subject))) names(completed)[seq_along(data)] <- names(data)
    draws <- lapply(stats::setNames(nm = intersect(names(data), names(completed))), function(name) {
      list(completed[[name]][where[, name]])
    })
  }
  push_history("imputations", list(id = record$id, data = data, draws = draws, where = where))
  if (is.null(record)) return(NULL)
  fields <- list(draws = draws, where = where)
  if (call$name != "mice") return(fields)
  post <- value$post[nzchar(value$post)]
  c(fields, list(setup = list(
    blocks = lapply(value$blocks, as.list), visits = as.list(unname(value$visitSequence)),
    formulas = get_column_formulas(value), passive = inline_passive_formulas(value$method),
    post = Map(translate_post, post, names(post), MoreArgs = list(names(data)))
  )))
}

describe_fits <- function(call, value) {
  estimates <- get_coefficients(value$analyses)
  first <- if (is.null(estimates)) value$analyses[1]
  push_history("fits", list(id = call$record$id, estimates = estimates, first = first))
  if (!is.null(call$record)) list(model = describe_model(value$analyses[[1]]), estimates = estimates)
}

describe_pooled <- function(call, value) {
  if (is.null(call$record)) return(NULL)
  fits <- get_fits(call$subject)
  fields <- list(model = describe_model(fits[[1]]), m = length(fits))
  # Models that the script fitted separately are attributed to their latest imputation.
  if (is.null(call$record$source)) fields$source <- rev(get_sources(state$step))[1]
  if (inherits(value, "mipo")) {
    pooled <- value$pooled
    labels <- lapply(pooled[intersect(c("y.level", "term"), names(pooled))], as.character)
    fields$pooled <- data.frame(
      term = as_utf8(do.call(paste, c(unname(labels), sep = ": "))), estimate = pooled$estimate,
      t = pooled$t, df = pooled$df, lambda = pooled$lambda
    )
  }
  fields
}

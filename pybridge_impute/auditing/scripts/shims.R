# Shims for calls that work only on the author's computer, or in an older R.

installers <- c(remotes = "^install_", devtools = "^install_", BiocManager = "^install$", renv = "^(install|restore)$")
tuners <- c(
  caret = "^(train|rfe)$", tune = "^(tune_grid|tune_bayes|fit_resamples)$", xgboost = "^xgb\\.cv$",
  rBayesianOptimization = "^BayesianOptimization$", randomForest = "^tuneRF$"
)
masks <- new.env()
# A larger R data file is not loaded to find the name of its variable.
max_searched_bytes <- 2e7

# Attaches `masks` in front of all packages.
attach_masks <- function() {
  if ("audit" %in% search()) detach("audit", character.only = TRUE)
  attach(masks, name = "audit", warn.conflicts = FALSE)
}

install_shims <- function() {
  make_stub <- function(name) {
    force(name)
    function(...) {
      record_event("ignored", name)
      invisible()
    }
  }
  for (name in c("install.packages", "update.packages", "remove.packages", "View", "browseURL")) {
    replace_function("utils", name, function(old) make_stub(name))
  }
  for_each_export(installers, function(package, name) replace_function(package, name, function(old) make_stub(name)))
  for_each_export(tuners, function(package, name) add_prologue(package, name, as.call(c(skip_tuning, name))))
  add_prologue("utils", "read.table", as.call(c(emulate_windows_encoding)))
  # Before version 1.37, knitr let any fence close a chunk.
  call_on_load("knitr", function() {
    replace_function("knitr", "match_chunk_end", function(old) function(...) tryCatch(old(...), error = function(error) TRUE))
  })
  redirect_paths()
  add_prologue("base", "library", bquote(if (.(as.call(c(prepare_library_call)))) return(invisible(TRUE))))
  # The search for conflicts would read the script's variables, including invalid ones.
  for (name in c("library", "attach")) add_prologue("base", name, quote(warn.conflicts <- FALSE))
  arguments <- get_setting_list("arguments")
  replace_function("base", "commandArgs", function(old) {
    function(trailingOnly = FALSE) {
      if (trailingOnly && !length(arguments)) record_event("no_arguments", "")
      c(if (!trailingOnly) c("R", paste0("--file=", state$script), if (length(arguments)) "--args"), arguments)
    }
  })

  screen <- function(...) grDevices::pdf(NULL)
  for (name in c("x11", "X11", "windows", "quartz", "win.graph")) masks[[name]] <- screen
  masks$memory.limit <- make_stub("memory.limit")
  masks$p_load <- masks$shelf <- load_packages
  masks$here <- masks$.here <- function(...) file.path(find_project_root(), ...)
  masks$i_am <- masks$.i_am <- function(path, ...) invisible(state$project_root <- find_directory_with(path))
  masks$file.choose <- masks$choose.files <- choose_data_file
  masks$getActiveDocumentContext <- masks$getSourceEditorContext <- function(...) list(path = state$script)
  masks$isAvailable <- function(...) FALSE
  # The session must outlive the script, for the next script and for the reruns.
  masks$quit <- masks$q <- function(save = "default", status = 0, ...) {
    if (status != 0) record_event("stopped", paste0("The script quit with status ", status, "."))
    state$has_quit <- TRUE
    invokeRestart("quit_script")
  }
  # Scripts test this for 0 to learn that they are run, and not sourced.
  masks$sys.nframe <- function() {
    is_sourced <- length(state$sourcing) || "source" %in% list_active_calls()
    if (identical(parent.frame(), globalenv()) && !is_sourced) 0L else sys.parent()
  }
  attach_masks()
  state$initial_search_path <- search()
  restore_old_defaults(get_setting_list("old_defaults"))
}

skip_tuning <- function(name) {
  if (is_imputing()) return()
  record_event("tuning", name)
  stop(structure(list(message = paste(name, "is not run.")), class = c("skipped_tuning", "error", "condition")))
}

# Runs at the start of read.table. R on Windows read files as Latin-1 before R 4.2.
emulate_windows_encoding <- function() {
  frame <- parent.frame()
  if (!is_supplied("file", frame) || nzchar(frame$fileEncoding) || frame$encoding != "unknown") return()
  if (!is.character(frame$file) || length(frame$file) != 1 || !nzchar(frame$file)) return()
  path <- resolve_input_path(frame$file)
  if (!file.exists(path)) return()
  if (!all(validUTF8(readLines(path, warn = FALSE)))) frame$fileEncoding <- "latin1"
  if (!identical(readBin(path, "raw", 3), as.raw(c(0xef, 0xbb, 0xbf)))) return()
  # The byte order mark was then a prefix of the first column's name, which a script may use.
  frame$make.names <- function(names, ...) {
    marked <- paste0("\u00ef..", substring(make.names(paste0("x", names[1])), 2))
    make.names(if (marked %in% get_setting_list("bom_columns")) c(marked, names[-1]) else names, ...)
  }
}

# The nearest directory of the copy, from that of the script upwards, that has one of `paths`.
find_directory_with <- function(paths) {
  directory <- dirname(state$script)
  while (directory != get_setting("COPY") && !length(Sys.glob(file.path(directory, paths)))) directory <- dirname(directory)
  directory
}

find_project_root <- function() c(state$project_root, find_directory_with(c(".here", "*.Rproj")))[1]

choose_data_file <- function(...) {
  for (directory in get_setting(c("SUPPLIED", "COPY"))) {
    files <- list.files(directory, "\\.(csv|tsv|xlsx?|sav|dta|rds)$", full.names = TRUE, recursive = TRUE, ignore.case = TRUE)
    if (length(files) != 1) next
    record_event("chosen_file", basename(files))
    return(files)
  }
  stop("The script opens a file dialog. Supply the one file to choose with `data` (--data).")
}

# Defines a variable that an error reports as missing, if the repository has an R data file of its
# name, or else one with only that variable. Returns whether it did. The author had it from a package
# or from an earlier session.
load_missing_variable <- function(error, step) {
  text <- conditionMessage(error)
  name <- regmatches(text, regexec("object '([^']+)' not found", text))[[1]][2]
  if (is.na(name) || name %in% names(step$globals)) return(FALSE)
  files <- list.files(get_setting("COPY"), "\\.(rds|rda|rdata)$", full.names = TRUE, recursive = TRUE, ignore.case = TRUE)
  files <- files[file.mtime(files) <= state$start_time]
  is_named <- tools::file_path_sans_ext(basename(files)) == name
  files <- files[if (any(is_named)) is_named else vapply(files, read_variable_name, "") == name]
  if (length(files) != 1) return(FALSE)
  value <- tryCatch(error = function(error) NULL, {
    if (endsWith(tolower(files), ".rds")) readRDS(files) else mget(load(files, loaded <- new.env()), loaded)[[name]]
  })
  if (is.null(value)) return(FALSE)
  step$globals[[name]] <- value
  record_event("loaded_variable", get_relative_path(files))
  TRUE
}

# The name of the only variable in an R data file, or "". A saved workspace has several, which may be stale.
read_variable_name <- function(path) {
  if (endsWith(tolower(path), ".rds") || file.size(path) > max_searched_bytes) return("")
  if (is.null(state$variable_names[[path]])) {
    names <- tryCatch(suppressWarnings(load(path, new.env())), error = function(error) NULL)
    state$variable_names <- c(state$variable_names, stats::setNames(list(if (length(names) == 1) names else ""), path))
  }
  state$variable_names[[path]]
}

restore_old_defaults <- function(names) {
  set_default <- function(package, name, argument, value) {
    replace_function(package, name, function(f) {
      if (argument %in% names(formals(f))) formals(f)[[argument]] <- value
      f
    })
  }
  if ("sample.kind" %in% names && getRversion() >= "3.6") suppressWarnings(RNGkind(sample.kind = "Rounding"))
  if ("use.matcher" %in% names) call_on_load("mice", function() set_default("mice", "mice.impute.pmm", "use.matcher", TRUE))
  if ("stringsAsFactors" %in% names && getRversion() >= "4.0") {
    set_default("utils", "read.table", "stringsAsFactors", quote(getOption("stringsAsFactors", TRUE)))
    # Today's packages expect today's default.
    is_called_by_script <- function(caller) identical(topenv(caller), globalenv()) && getOption("stringsAsFactors", TRUE)
    set_default("base", "data.frame", "stringsAsFactors", bquote(.(is_called_by_script)(parent.frame())))
  }
}

# Runs the scripts under audit in one session, and then the reruns that Python requests. The audit
# defines nothing in the global environment, so a script can neither see it nor remove it.

local(envir = new.env(parent = baseenv()), {
  get_setting <- function(name) Sys.getenv(paste0("PYBRIDGE_AUDIT_", name))
  get_setting_list <- function(name) {
    path <- file.path(get_setting("SETTINGS"), name)
    bytes <- readBin(path, "raw", file.size(path))
    readBin(bytes, "character", sum(bytes == 0))
  }
  sys.source(get_setting("COMMON"), environment(), keep.source = FALSE)
  parts <- c(
    "hooks", "locate", "paths", "packages", "shims", "files", "statements", "failures", "describe",
    "post", "record", "models", "slow", "substitute", "completed", "rerun"
  )
  for (part in parts) {
    sys.source(file.path(get_setting("SCRIPTS"), paste0(part, ".R")), environment(), keep.source = FALSE)
  }

  # The loops are in a function, as R would compile a loop that it met here.
  main <- function() {
    options(keep.source = TRUE, device = function(...) grDevices::pdf(NULL))
    state$start_time <- Sys.time()
    state$deadline <- as.double(get_setting("DEADLINE"))
    scripts <- get_setting_list("scripts")
    directories <- get_setting_list("directories")
    update_needed_names(parse_statements(as_utf8(get_setting_list("code"))))
    install_shims()
    start_recording()
    watch_models()
    for (i in seq_along(scripts)) {
      state$script <- scripts[i]
      state$has_quit <- FALSE
      state$project_root <- NULL
      state$inherited_packages <- .packages()
      state$directory <- directories[i]
      setwd(directories[i])
      run_file(scripts[i])
    }
    save_record(list(kind = "end", sites = as.list(sites)))
    serve_reruns()
  }
  # Compiling the audit's own functions would cost more than it saves.
  for (name in ls()) if (is.function(get(name))) assign(name, prepend_calls(get(name)))
  invisible(main())
})

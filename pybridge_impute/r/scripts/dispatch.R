# The worker's one entry point. The worker defines `script_directory` before it reads this file.

options(device = function(...) grDevices::pdf(NULL))

scripts <- new.env()

# The scripts in `includes` are evaluated in the same environment.
load_script <- function(name, includes = NULL) {
  if (is.null(scripts[[name]])) {
    script_environment <- new.env(parent = if (name == "common") environment(load_script) else load_script("common"))
    for (path in file.path(script_directory, paste0(c(includes, name), ".R"))) {
      sys.source(path, script_environment, keep.source = FALSE)
    }
    scripts[[name]] <- script_environment
  }
  scripts[[name]]
}

# Formats a condition with the calling function's name only, because its arguments may be whole tables.
format_condition <- function(condition) {
  call <- conditionCall(condition)
  caller <- if (is.call(call) && !is.function(call[[1]])) deparse(call[[1]])[1]
  where <- if (length(caller) && !caller %in% c("eval", "doTryCatch")) paste0(" in ", caller, "()")
  paste0("R", where, ": ", trimws(conditionMessage(condition)))
}

# rpy2 decodes strings as UTF-8, and fails on invalid bytes.
as_utf8 <- function(text) iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "byte")

# The ten-thousands digit of a seed's first word is its sample.kind. R before 3.6 has only "Rounding".
to_supported_seed <- function(seed) if (getRversion() < "3.6") replace(seed, 1, seed[1] %% 10000L) else seed

dispatch <- function(request) {
  # The scripts are vectorised, so compiling them takes longer than it saves. Packages are already
  # compiled, and user code runs in other workers, which keep the JIT compiler.
  if (!request$user_code) compiler::enableJIT(0)
  reply <- list(value = NULL, error = NULL, missing_package = NULL, rng = NULL)
  warnings <- character()
  tryCatch(
    withCallingHandlers(
      {
        run <- load_script(request$script)[[request$name]]
        if (!is.null(request$rng)) assign(".Random.seed", to_supported_seed(request$rng), envir = globalenv())
        reply["value"] <- list(do.call(run, request$arguments))
        if (!is.null(request$rng)) reply$rng <- globalenv()$.Random.seed
      },
      warning = function(condition) {
        if (length(warnings) < 50) warnings <<- union(warnings, format_condition(condition))
        if (!is.null(findRestart("muffleWarning"))) invokeRestart("muffleWarning")
      }
    ),
    error = function(condition) {
      reply$error <<- as_utf8(format_condition(condition))
      if (inherits(condition, "packageNotFoundError")) reply$missing_package <<- condition$package
    }
  )
  if (isTRUE(request$wants_versions)) {
    loaded <- lapply(stats::setNames(nm = loadedNamespaces()), function(p) getNamespaceVersion(p)[[1]])
    # Omit the base packages, whose version equals R's.
    reply$loaded <- c(list(R = loaded$base), loaded[unlist(loaded) != loaded$base])
  }
  c(reply, list(warnings = as_utf8(warnings)))
}

# Patching of functions inside their packages, so that every way of calling them is intercepted.

state <- new.env()

# Calls `action` when a package has loaded, which is before anything can import from it.
call_on_load <- function(package, action) {
  force(action)
  setHook(packageEvent(package, "onLoad"), function(...) action())
  if (isNamespaceLoaded(package)) action()
}

# Assigns `change(old)` in the namespace, the attached package and the S3 method tables.
replace_function <- function(package, name, change) {
  old <- get0(name, asNamespace(package), inherits = FALSE)
  if (typeof(old) != "closure" || isS4(old)) return()
  new <- change(old)
  attached <- intersect(paste0("package:", package), search())
  methods <- lapply(intersect(c("base", "stats", "tidyr", package), loadedNamespaces()), function(home) asNamespace(home)$.__S3MethodsTable__.)
  for (env in c(asNamespace(package), lapply(attached, as.environment), methods)) {
    if (!exists(name, env, inherits = FALSE)) next
    locked <- bindingIsLocked(name, env)
    unlockBinding(name, env)
    assign(name, new, env)
    if (locked) lockBinding(name, env)
  }
}

# The same function with some calls first. Unlike a wrapper it adds no frame, so match.call(),
# missing() and parent.frame() give what they gave. R's compiler would spend up to a second on
# each patched function, but it skips one whose code is all in an `else` branch as too small.
prepend_calls <- function(f, ...) {
  body(f) <- call("if", FALSE, NULL, as.call(c(quote(`{`), list(...), body(f))))
  f
}

add_prologue <- function(package, name, ...) {
  replace_function(package, name, function(f) prepend_calls(f, ...))
}

# Calls `action(package, name)` for the exports that match each package's pattern.
for_each_export <- function(patterns, action) {
  Map(function(package, pattern) {
    call_on_load(package, function() {
      for (name in grep(pattern, getNamespaceExports(package), value = TRUE)) action(package, name)
    })
  }, names(patterns), patterns)
}

is_supplied <- function(name, frame) !eval(call("missing", as.name(name)), frame)

# The name of the function in a call, without its package.
get_call_name <- function(call) {
  head <- if (is.call(call)) call[[1]]
  if (is.call(head) && length(head) == 3) head <- head[[3]]
  if (is.name(head)) as.character(head) else ""
}

list_active_calls <- function() vapply(sys.calls(), get_call_name, "")

get_package_name <- function(env) environmentName(topenv(env))

# Forked processes record too, so an id includes the process id.
generate_id <- function() {
  state$ids <- sum(state$ids, 1L)
  sprintf("%d-%d", Sys.getpid(), state$ids)
}

# Writes atomically, as R may be killed at any moment.
save_object <- function(object, name) {
  path <- file.path(get_setting("RECORDS"), name)
  saveRDS(object, paste0(path, ".part"), compress = FALSE)
  file.rename(paste0(path, ".part"), path)
  name
}

save_record <- function(record) {
  if (is.null(record[["id"]])) record$id <- generate_id()
  if (is.null(record[["time"]])) record$time <- as.double(Sys.time())
  save_object(record, paste0(if (is.null(state$rerun)) "record-" else "rerun-", record$id))
  record
}

# Records an event for the report. Of a rerun, only a failure is recorded.
record_event <- function(what, text, location = get_statement_location()) {
  text <- substr(gsub("\\s*\n\\s*", " ", as_utf8(text)), 1, 300)
  key <- paste(what, text, location$file, location$line)
  if (key %in% state$events || !is.null(state$rerun) && what != "rerun_failed") return()
  if (sum(startsWith(c(state$events, ""), what)) >= 500) return()
  state$events <- c(state$events, key)
  save_record(list(kind = "event", what = what, text = text, file = location$file, line = location$line))
}

# Inspecting the stack, unlike a depth counter, is correct however a function exits.
is_active <- function(frame) !is.null(frame) && any(vapply(sys.frames(), identical, NA, frame))

get_random_state <- function() globalenv()$.Random.seed

set_random_state <- function(value) if (!is.null(value)) assign(".Random.seed", value, globalenv())

as_utf8 <- function(text) iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "byte")

# Redirection of the paths that scripts read and write, and tracking of those files.

readers <- c(
  readr = "^read_", haven = "^read_", readxl = "^(read_|excel_sheets)", foreign = "^read\\.",
  data.table = "^fread$", openxlsx = "^read\\.xlsx$", rio = "^import$", vroom = "^vroom$",
  readstata13 = "^read\\.", xlsx = "^read\\.", arrow = "^read_", qs = "^qread$", fst = "^read_fst$"
)
writers <- c(
  readr = "^write_", haven = "^write_", foreign = "^write\\.", data.table = "^fwrite$", writexl = "^write_xlsx$",
  openxlsx = "^(write\\.xlsx|saveWorkbook)$", rio = "^export$", xlsx = "^write\\.", arrow = "^write_",
  qs = "^qsave$", fst = "^write_fst$", ggplot2 = "^ggsave$"
)

redirect_paths <- function() {
  replace_function("base", "setwd", confine_setwd)
  for (name in c("file", "gzfile", "bzfile", "xzfile")) add_prologue("base", name, as.call(c(redirect_connection)))
  for (name in c("pdf", "png", "jpeg", "tiff", "svg")) add_path_hook("grDevices", name, resolve_output_path)
  for (name in c("load", "readRDS", "source")) add_path_hook("base", name, resolve_input_path, "file")
  confine_file_operations()
  for_each_export(writers, function(package, name) add_path_hook(package, name, resolve_output_path))
  for_each_export(readers, function(package, name) {
    first_argument <- names(formals(get(name, asNamespace(package))))[1]
    # UseMethod passes the original argument to the method.
    for (target in paste0(name, c("", ".default"))) add_path_hook(package, target, resolve_input_path, first_argument)
  })
}

# A script's own calls that copy, move or delete files act on the redirected copies of outside files.
confine_file_operations <- function() {
  confine <- function(name, build) {
    replace_function("base", name, function(old) {
      confined <- build(old)
      function(...) {
        # In `lapply(paths, unlink)`, the caller is a package's function and the callee is `FUN`.
        is_callback <- get_call_name(sys.call()) != name
        if (is_callback || identical(topenv(parent.frame()), globalenv())) confined(...) else old(...)
      }
    })
  }
  map_paths <- function(paths, resolve) vapply(as.character(paths), resolve, "", USE.NAMES = FALSE)
  to_removable <- function(path) if (is_outside(path)) get_redirected_path(path) else path
  to_destination <- function(path) {
    destination <- resolve_output_path(path)
    if (dir.exists(path)) dir.create(destination, showWarnings = FALSE)
    destination
  }
  confine("unlink", function(old) function(x, ...) old(map_paths(x, to_removable), ...))
  confine("file.remove", function(old) function(...) old(map_paths(c(...), to_removable)))
  confine("dir.create", function(old) function(path, ...) old(to_removable(path), ...))
  confine("file.create", function(old) {
    function(..., showWarnings = TRUE) old(map_paths(c(...), resolve_output_path), showWarnings = showWarnings)
  })
  confine("file.copy", function(old) {
    function(from, to, ...) old(map_paths(from, resolve_input_path), map_paths(to, to_destination), ...)
  })
  confine("file.rename", function(old) {
    function(from, to) old(map_paths(from, resolve_read_write_path), map_paths(to, resolve_output_path))
  })
}

add_path_hook <- function(package, name, resolve, arguments = c("file", "filename", "path", "sink")) {
  replace_function(package, name, function(f) {
    argument <- setdiff(intersect(arguments, names(formals(f))), "...")
    if (length(argument)) prepend_calls(f, as.call(c(redirect_argument, argument[1], resolve))) else f
  })
}

redirect_argument <- function(argument, resolve, frame = parent.frame()) {
  if (is.null(state$step) || !is_supplied(argument, frame)) return()
  path <- frame[[argument]]
  if (!is.character(path) || length(path) != 1 || is.na(path) || nchar(path, "bytes") > 1000) return()
  if (grepl("^(|stdin|clipboard.*|/dev/.*|nul:?)$|\n", path, useBytes = TRUE)) return()
  if (any(startsWith(path, get_setting(c("RECORDS", "SETTINGS")))) || startsWith(path, R.home())) return()
  frame[[argument]] <- path <- resolve(path)
  step <- state$step
  if (is.null(step$paths[[key <- normalize_path(path)]])) step$paths[[key]] <- get_file_status(path)
  if (identical(resolve, resolve_output_path)) return()
  add_parents(state$file_writers[[key]])
  check_unwritten_file(path)
}

# A skipped statement would have replaced this file. A version that the repository ships is the
# author's result of that statement, but one that this run wrote is an intermediate result.
check_unwritten_file <- function(path) {
  is_match <- function(entry) any(vapply(entry$patterns, grepl, NA, basename(path))) && !isTRUE(file.mtime(path) > entry$time)
  entry <- Find(is_match, state$unwritten_files)
  if (is.null(entry) || !is.null(state$rerun)) return()
  if (isTRUE(file.mtime(path) <= state$start_time)) return(record_event("shipped_file", get_relative_path(path)))
  state$step$blocker <- entry$location
  stop("The file is invalid.")
}

redirect_connection <- function() {
  frame <- parent.frame()
  # A connection that the script creates without a mode can be opened for writing later.
  is_unopened <- identical(frame$open, "") && identical(topenv(parent.frame(2)), globalenv())
  resolve <- if (is_unopened || startsWith(frame$open, "r+")) resolve_read_write_path else resolve_input_path
  redirect_argument("description", if (grepl("^[wa]", frame$open)) resolve_output_path else resolve, frame)
}

get_file_status <- function(path) unlist(file.info(path, extra_cols = FALSE)[c("size", "mtime")], use.names = FALSE)

has_changed_on_disk <- function(path, status) !identical(get_file_status(path), status)

# Unlike normalizePath, this also resolves the directory of a file that does not exist.
normalize_path <- function(path) {
  if (file.exists(path) || dirname(path) == path) return(normalizePath(path, "/", FALSE))
  file.path(normalize_path(dirname(path)), basename(path))
}

is_within <- function(path, directory) startsWith(paste0(normalize_path(path), "/"), paste0(normalize_path(directory), "/"))

get_relative_path <- function(path) {
  if (!file.exists(path) || !is_within(path, get_setting("COPY"))) return(path)
  substring(normalize_path(path), nchar(normalize_path(get_setting("COPY"))) + 2)
}

split_path <- function(path) strsplit(path, "[/\\\\]+")[[1]]

# The file in the scratch directory that replaces one outside it.
get_redirected_path <- function(path) {
  parts <- split_path(if (grepl("^[A-Za-z]:", path)) path else normalize_path(path))
  paste(c(get_setting("SCRATCH"), "outside", gsub(":|^\\.\\.$", "_", parts[nzchar(parts)])), collapse = "/")
}

is_outside <- function(path) grepl("^[A-Za-z]:", path) || !is_within(path, get_setting("SCRATCH"))

# Reruns repeat a script's writes, so none may reach a file outside the scratch directory.
resolve_output_path <- function(path) {
  if (is_outside(path)) {
    record_event("redirected_file", path)
    path <- get_redirected_path(path)
  }
  dir.create(dirname(path), showWarnings = FALSE, recursive = TRUE)
  path
}

# Replaces a file outside the scratch directory by a copy, which the script may read and write.
resolve_read_write_path <- function(path) {
  path <- resolve_input_path(path)
  if (grepl("://", path, fixed = TRUE) || !is_outside(path)) return(path)
  copy <- get_redirected_path(path)
  dir.create(dirname(copy), showWarnings = FALSE, recursive = TRUE)
  if (file.exists(path)) file.copy(path, copy, copy.mode = FALSE, copy.date = TRUE)
  copy
}

# Replaces a missing file by the redirected, supplied or copied one whose path has the longest
# common ending.
resolve_input_path <- function(path) {
  is_inside <- is_within(path, get_setting("SCRATCH"))
  if (is_inside && file.exists(path)) return(path)
  if (file.exists(get_redirected_path(path))) return(get_redirected_path(path))
  if (file.exists(path)) return(path)
  written <- find_files_by_ending(path, file.path(get_setting("SCRATCH"), "outside"))
  for (directory in c(get_setting("SUPPLIED"), get_setting("COPY"))) {
    found <- find_files_by_ending(path, directory)
    # A file that this run wrote supersedes those that the repository ships.
    if (any(is_new <- file.mtime(found$files) > state$start_time)) found$files <- found$files[is_new]
    if (found$score > written$score && length(unique(tools::md5sum(found$files))) == 1) {
      is_supplied_file <- directory == get_setting("SUPPLIED")
      record_event("found_file", if (is_supplied_file) basename(found$files[1]) else get_relative_path(found$files[1]))
      return(found$files[1])
    }
  }
  if (length(written$files) == 1) return(written$files)
  state$missing_file <- path
}

# The files in `directory` that share the most trailing components with `path`, and that count.
find_files_by_ending <- function(path, directory) {
  parts <- rev(tolower(split_path(sub("\\?raw=true$", "", path))))
  files <- list.files(directory, recursive = TRUE, full.names = TRUE)
  files <- files[tolower(basename(files)) == parts[1]]
  scores <- vapply(files, function(file) sum(cumprod(rev(tolower(split_path(file)))[seq_along(parts)] == parts), na.rm = TRUE), 0)
  list(files = files[scores == max(scores, 0)], score = max(scores, 0))
}

# Confines setwd to the copy. An outside path maps to the copy's directory with the same ending.
confine_setwd <- function(setwd) {
  force(setwd)
  function(dir) {
    dir <- tryCatch(as.character(dir)[1], error = function(error) "")
    if (dir.exists(dir) && (is_within(dir, get_setting("COPY")) || is_within(dir, tempdir()))) {
      return(setwd(dir))
    }
    parts <- split_path(dir)
    endings <- vapply(seq_along(parts), function(i) paste(parts[i:length(parts)], collapse = "/"), "")
    directories <- file.path(get_setting("COPY"), endings)
    directories <- Filter(function(path) dir.exists(path) && is_within(path, get_setting("COPY")), directories)
    if (identical(parts[length(parts)], basename(get_setting("COPY")))) directories <- c(directories, get_setting("COPY"))
    record_event("setwd", dir)
    setwd(c(directories, state$directory)[1])
  }
}

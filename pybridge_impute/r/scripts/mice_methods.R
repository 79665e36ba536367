# Finds mice.impute.* functions in the installed packages.

# The installed packages that export `name`. It reads their indices, and loads only those that match.
find_exporting_packages <- function(name) {
  if (name %in% getNamespaceExports("mice")) return("mice")
  indices <- Sys.glob(file.path(.libPaths(), "*", "R", "*.rdx"))
  matches <- Filter(function(path) name %in% names(readRDS(path)$variables), indices)
  Filter(function(package) name %in% getNamespaceExports(package), unique(basename(dirname(dirname(matches)))))
}

# The arguments of `method`, and of the functions in its package that can receive its dots.
list_arguments <- function(method) {
  pending <- list(method)
  arguments <- visited <- character()
  while (length(pending)) {
    arguments <- union(arguments, names(formals(pending[[1]])))
    symbols <- all.names(body(pending[[1]]))
    called <- if ("..." %in% symbols) setdiff(symbols, c(visited, "..."))
    visited <- c(visited, called)
    objects <- mget(as.character(called), environment(method), ifnotfound = list(NULL))
    pending <- c(pending[-1], Filter(is.function, objects))
  }
  setdiff(arguments, c("y", "ry", "x", "wy", "type", "..."))
}

# `package` is "" if it is unknown.
describe_method <- function(method, package) {
  name <- paste0("mice.impute.", method)
  packages <- if (nzchar(package)) package else find_exporting_packages(name)
  if (length(packages) != 1) return(list(packages = as.character(packages)))
  fun <- getExportedValue(loadNamespace(packages), name)
  list(packages = packages, arguments = list_arguments(fun), is_joint = "format" %in% names(formals(fun)))
}

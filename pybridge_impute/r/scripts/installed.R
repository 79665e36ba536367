# The versions of R and of those packages that are installed, without loading any.
get_installed_versions <- function(packages) {
  installed <- Filter(function(name) nzchar(system.file(package = name)), packages)
  version <- function(name) utils::packageDescription(name, fields = "Version")
  c(list(R = as.character(getRversion())), lapply(stats::setNames(nm = installed), version))
}

# Prepare your own R for pybridge_impute. The private R, which is the default, needs none of this.
#
#   Rscript r_requirements.R            installs whatever is missing or too old
#   Rscript r_requirements.R naniar     does so for the named packages only

required <- c(
  "mice", "VIM", "missForest", "naniar", "broom", "ggplot2", "glmnet", "jomo", "lme4", "MASS",
  "mitml", "nnet", "norm", "pan", "randomForest", "ranger", "rpart", "survival",
  "geepack", "lattice", "survey"
)
min_versions <- c(missForest = "1.6") # Earlier versions have no `backend` argument.

is_usable <- function(package) {
  nzchar(system.file(package = package)) &&
    (is.na(min_versions[package]) || packageVersion(package) >= min_versions[[package]])
}

get_writable_library <- function() {
  if (file.access(.libPaths()[1], mode = 2) != 0) {
    personal <- strsplit(Sys.getenv("R_LIBS_USER"), .Platform$path.sep)[[1]][1]
    dir.create(personal, recursive = TRUE, showWarnings = FALSE)
    .libPaths(c(personal, .libPaths()))
  }
  .libPaths()[1]
}

arguments <- commandArgs(trailingOnly = TRUE)
requested <- if (length(arguments)) arguments else required
missing_packages <- Filter(Negate(is_usable), requested)
if (length(missing_packages)) {
  if ("@CRAN@" %in% getOption("repos")) chooseCRANmirror(ind = 1, local.only = TRUE)
  install.packages(missing_packages, lib = get_writable_library())
}

# install.packages() only warns when it fails.
failed <- Filter(Negate(is_usable), missing_packages)
if (length(failed)) stop("could not install ", toString(failed), call. = FALSE)
for (package in requested) cat(package, " ", format(packageVersion(package)), "\n", sep = "")

# Prints R's version and paths. The "pybridge:" prefix distinguishes these lines from a profile's output.
properties <- c(
  home = R.home(),
  version = as.character(getRversion()),
  R_LIBS = paste(.libPaths(), collapse = .Platform$path.sep),
  Sys.getenv(c("R_LIBS_USER", "R_LIBS_SITE", "LD_LIBRARY_PATH"))
)
writeLines(c("", paste0("pybridge:", names(properties), "=", properties)))

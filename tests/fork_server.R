# Loads the packages in the arguments, then runs each script whose path arrives on stdin in a fork.
# A fork starts with an empty workspace and no seed, and nothing that it changes reaches the next one.
# The reply is one line: empty after a success, and otherwise the error.
local({
  compiler::enableJIT(0) # Each fork would compile the same functions again.
  for (package in commandArgs(TRUE)) loadNamespace(package)
  # Each fork would also read the same functions from the packages' lazy-load databases.
  for (package in c("base", "stats", commandArgs(TRUE))) as.list(asNamespace(package), all.names = TRUE)
  rm(list = ls(globalenv(), all.names = TRUE), envir = globalenv())
  invisible(gc())

  run_script <- function(path) {
    setwd(dirname(path))
    source(basename(path), print.eval = TRUE)
    grDevices::graphics.off()
    ""
  }

  requests <- file("stdin", "r")
  while (length(path <- readLines(requests, 1))) {
    job <- parallel::mcparallel(run_script(path), mc.set.seed = FALSE, silent = TRUE)
    error <- parallel::mccollect(job)[[1]]
    writeLines(if (is.null(error)) "The fork exited before the end of the script." else gsub("\n", " ", error))
    flush(stdout())
  }
})

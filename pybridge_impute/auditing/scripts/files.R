# Splitting of scripts and documents into top-level statements.

run_file <- function(path, lines = read_script_lines(path)) {
  if (should_stop()) return()
  name <- get_relative_path(path)
  if (grepl("\\.(rmd|qmd|rmarkdown)$", tolower(path))) run_document(lines, name) else run_lines(lines, name)
}

read_script_lines <- function(path) as_utf8(readLines(path, encoding = "UTF-8", warn = FALSE))

should_stop <- function() isTRUE(state$has_quit) || isTRUE(state$has_timed_out)

# Runs code that starts after `offset` lines of the file `name`, and resumes after a syntax error.
run_lines <- function(lines, name, offset = 0) {
  # The audit has its own versions of these packages' functions.
  lines <- gsub("\\b(pacman|librarian|rstudioapi)::", "", lines)
  lines <- c(character(offset), gsub("\\bhere::(here|i_am)\\b", ".\\1", lines))
  try_parse <- function(last) {
    text <- lines[seq_len(last)]
    tryCatch(parse(text = text, srcfile = srcfilecopy(name, text), keep.source = TRUE), error = identity)
  }
  while (!should_stop()) {
    parsed <- try_parse(length(lines))
    if (!inherits(parsed, "error")) return(run_statements(parsed))
    problem <- conditionMessage(parsed)
    line <- as.integer(regmatches(problem, regexec(":([0-9]+):[0-9]+", problem))[[1]][2])
    last <- line <- min(line, length(lines), na.rm = TRUE)
    while (inherits(parsed <- try_parse(last), "error")) last <- last - 1
    run_statements(parsed)
    starts <- c(grep("^[[:alpha:]]", lines), length(lines) + 1)
    end <- min(starts[starts > max(line, last + 1)], length(lines) + 1) - 1
    assignments <- grep("^\\s*[[:alpha:].][^ ]* *(<-|=)", lines[(last + 1):end], value = TRUE)
    # The target of `levels(d$x) <- ` is d.
    replacements <- grep("^\\s*[[:alpha:].].*<-", lines[(last + 1):end], value = TRUE)
    assignments <- c(assignments, sub("^\\s*([[:alnum:]._]+\\()+", "", replacements))
    location <- list(file = name, line = line)
    invalidate_variables(sub("^\\s*([[:alnum:]._]*).*", "\\1", assignments), location)
    record_event("failed", problem, location)
    lines[seq_len(end)] <- ""
  }
}

run_statements <- function(statements) {
  for (i in seq_along(statements)) {
    if (should_stop()) return()
    state$statement <- attr(statements, "srcref")[[i]]
    cat(unlist(get_statement_location()), file = file.path(get_setting("RECORDS"), "line"), sep = "\n")
    path <- find_sourced_file(statements[[i]])
    if (is.null(path)) run_statement(statements[i]) else run_sourced_file(path)
  }
}

# The file of a top-level `source` call, whose statements are then run and tracked one by one.
find_sourced_file <- function(code) {
  if (get_call_name(code) != "source") return(NULL)
  tryCatch(error = function(error) NULL, {
    call <- match.call(source, code)
    path <- resolve_input_path(eval(call$file, globalenv()))
    if (is.null(call$chdir) && file.exists(path) && !normalizePath(path) %in% state$sourcing) path
  })
}

run_sourced_file <- function(path) {
  outer_files <- state$sourcing
  on.exit(state$sourcing <- outer_files)
  state$sourcing <- c(outer_files, normalizePath(path))
  lines <- read_script_lines(path)
  # If `path` was computed, the file is not among the repository's known scripts.
  if (!normalizePath(path) %in% normalizePath(get_setting_list("sourced_scripts"))) {
    update_needed_names(parse_statements(paste(lines, collapse = "\n")))
  }
  run_file(path, lines)
}

# knitr selects the chunks and passes their code to the audit. Other languages and inline code are not run.
run_document <- function(lines, name) {
  position <- 0
  run_chunk <- function(code, ...) {
    starts <- which(endsWith(lines, code[1]))
    starts <- Filter(function(start) isTRUE(all(endsWith(lines[start + seq_along(code) - 1], code))), starts)
    start <- c(starts[starts > position], starts, position + 1)[1]
    position <<- start + length(code) - 1
    run_lines(code, name, start - 1)
    list()
  }
  tryCatch(
    {
      options(knitr.duplicate.label = "allow")
      knitr::render_markdown()
      knitr::opts_knit$set(root.dir = getwd())
      knitr::knit_hooks$set(evaluate = run_chunk, evaluate.inline = function(...) "")
      knitr::opts_hooks$set(engine = function(options) {
        if (tolower(options$engine) != "r") options$eval <- FALSE
        utils::modifyList(options, list(engine = "R", cache = 0, dev = "pdf", dev.args = NULL, tidy = FALSE, echo = FALSE))
      })
      parameters <- knitr::knit_params(lines)
      if (length(parameters)) assign("params", lapply(parameters, `[[`, "value"), globalenv())
      knitr::knit(text = lines, envir = globalenv(), quiet = TRUE)
    },
    error = function(error) record_event("stopped", conditionMessage(error), list(file = name, line = position + 1))
  )
}

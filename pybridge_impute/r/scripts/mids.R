# Conversion between mids objects and plain data. Code stored in a mids is never evaluated here.

serialize_mids <- function(imp) {
  data <- as.data.frame(imp$data)
  where <- if (is.null(imp$where)) is.na(data) else imp$where
  blocks <- if (is.null(imp$blocks)) as.list(stats::setNames(nm = names(data))) else imp$blocks
  calltype <- if (is.null(imp$calltype)) attr(blocks, "calltype") else imp$calltype
  is_data <- function(x) is.atomic(x) || is.null(x) || (is.list(x) && all(vapply(x, is_data, NA)))
  blots <- lapply(imp$blots, function(arguments) Filter(is_data, as.list(arguments)))
  structure(class = "mids_parts", list(
    data = data,
    completed = unname(lapply(mice::complete(imp, "all"), as.data.frame)),
    where = unname(where),
    blocks = lapply(blocks, as.character),
    block_methods = as.list(imp$method),
    block_predictors = imp$predictorMatrix,
    visit_sequence = as.character(imp$visitSequence),
    formulas = lapply(imp$formulas, deparse1),
    calltype = as.list(calltype),
    post = as.list(imp$post),
    blots = structure(list(blots), class = "for_user"),
    lost_blots = as.character(names(blots)[lengths(blots) < lengths(imp$blots)]),
    ignore = imp$ignore,
    seed = imp$seed,
    iteration = imp$iteration,
    last_seed_value = imp$lastSeedValue,
    chain_columns = rownames(imp$chainMean),
    chain_mean = unname(imp$chainMean),
    chain_variance = unname(imp$chainVar),
    events = imp$loggedEvents[c("it", "im", "dep", "meth", "out")],
    version = as.character(imp$version)
  ))
}

build_mids <- function(parts) {
  # mice() draws starting values, which must not advance the caller's random stream.
  saved_seed <- globalenv()$.Random.seed
  if (!is.null(saved_seed)) on.exit(assign(".Random.seed", saved_seed, envir = globalenv()))
  imp <- as_mids(parts[["data"]], parts[["completed"]])
  if (!is.null(parts[["seed"]])) imp$seed <- parts[["seed"]]
  imp$lastSeedValue <- parts[["last_seed_value"]]
  if (!is.null(parts[["ignore"]])) imp$ignore <- parts[["ignore"]]
  set_chains(set_models(imp, parts), parts[["chains"]], parts[["events"]])
}

set_models <- function(imp, parts) {
  if (is.null(parts[["methods"]])) return(imp)
  calltype <- if (is.null(imp$calltype)) attr(imp$blocks, "calltype") else imp$calltype
  if (!is.null(parts[["blocks"]])) {
    imp$blocks <- parts[["blocks"]]
    imp$method <- calltype <- character()
    imp$formulas <- imp$blots <- list()
  }
  imp$method[names(parts[["methods"]])] <- as.character(parts[["methods"]])
  labels <- list(names(imp$method), names(imp$data))
  imp$predictorMatrix <- array(0, lengths(labels), labels)
  imp$predictorMatrix[parts[["rows"]], parts[["columns"]]] <- parts[["predictors"]]
  imp$visitSequence <- parts[["visit_sequence"]]
  imp$post[names(parts[["post"]])] <- as.character(parts[["post"]])
  imp$blots[names(parts[["blots"]])] <- parts[["blots"]]
  imp$formulas[names(parts[["formulas"]])] <- lapply(parts[["formulas"]], as_formula)
  calltype[names(parts[["calltype"]])] <- as.character(parts[["calltype"]])
  # Older versions of mice keep it on the blocks.
  if (is.null(imp$calltype)) attr(imp$blocks, "calltype") <- calltype else imp$calltype <- calltype
  imp
}

# Unlike as.formula(), this evaluates nothing.
as_formula <- function(text) structure(str2lang(text), class = "formula", .Environment = globalenv())

set_chains <- function(imp, chains, events) {
  if (NROW(events)) imp$loggedEvents <- stats::setNames(events, c("it", "im", "dep", "meth", "out"))
  if (is.null(chains)) return(imp)
  imp$iteration <- max(chains$iteration, 0)
  columns <- union(unlist(imp$blocks), names(imp$data))
  labels <- list(columns, seq_len(imp$iteration), paste("Chain", seq_len(imp$m)))
  imp$chainMean <- imp$chainVar <- array(NA_real_, lengths(labels), labels)
  cells <- cbind(match(chains$column, columns), chains$iteration, chains$imputation)
  imp$chainMean[cells] <- chains$mean
  imp$chainVar[cells] <- chains$variance
  imp
}

write_mids <- function(parts, path) save_rds(build_mids(parts), path)

# The mids objects in an rds or rda file, by name.
read_mids <- function(path) {
  objects <- read_objects(path, "imp")
  lapply(Filter(function(object) inherits(object, "mids"), objects), load_script("user")$to_portable)
}

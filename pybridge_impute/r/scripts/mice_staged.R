# mice::mice in two stages: setup, and then mice.mids. In between, some blocks get `formulas`, which
# mice() does not accept with blocks and a predictor matrix, and the chains get the cells and
# the iteration count of an earlier run in `start`.
staged_mice <- function(data, maxit, ..., formulas = list(), start = NULL) {
  seed <- globalenv()$.Random.seed
  imp <- mice::mice(data, maxit = 0, ...)
  imp$formulas[names(formulas)] <- formulas
  # Before 3.18, the call types are an attribute of the blocks.
  is_attribute <- is.null(imp$calltype)
  calltype <- if (is_attribute) attr(imp$blocks, "calltype") else imp$calltype
  if (length(calltype) == 1) calltype <- stats::setNames(rep(calltype, length(imp$blocks)), names(imp$blocks))
  calltype[names(formulas)] <- "formula"
  if (is_attribute) attr(imp$blocks, "calltype") <- calltype else imp$calltype <- calltype
  if (maxit == 0) return(imp)
  for (name in names(start$cells)) {
    labels <- levels(data[[name]])
    imp$imp[[name]][] <- lapply(start$cells[[name]], function(x) {
      if (is.null(labels)) x else factor(labels[x + 1], labels)
    })
  }
  if (!is.null(start)) {
    imp$lastSeedValue <- seed
    imp$iteration <- start$iteration
  }
  offset <- imp$iteration
  imp$chainMean <- imp$chainVar <- array(NA_real_, c(ncol(data), offset, imp$m))
  # mice.mids assumes that the chains' rows are in the order of the columns in the blocks.
  blocks <- imp$blocks
  imp$blocks <- structure(c(list(.all = names(data)), blocks), calltype = attr(blocks, "calltype"))
  settings <- list(...)[c("printFlag", setdiff(names(list(...)), names(formals(mice::mice))))]
  imp <- do.call(mice::mice.mids, c(list(quote(imp), maxit = maxit), settings))
  imp$blocks <- blocks
  imp$chainMean <- imp$chainMean[, offset + seq_len(maxit), , drop = FALSE]
  imp$chainVar <- imp$chainVar[, offset + seq_len(maxit), , drop = FALSE]
  imp
}

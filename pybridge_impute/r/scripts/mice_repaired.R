# mice::mice, with each univariate method called through mice.impute.repaired. The blocks in
# `corrections` are imputed by `correct`, which is draw_corrected of mice_corrected.R.
repaired_mice <- function(data, method, corrections = list(), blots = list(), eps = 1e-4, ...,
                          run = mice::mice, correct = draw_corrected) {
  # mice takes a cluster as integers only.
  codes <- list(...)$predictorMatrix
  clusters <- Filter(function(j) is.factor(data[[j]]) && any(codes[, j] == -2), colnames(codes))
  data[clusters] <- lapply(data[clusters], as.integer)

  # Replaces mice's remove.lindep, which drops the wrong predictors if two or more are redundant.
  find_independent <- function(x, y, maxcor, eps) {
    varies <- apply(x, 2, var) > eps & var(y) >= eps
    kept <- which(varies & suppressWarnings(cor(x, y))[, 1] < maxcor)
    decomposed <- qr(scale(x[, kept, drop = FALSE]), tol = sqrt(eps))
    seq_len(ncol(x)) %in% kept[decomposed$pivot[seq_len(decomposed$rank)]]
  }

  # The namespace of mice inherits from the search path, which has other packages' methods.
  get_method <- function(name) get(paste0("mice.impute.", name), asNamespace("mice"), mode = "function")

  tolerance <- eps
  # `eps` and the other setup arguments are not passed on, since lme4 fails on them.
  impute <- function(y, ry, x, wy, type, inner, correction = NULL, maxcor = 0.99, eps = NULL,
                     remove.collinear = NULL, ...) {
    # mice finds its log by counting frames up from the method.
    sampler <- parent.frame()
    for (j in intersect(clusters, colnames(x)[type == 1])) {
      dummies <- model.matrix(~ factor(x[, j]))[, -1, drop = FALSE]
      colnames(dummies) <- paste0(j, "_", seq_len(ncol(dummies)))
      type <- c(type[colnames(x) != j], setNames(rep(1, ncol(dummies)), colnames(dummies)))
      x <- cbind(x[, colnames(x) != j, drop = FALSE], dummies)
    }
    keep <- type == -2
    limits <- if (is.null(correction)) c(maxcor, tolerance) else c(2, 1e-8)
    if (!all(keep)) {
      keep[!keep] <- find_independent(x[ry, !keep, drop = FALSE], as.numeric(y[ry]), limits[1], limits[2])
    }
    x <- x[, keep, drop = FALSE]
    if (inner == "ml.lmer") {
      # It looks each column of `x` up in the sampler's predictor matrix, which lacks the dummies.
      colnames(x) <- make.names(colnames(x))
      frame <- parent.frame(2)
      original <- frame$predictorMatrix
      on.exit(frame$predictorMatrix <- original)
      frame$predictorMatrix <- matrix(c(0, type[keep]), 1, dimnames = list(sampler$j, c(sampler$j, colnames(x))))
    }
    call_method <- function(method, y, ry, x, wy) {
      do.call(method, list(y = y, ry = ry, x = x, wy = wy, type = type[keep], ...), envir = sampler)
    }
    if (!is.null(correction)) return(correct(inner, correction, y, ry, x, wy, sampler, call_method, ...))
    if (inner == "polr" && !any(keep)) inner <- "polyreg"
    call_method(get_method(inner), y, ry, x, wy)
  }
  assign("mice.impute.repaired", impute, globalenv())
  on.exit(rm("mice.impute.repaired", envir = globalenv()))

  joint <- FALSE
  for (block in names(method)[method != "" & !startsWith(method, "~")]) {
    if ("ry" %in% names(formals(get_method(method[[block]])))) {
      blots[[block]] <- c(blots[[block]], list(inner = method[[block]], correction = corrections[[block]]))
      method[[block]] <- "repaired"
    } else {
      joint <- TRUE
    }
  }
  # eps = 0 turns remove.lindep off. The joint methods fail on any extra argument.
  if (joint) return(run(data, method = method, blots = blots, ...))
  if (utils::packageVersion("mice") < "3.9") { # Its remove.lindep rejects eps = 0.
    remove_lindep <- get("remove.lindep", asNamespace("mice"))
    utils::assignInNamespace("remove.lindep", function(x, ...) rep(TRUE, ncol(x)), "mice")
    on.exit(utils::assignInNamespace("remove.lindep", remove_lindep, "mice"), add = TRUE)
  }
  run(data, method = method, blots = blots, eps = 0, ...)
}

# Diagnostics and corrections from the score and information of a likelihood.
#
# A term's drift is the change in the linear predictor from one more Newton step. It is near 0 at a
# maximum, and stays near 1 if the estimate diverges to infinity, which R often does not report.

compute_ranges <- function(design) apply(design, 2, function(x) diff(range(x)))

compute_drift <- function(inverse, design, residuals) {
  as.double(abs(inverse %*% crossprod(design, residuals)) * compute_ranges(design))
}

is_estimable <- function(fit) length(coef(fit)) && !anyNA(coef(fit))

get_weights <- function(frame) if (is.null(model.weights(frame))) 1 else model.weights(frame)

get_offset <- function(frame) if (is.null(model.offset(frame))) 0 else model.offset(frame)

get_model_based_covariance <- function(fit) if (is.null(fit$naive.var)) fit$var else fit$naive.var

compute_glm_drift <- function(fit, design) {
  if (is_estimable(fit) && grepl("binomial|poisson", family(fit)$family)) {
    compute_drift(summary(fit)$cov.unscaled, design, fit$weights * fit$residuals)
  }
}

compute_cox_drift <- function(fit) {
  if (is_estimable(fit)) compute_drift(get_model_based_covariance(fit), fit$x, get_weights(fit$model) * fit$residuals)
}

compute_survreg_drift <- function(fit) {
  if (!is_estimable(fit)) return(NULL)
  indices <- seq_along(coef(fit))
  slopes <- get_weights(fit$model) * residuals(fit, "matrix")[, "dg"]
  compute_drift(get_model_based_covariance(fit)[indices, indices, drop = FALSE], fit$x, slopes) / max(fit$scale)
}

# A deleted cluster keeps this fraction of its weight, so that terms that only it has stay estimable.
DELETED_WEIGHT <- 1e-6

# One scoring step from a GEE's estimates, without each cluster in turn (Lipsitz, Dear and Zhao 1994).
compute_gee_deletions <- function(fit) {
  family <- family(fit)
  means <- drop(fit$fitted.values)
  precision <- sqrt(fit$weights / family$variance(means))
  design <- fit$geese$X * precision * family$mu.eta(drop(fit$linear.predictors))
  residuals <- precision * (fit$y - means)
  waves <- if (is.null(fit$data$.waves)) seq_along(means) else as.integer(factor(fit$data$.waves))
  indices <- seq_len(ncol(design))
  # Each cluster's information matrix, with its score as a last column.
  contributions <- lapply(split(seq_along(means), fit$id), function(rows) {
    columns <- cbind(design[rows, , drop = FALSE], residuals[rows])
    if (fit$corstr != "independence") {
      lags <- abs(outer(waves[rows], waves[rows], "-"))
      if (fit$corstr == "exchangeable") lags <- 1 - diag(length(rows))
      columns <- solve(fit$geese$alpha^lags, columns)
    }
    crossprod(design[rows, , drop = FALSE], columns)
  })
  total <- Reduce(`+`, contributions)
  do.call(rbind, lapply(contributions, function(deleted) {
    remainder <- total - (1 - DELETED_WEIGHT) * deleted
    solve(remainder[, indices, drop = FALSE], remainder[, -indices], tol = 0)
  }))
}

# polr and multinom stop early, and invert their information matrix with a cut-off, so that a
# predictor in large units can get a standard error that is far too small. Their results are kept if
# they are within 1% of a standard error of the exact ones; otherwise Newton's method refines them.
refine_by_newton <- function(estimates, covariance, compute_score, design_spread, design_size, verbatim) {
  invert_information <- function(at) {
    compute_gradient <- function(scaled) -compute_score(scaled / design_size) / design_size
    information <- optimHess(at * design_size, function(.) 0, compute_gradient, control = list(ndeps = rep(1e-5, length(at))))
    solve(information + diag(1e-11, length(at)), tol = 0) / outer(design_size, design_size)
  }
  exact <- estimates
  for (steps in 0:50) {
    inverse <- invert_information(exact)
    step <- drop(inverse %*% compute_score(exact))
    has_converged <- all(step^2 <= abs(diag(inverse)) * if (steps) 1e-6 else 1e-4)
    if (has_converged) break
    exact <- exact + step
  }
  inexact <- steps > 0 || !isTRUE(all(abs(diag(covariance) / diag(inverse) - 1) < 0.02))
  result <- if (inexact && !verbatim) list(exact, inverse) else list(estimates, covariance)
  list(
    estimates = result[[1]], covariance = result[[2]], inexact = inexact, converged = has_converged,
    # For very large estimates the likelihood is numerically flat, so the step is zero.
    drift = ifelse(abs(diag(inverse)) * design_spread^2 > 1e6, 1, abs(step) * design_spread)
  )
}

compute_max_abs <- function(design) apply(abs(design), 2, max)

summarize_polr <- function(fit, model) {
  design <- model.matrix(fit$terms, fit$model, fit$contrasts)[, names(coef(fit)), drop = FALSE]
  outcome <- as.integer(model.response(fit$model))
  link <- make.link(model$link)
  indices <- seq_len(ncol(design))
  cuts <- length(indices) + seq_along(fit$zeta)
  compute_score <- function(at) {
    eta <- drop(design %*% at[indices]) + get_offset(fit$model)
    upper <- c(at[cuts], 1e3)[outcome] - eta
    lower <- c(-1e3, at[cuts])[outcome] - eta
    top <- outcome > length(cuts)
    bottom <- outcome == 1
    probability <- ifelse(top, 1, link$linkinv(upper)) - ifelse(bottom, 0, link$linkinv(lower))
    up <- get_weights(fit$model) * ifelse(top, 0, link$mu.eta(upper)) / probability
    down <- get_weights(fit$model) * ifelse(bottom, 0, link$mu.eta(lower)) / probability
    c(crossprod(design, down - up), rowsum(up, outcome)[seq_along(cuts)] - rowsum(down, outcome)[-1])
  }
  ones <- rep(1, length(cuts))
  covariance <- tryCatch(vcov(fit), error = function(e) diag(NaN, max(cuts)))
  refine_by_newton(
    c(coef(fit), fit$zeta), covariance, compute_score,
    c(compute_ranges(design), 0 * ones), c(compute_max_abs(design), ones), model$verbatim
  )
}

summarize_multinom <- function(fit, model) {
  design <- model.matrix(fit$terms, fit$model, fit$contrasts)
  observed <- nnet::class.ind(factor(model.response(fit$model)))[, -1]
  compute_score <- function(at) {
    eta <- design %*% matrix(at, ncol(design))
    largest <- pmax(0, eta[cbind(seq_len(nrow(eta)), max.col(eta, "first"))])
    odds <- exp(eta - largest)
    probabilities <- odds / (exp(-largest) + rowSums(odds))
    as.double(crossprod(design, get_weights(fit$model) * (observed - probabilities)))
  }
  equation_count <- ncol(observed)
  estimates <- setNames(as.double(t(coef(fit))), rep(colnames(design), equation_count))
  result <- refine_by_newton(
    estimates, vcov(fit), compute_score,
    rep(compute_ranges(design), equation_count), rep(compute_max_abs(design), equation_count), model$verbatim
  )
  c(result, list(equations = rep(fit$lev[-1], each = ncol(design))))
}

# Minus twice the marginal log-likelihood of fit_normal_model's `data`, less a constant of the weights.
compute_normal_deviance <- function(data, parameters) {
  means <- data$family$linkinv(drop(data$design %*% parameters$coefficients) + data$offset)
  scales <- sqrt(data$weights / parameters$variance)
  residuals <- scales * (data$outcome - means)
  deviance <- length(residuals) * log(2 * pi * parameters$variance) + sum(residuals^2)
  if (is.null(data$effects)) return(deviance)
  # The scaled residuals have the covariance I + t(loadings) %*% loadings. Woodbury's identity inverts it.
  loadings <- do.call(rbind, Map(
    function(transposed, covariance) {
      spectrum <- eigen(covariance, symmetric = TRUE)
      root <- sqrt(pmax(spectrum$values, 0)) * t(spectrum$vectors)
      Matrix::kronecker(Matrix::Diagonal(nrow(transposed) / nrow(root)), root) %*% transposed
    },
    data$effects, parameters[names(data$effects)]
  )) %*% Matrix::Diagonal(x = scales)
  precision <- Matrix::tcrossprod(loadings) + Matrix::Diagonal(nrow(loadings))
  projected <- loadings %*% residuals
  deviance + as.double(Matrix::determinant(precision)$modulus) - sum(projected * Matrix::solve(precision, projected))
}

# The design matrix of each random effect, in the order of VarCorr() and theta. lme4's own "mmList"
# sorts the effects differently when a grouping factor is an interaction of integer columns.
get_random_designs <- function(fit) {
  term_names <- lme4::getME(fit, "cnms")
  columns <- lapply(lme4::getME(fit, "Ztlist"), Matrix::colSums)
  by_effect <- split(columns, rep(seq_along(term_names), lengths(term_names)))
  Map(function(names, effect) do.call(cbind, setNames(effect, names)), term_names, by_effect)
}

# Satterthwaite's degrees of freedom for each coefficient: 2 over the variance of the log of its
# estimated variance. That has a part from the residual variance, and a part from lme4's other
# parameters, whose covariance is twice the inverse Hessian of the profiled deviance.
compute_satterthwaite_df <- function(fit, deviance) {
  state <- environment(deviance)
  theta <- lme4::getME(fit, "theta")
  residual_df <- nobs(fit) - length(lme4::fixef(fit))
  compute_log_variances <- function(at) {
    deviance(at)
    log(diag(as.matrix(state$pp$unsc())) * (state$resp$wrss() + state$pp$sqrL(1)))
  }
  # A step for each parameter, in the units of the random effect that it scales.
  sizes <- unlist(lapply(get_random_designs(fit), function(design) {
    scales <- matrix(sqrt(colMeans(design^2)), ncol(design), ncol(design))
    scales[lower.tri(scales, diag = TRUE)]
  }))
  steps <- 1e-3 * pmax(abs(theta), 0.1 / sizes)
  slopes <- do.call(cbind, lapply(seq_along(theta), function(k) {
    move <- steps * (seq_along(theta) == k)
    (compute_log_variances(theta + move) - compute_log_variances(theta - move)) / 2
  }))
  compute_scaled_deviance <- function(at) deviance(theta + at * steps)
  curvature <- eigen(optimHess(0 * theta, compute_scaled_deviance, control = list(ndeps = rep(1, length(theta)))), TRUE)
  is_positive <- curvature$values > 1e-10
  added <- (slopes %*% curvature$vectors[, is_positive, drop = FALSE])^2 %*% (1 / curvature$values[is_positive])
  as.double(1 / (1 / residual_df + added))
}

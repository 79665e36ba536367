# Multinomial and proportional-odds regression, fitted to convergence. native/mice/converged.py and
# bfgs.py document the steps, and take the same ones.

# Returns, for each row of `new_x`, the probability of each class or a lower one.
fit_cumulative <- function(classes, x, weights, new_x, is_ordered) {
  moments <- cov.wt(x, weights / sum(weights), method = "ML")
  standardize <- function(x) cbind(1, scale(x, moments$center, sqrt(diag(moments$cov))))
  fit <- if (is_ordered && max(classes) > 2) fit_ordinal else fit_multinomial
  fit(classes, standardize(x), weights, standardize(new_x))
}

invert_moments <- function(x, weights) solve(crossprod(x * sqrt(weights / sum(weights))) + diag(1e-8, ncol(x)))

# Scaled BFGS. `evaluate` returns the loss and its gradient, and `precondition` multiplies by an
# approximate inverse Hessian.
minimize_loss <- function(point, evaluate, precondition, max_gradient_count) {
  current <- evaluate(point)
  steps <- changes <- products <- NULL
  for (iteration in 2:max_gradient_count) {
    direction <- -current$gradient
    if (is.null(steps)) {
      direction <- precondition(direction)
    } else {
      # The two-loop recursion, as two triangular systems.
      alphas <- backsolve(products, crossprod(steps, direction))
      direction <- scaling * precondition(direction - drop(changes %*% alphas))
      right_side <- diag(products) * alphas - crossprod(changes, direction)
      direction <- direction + drop(steps %*% backsolve(products, right_side, transpose = TRUE))
    }
    repeat {
      has_moved <- all(is.finite(direction)) && any(10 + (point + direction) != 10 + point)
      if (!has_moved) return(list(point = point, has_converged = TRUE))
      trial <- evaluate(point + direction)
      if (isTRUE(trial$loss <= current$loss + 1e-4 * sum(direction * current$gradient))) break
      direction <- 0.2 * direction
    }
    point <- point + direction
    if (trial$loss <= 1e-4 || current$loss - trial$loss <= 1e-11 * current$loss) {
      return(list(point = point, has_converged = TRUE))
    }
    change <- trial$gradient - current$gradient
    current <- trial
    curvature <- sum(direction * change)
    if (curvature > 0) {
      steps <- cbind(steps, direction)
      changes <- cbind(changes, change)
      # Only the upper triangle is read.
      products <- cbind(if (!is.null(products)) rbind(products, 0), crossprod(steps, change))
      scaling <- curvature / sum(change * precondition(change))
    } else {
      steps <- changes <- products <- NULL
    }
  }
  list(point = point, has_converged = FALSE)
}

fit_multinomial <- function(classes, x, weights, new_x) {
  totals <- c(rowsum(weights, classes))
  observed <- cbind(seq_along(classes), classes)
  compute_scores <- function(x, point) {
    scores <- cbind(0, x %*% matrix(point, ncol(x)))
    scores - scores[cbind(seq_len(nrow(x)), max.col(scores, "first"))]
  }
  evaluate <- function(point) {
    scores <- compute_scores(x, point)
    odds <- exp(scores)
    sums <- rowSums(odds)
    residuals <- odds * (weights / sums)
    residuals[observed] <- residuals[observed] - weights
    list(loss = sum(weights * (log(sums) - scores[observed])), gradient = c(crossprod(x, residuals)[, -1]))
  }
  precondition <- function(vector) {
    rows <- matrix(vector, ncol(x))
    products <- vapply(seq_len(ncol(rows)), function(k) blocks[[k + 1]] %*% rows[, k], numeric(ncol(x)))
    c(products) + c(blocks[[1]] %*% rowSums(rows))
  }
  invert_hessian_blocks <- function(point) {
    odds <- exp(compute_scores(x, point))
    sums <- rowSums(odds)
    # Two classes have the same block.
    blocks <- lapply(if (length(totals) == 2) 1 else seq_along(totals), function(k) {
      p <- odds[, k] / sums
      working_weights <- weights * (p * (1 - p) + 1e-8)
      invert_moments(x, working_weights) / sum(working_weights) * (1 - 1 / length(totals))
    })
    rep_len(blocks, length(totals))
  }
  inverse <- invert_moments(x, weights)
  blocks <- lapply(totals, function(total) inverse / total)
  result <- list(point = c(rbind(log(totals[-1] / totals[1]), matrix(0, ncol(x) - 1, length(totals) - 1))))
  for (interval in 20 * 2^(0:5)) {
    if (isFALSE(result$has_converged)) blocks <- invert_hessian_blocks(result$point)
    result <- minimize_loss(result$point, evaluate, precondition, interval)
    if (result$has_converged) break
  }
  sums <- exp(compute_scores(new_x, result$point)) %*% upper.tri(diag(length(totals)), diag = TRUE)
  sums / sums[, length(totals)]
}

fit_ordinal <- function(classes, x, weights, new_x) {
  totals <- c(rowsum(weights, classes))
  linear <- seq_len(ncol(x))
  inner <- 2:(length(totals) - 1)
  compute_edges <- function(point) c(-Inf, 0, cumsum(point[-linear]), Inf)
  evaluate <- function(point) {
    if (!all(point[-linear] > 0)) return(list(loss = Inf))
    edges <- compute_edges(point)
    scores <- drop(x %*% point[linear])
    below <- edges[classes] - scores
    above <- edges[classes + 1] - scores
    factors <- c(1, -expm1(-point[-linear]), 1)[classes]
    log_probabilities <- plogis(above, log.p = TRUE) + plogis(-below, log.p = TRUE) + log(factors)
    upper <- weights * (plogis(-above) + 1 / factors - 1)
    residuals <- weights * (plogis(-above) - plogis(below))
    by_width <- rev(cumsum(rev(rowsum(residuals, classes))))[inner + 1] + rowsum(upper, classes)[inner]
    list(loss = -sum(weights * log_probabilities), gradient = c(residuals %*% x, -by_width))
  }
  thresholds <- qlogis(cumsum(totals)[-length(totals)] / sum(totals))
  start <- c(-thresholds[1], numeric(ncol(x) - 1), diff(thresholds))
  block <- 3 / sum(totals) * invert_moments(x, weights)
  precondition <- function(vector) c(block %*% vector[linear], vector[-linear] * start[-linear]^2 / totals[inner])
  point <- minimize_loss(start, evaluate, precondition, 1000)$point
  plogis(outer(-drop(new_x %*% point[linear]), compute_edges(point)[-1], "+"))
}

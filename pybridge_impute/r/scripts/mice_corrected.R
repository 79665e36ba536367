# The draws that replace mice's where those are invalid. native/mice/corrected.py and compatible.py
# document them, and consume the same random numbers. Requires class_models.R.

apply_power <- function(values, support) {
  if (support$power == 0) log(values + support$shift) else (values + support$shift)^support$power
}

restrict_to_support <- function(values, observed, support) {
  if (support$power == 0) values <- exp(values)
  if (!support$power %in% 0:1) values <- pmax(values, 0)^(1 / support$power)
  values <- values - support$shift
  if (support$resolution > 0) values <- round(values / support$resolution) * support$resolution
  values <- pmin(pmax(values, support$low), support$high)
  levels <- sort(unique(observed))
  boundaries <- levels[-length(levels)] + 0.500001 * diff(levels)
  is_inside <- values >= min(levels) & values <= max(levels)
  replace(values, is_inside, levels[findInterval(values[is_inside], boundaries) + 1])
}

draw_bootstrap <- function(size) sample.int(size, size, replace = TRUE)

# The first canonical variate of a factor's indicators, after the constant one.
compute_level_scores <- function(y, x) {
  classes <- as.integer(droplevels(y))
  cancor(diag(max(classes))[classes, , drop = FALSE], cbind(1, x), FALSE, FALSE)$xcoef[classes, 2]
}

# Draws one of the `pool_size` nearest of `donor_keys` for each of `keys`. mice's own matching
# depends on its version. The shuffle keeps the random stream in step with match_donors.
draw_near_keys <- function(donor_keys, keys, pool_size) {
  sorted <- c(-Inf, sort(donor_keys[sample.int(length(donor_keys))]), Inf)
  ranks <- sample.int(min(pool_size, length(donor_keys)), length(keys), replace = TRUE)
  below <- findInterval(keys, sorted, left.open = TRUE)
  matched <- keys
  for (rank in seq_len(max(ranks))) {
    lower <- sorted[below]
    upper <- sorted[below + rank]
    is_downward <- keys - lower < upper - keys
    matched[ranks == rank] <- ifelse(is_downward, lower, upper)[ranks == rank]
    below <- below - is_downward
  }
  matched
}

draw_local_residuals <- function(y, ry, x, wy, support, donors = 5, ...) {
  values <- y[ry]
  response <- if (is.factor(y) && ncol(x)) compute_level_scores(values, x[ry, , drop = FALSE]) else as.numeric(values)
  response <- apply_power(response, support)
  x <- sweep(x, 2, colMeans(x[ry, , drop = FALSE]))
  sample <- draw_bootstrap(length(values))
  sample_x <- x[ry, , drop = FALSE][sample, , drop = FALSE]
  slopes <- lm.fit(cbind(1, sample_x), response[sample])$coefficients[-1]
  slopes[is.na(slopes)] <- 0
  spread <- sqrt(mean((response - mean(response))^2))
  unit <- 1e-8 * if (spread > 0) spread else 1
  donor_keys <- round(drop(sample_x %*% slopes) / unit)
  keys <- round(drop(x[wy, , drop = FALSE] %*% slopes) / unit)

  matched <- draw_near_keys(donor_keys, keys, max(donors, support$pool_size))
  order <- order(donor_keys)
  first <- findInterval(matched, donor_keys[order], left.open = TRUE)
  tie_counts <- findInterval(matched, donor_keys[order]) - first
  selected <- sample[order[first + floor(runif(length(keys)) * tie_counts) + 1]]
  if (!is.numeric(y)) return(values[selected])
  moved <- restrict_to_support(response[selected] + (keys - matched) * unit, values, support)
  ifelse(keys == matched, values[selected], moved)
}

# Returns `count` draws for each row of `new_x`. `all_x` determines the pseudo-cases' positions.
draw_categories <- function(y, x, new_x, all_x, is_ordered, log_odds = NULL, count = 1) {
  levels <- sort(unique(y))
  classes <- match(y, levels)
  weights <- tabulate(draw_bootstrap(length(y)), length(y))
  width <- ncol(x)
  cumulative <- matrix(cumsum(rowsum(weights, classes)) / length(y), nrow(new_x), length(levels), TRUE)
  if (width > 0 && length(levels) > 1) {
    center <- colMeans(all_x, na.rm = TRUE)
    half <- apply(all_x, 2, sd, na.rm = TRUE) / 2
    limits <- sweep(apply(all_x, 2, range, na.rm = TRUE), 2, center)
    shifts <- rbind(diag(pmin(half, limits[2, ]), width), diag(pmax(-half, limits[1, ]), width))
    pseudo_classes <- rep(seq_along(levels), each = 2 * width)
    weights <- c(weights, (width + 1) / (2 * width) * tabulate(classes)[pseudo_classes] / length(y))
    x <- rbind(sweep(x, 2, center), shifts[rep(seq_len(2 * width), length(levels)), , drop = FALSE])
    is_used <- weights > 0
    cumulative <- fit_cumulative(
      c(classes, pseudo_classes)[is_used], x[is_used, , drop = FALSE], weights[is_used],
      sweep(new_x, 2, center), is_ordered
    )
  }
  uniforms <- runif(count * nrow(new_x))
  if (!is.null(log_odds)) uniforms <- plogis(qlogis(uniforms) + log_odds)
  cumulative <- cumulative[rep(seq_len(nrow(new_x)), count), -length(levels), drop = FALSE]
  levels[1 + rowSums(uniforms > cumulative)]
}

# Returns a function that transforms regressors to uncorrelated ones of variance 1.
fit_whitening <- function(x) {
  center <- colMeans(x)
  spread <- apply(x, 2, sd)
  kept <- which(spread > 1e-10 * abs(center))
  standardize <- function(x) scale(x[, kept, drop = FALSE], center[kept], spread[kept])
  if (!length(kept)) return(function(x) x[, 0, drop = FALSE])
  decomposition <- qr(standardize(x), tol = 1e-5)
  kept <- kept[decomposition$pivot[seq_len(decomposition$rank)]]
  if (length(kept) > nrow(x) - 2) stop("The model in analysis has more coefficients than rows.")
  inverse <- backsolve(chol(cor(x[, kept, drop = FALSE])), diag(length(kept)))
  function(x) standardize(x) %*% inverse
}

draw_linear <- function(x, y) {
  slopes <- drop(y %*% x) / (nrow(x) - 1)
  residuals <- y - mean(y) - drop(x %*% slopes)
  total <- max(sum(residuals^2), 1e-300)
  sigma <- sqrt(total / rchisq(1, nrow(x) - ncol(x) - 1))
  coefficients <- c(mean(y), slopes) + sigma * rnorm(ncol(x) + 1) / sqrt(nrow(x) - 1)
  list(coefficients = coefficients, sigma = sigma, residuals = residuals / sqrt(total / nrow(x)))
}

# Draws from the normal approximation to the posterior. `differentiate` gives the score and the
# information of the likelihood.
draw_asymptotic <- function(differentiate, width, prior_precision = 0.16) {
  coefficients <- numeric(width)
  for (iteration in 1:25) {
    derivatives <- differentiate(coefficients)
    covariance <- solve(derivatives$information + diag(prior_precision, width))
    step <- drop(covariance %*% (derivatives$score - prior_precision * coefficients))
    coefficients <- coefficients + step / max(abs(step), 1)
    if (max(abs(step)) < 1e-6) break
  }
  coefficients + drop(rnorm(width) %*% chol(covariance))
}

# Draws `size` classes, recycling the rows of `new_x`. Each class's slopes are its score times one set.
draw_log_linear <- function(classes, x, new_x, scores, offsets, size) {
  intercepts <- seq_along(scores)
  compute_probabilities <- function(x, coefficients) {
    logits <- t(outer(scores, drop(x %*% coefficients[-intercepts])) + offsets + coefficients[intercepts])
    weights <- exp(logits - logits[cbind(seq_len(nrow(x)), max.col(logits, "first"))])
    weights / rowSums(weights)
  }
  observed <- c(tabulate(classes, length(scores)), scores[classes] %*% x)
  coefficients <- draw_asymptotic(function(coefficients) {
    p <- compute_probabilities(x, coefficients)
    means <- drop(p %*% scores)
    cross <- crossprod(p * outer(-means, scores, "+"), x)
    information <- rbind(
      cbind(diag(colSums(p)) - crossprod(p), cross),
      cbind(t(cross), crossprod(x * (drop(p %*% scores^2) - means^2), x))
    )
    list(score = observed - c(colSums(p), means %*% x), information = information)
  }, length(observed))
  cumulative <- compute_probabilities(new_x, coefficients) %*% upper.tri(diag(length(scores)))
  1 + rowSums(runif(size) > cumulative[rep_len(seq_len(nrow(new_x)), size), -1, drop = FALSE])
}

# Draws the outcome model's parameters. Returns the `signal`, and `score`: the log-likelihood as a
# function of the whitened regressors and the response of new rows.
draw_outcome_model <- function(family, x, response) {
  y <- response[, ncol(response)]
  if (family == "linear") {
    fit <- draw_linear(x, y)
    score <- function(x, response) -0.5 * ((response - cbind(1, x) %*% fit$coefficients) / fit$sigma)^2
    return(list(score = score, signal = sum(fit$coefficients[-1]^2) / fit$sigma^2))
  }
  if (family == "logistic") {
    x <- cbind(1, x)
    coefficients <- draw_asymptotic(function(coefficients) {
      p <- plogis(drop(x %*% coefficients))
      list(score = drop((y - p) %*% x), information = crossprod(x * sqrt(p * (1 - p))))
    }, ncol(x))
    score <- function(x, response) plogis((2 * response - 1) * cbind(1, x) %*% coefficients, log.p = TRUE)
    return(list(score = score, signal = sum(coefficients[-1]^2)))
  }
  descending <- order(-response[, 1])
  event_times <- sort(response[y == 1, 1])
  event_ends <- findInterval(-event_times, -response[descending, 1])
  sum_at_events <- function(values) cumsum(values[descending])[event_ends]
  compute_hazard <- function(risk, time) {
    c(0, cumsum(1 / sum_at_events(risk)))[findInterval(time, event_times) + 1]
  }
  coefficients <- draw_asymptotic(function(coefficients) {
    risk <- exp(drop(x %*% coefficients))
    means <- matrix(apply(risk * x, 2, sum_at_events), ncol = ncol(x)) / sum_at_events(risk)
    expected <- risk * compute_hazard(risk, response[, 1])
    information <- crossprod(x * sqrt(expected)) - crossprod(means)
    list(score = drop((y - expected) %*% x), information = information)
  }, ncol(x))
  risk <- exp(drop(x %*% coefficients))
  score <- function(x, response) {
    link <- drop(x %*% coefficients)
    response[, 2] * link - compute_hazard(risk, response[, 1]) * exp(link)
  }
  list(score = score, signal = sum(coefficients^2))
}

is_rising <- function(signals) {
  count <- length(signals)
  lag <- min(2 + floor(signals[count]), 15)
  count < 200 && (count <= lag || signals[count] > signals[count - lag])
}

# Recodes a factor to the levels `labels`. A number not among them maps to the next level above.
match_levels <- function(values, labels) {
  values <- as.factor(values)
  indices <- match(levels(values), labels)
  if (anyNA(indices)) {
    indices <- findInterval(as.numeric(levels(values)), as.numeric(head(labels, -1)), left.open = TRUE) + 1
  }
  factor(indices[as.integer(values)], seq_along(labels), labels, ordered = is.ordered(values))
}

# `sampler` is the frame of mice's sampler.univ, and `current` holds the recipients' values.
draw_compatible <- function(sampler, wy, current, support, model, log_odds, proposal_count = 9) {
  data <- sampler$data
  name <- sampler$j
  template <- data[[name]]
  encode <- function(values) if (is.factor(template)) match(values, levels(template)) - 1 else as.numeric(values)
  decode <- function(codes) {
    if (is.logical(template)) return(codes == 1)
    if (!is.factor(template)) return(codes)
    factor(levels(template)[codes + 1], levels(template), ordered = is.ordered(template))
  }
  build_design <- function(terms, data, xlev = NULL) {
    frame <- model.frame(terms, data, na.action = na.pass)
    for (variable in names(xlev)) frame[[variable]] <- match_levels(frame[[variable]], xlev[[variable]])
    model.matrix(terms, frame)[, -1, drop = FALSE]
  }
  covariates <- build_design(model$covariates, data)
  response <- do.call(cbind, lapply(model$response, function(code) as.numeric(eval(code, data))))
  ignore <- if (is.null(sampler$ignore)) FALSE else sampler$ignore # New in mice 3.12.
  rows <- complete.cases(covariates, response) & !ignore
  is_missing <- !sampler$r[, name]
  observed <- sort(encode(template[!is_missing & !ignore]))
  whiten <- fit_whitening(covariates[rows, , drop = FALSE])
  x <- whiten(covariates[rows, , drop = FALSE])
  recipient_x <- whiten(covariates[wy, , drop = FALSE])
  candidate_rows <- rep(which(wy), proposal_count + 1)
  candidate_data <- as.data.frame(lapply(data[all.vars(model$terms)], `[`, candidate_rows))

  size <- proposal_count * sum(wy)
  propose_numbers <- function(values, current, overdispersion = 1.6, grid = seq(-8, 8, 0.25)) {
    transform <- function(values) apply_power(pmax(values, support$low), support)
    fit <- draw_linear(x, transform(values))
    means <- drop(cbind(1, recipient_x) %*% fit$coefficients)
    noise <- c((transform(current) - means) / fit$sigma, overdispersion * rnorm(size))
    noise <- pmin(pmax(noise, min(grid)), max(grid))
    variance <- min(4 * length(observed)^-0.4, 1)
    counts <- tabulate(findInterval(fit$residuals, grid[-1] - 0.125) + 1, length(grid))
    density <- exp(-0.5 * outer(grid, sqrt(1 - variance) * grid, "-")^2 / variance) %*% counts
    list(
      values = restrict_to_support(means + fit$sigma * noise[-seq_along(current)], observed, support),
      log_ratios = approx(grid, log(density + 1e-300), noise)$y + 0.5 * (noise / overdispersion)^2
    )
  }
  propose_classes <- function(values, current) {
    classes <- findInterval(values, support$edges[-1]) + 1
    starts <- c(findInterval(support$edges, observed, left.open = TRUE), length(observed))
    counts <- diff(starts)
    drawn <- if (is.factor(template) && !is.ordered(template) && length(counts) > 2) {
      draw_categories(classes, x, recipient_x, x, FALSE, count = proposal_count)
    } else {
      centered <- observed - mean(observed)
      scores <- drop(rowsum(centered, rep(seq_along(counts), counts))) / counts
      draw_log_linear(classes, x, recipient_x, scores / sqrt(mean(centered^2)), log(counts), size)
    }
    list(values = observed[starts[drawn] + floor(runif(size) * counts[drawn]) + 1], log_ratios = 0)
  }
  propose <- if (length(support$edges)) propose_classes else propose_numbers

  current <- encode(current)
  signals <- NULL
  while (length(signals) < model$iteration_count || (sampler$k == 1 && is_rising(signals))) {
    data[[name]][wy & is_missing] <- decode(current[is_missing[wy]])
    proposals <- propose(encode(data[[name]][rows]), current)
    candidates <- c(current, proposals$values)
    frame <- model.frame(model$terms, data, na.action = na.pass)
    design <- build_design(terms(frame), data)[rows, , drop = FALSE]
    if (!all(is.finite(design))) stop("A term of analysis is not finite in some rows.")
    whiten <- fit_whitening(design)
    fit <- draw_outcome_model(model$family, whiten(design), response[rows, , drop = FALSE])
    signals <- c(signals, fit$signal)
    candidate_data[[name]] <- decode(candidates)
    levels <- .getXlevels(terms(frame), frame)
    design <- suppressWarnings(build_design(terms(frame), candidate_data, levels))
    log_weights <- matrix(fit$score(whiten(design), response[candidate_rows, , drop = FALSE]), sum(wy))
    log_weights <- log_weights + proposals$log_ratios
    if (!is.null(log_odds)) log_weights <- log_weights + log_odds * (candidates == max(observed))
    log_weights[!is.finite(log_weights)] <- -1e300
    largest <- log_weights[cbind(seq_along(current), max.col(log_weights, "first"))]
    totals <- exp(log_weights - largest) %*% upper.tri(diag(proposal_count + 1), diag = TRUE)
    selected <- rowSums(totals < runif(length(current)) * totals[, proposal_count + 1])
    current <- candidates[selected * length(current) + seq_along(current)]
  }
  decode(current)
}

# After a singular fit mice takes another branch, in which it draws the variance of the random
# effects far too small. With no eigenvalue at zero it never takes that branch.
avoid_singular_branch <- function(method) {
  patched <- new.env(parent = environment(method))
  patched$eigen <- function(...) {
    decomposition <- lapply(base::eigen(...), Re)
    decomposition$values <- pmax(decomposition$values, 1e-300)
    decomposition
  }
  environment(method) <- patched
  method
}

# `call_method` calls a function with the signature of mice's methods, in the sampler's frame.
draw_corrected <- function(name, correction, y, ry, x, wy, sampler, call_method, ...) {
  method <- getExportedValue("mice", paste0("mice.impute.", name))
  log_odds <- eval(correction$log_odds, sampler)[wy]
  draw_ordinary <- function(support) {
    if (name == "pmm") return(draw_local_residuals(y, ry, x, wy, support, ...))
    if (name %in% c("logreg", "polyreg", "polr")) {
      return(draw_categories(y[ry], x[ry, , drop = FALSE], x[wy, , drop = FALSE], x, name == "polr", log_odds))
    }
    if (name %in% c("2l.lmer", "2l.bin")) method <- avoid_singular_branch(method)
    if (!name %in% c("cart", "lda")) return(call_method(method, y, ry, x, wy))
    rows <- c(which(ry)[draw_bootstrap(sum(ry))], which(wy))
    is_donor <- seq_along(rows) <= sum(ry)
    y <- replace(y[rows], !is_donor, NA)
    x <- x[rows, , drop = FALSE]
    rownames(x) <- NULL
    if (name == "lda") x <- x[, apply(x[is_donor, , drop = FALSE], 2, var) > 0, drop = FALSE]
    call_method(method, if (is.factor(y)) droplevels(y) else y, is_donor, x, !is_donor)
  }
  if (is.null(correction$outcome_model)) return(draw_ordinary(correction$support))
  start <- if (sampler$k == 1) draw_ordinary(replace(correction$support, "power", 1)) else y[wy]
  draw_compatible(sampler, wy, start, correction$support, correction$outcome_model, log_odds)
}

# Post-estimation: design matrices and survival curves for new rows. Arguments are as in models.R.

models <- load_script("models")

# The variables of a model frame that are calls to `name`.
find_calls <- function(name, frame) {
  variables <- as.list(attr(terms(frame), "variables"))[-1]
  is_call <- vapply(variables, function(code) is.call(code) && identical(code[[1]], as.name(name)), TRUE)
  list(indices = which(is_call), columns = unlist(lapply(variables[is_call], all.vars)))
}

get_strata <- function(frame) {
  indices <- find_calls("strata", frame)$indices
  if (length(indices)) survival::strata(frame[indices], shortlabel = TRUE) else factor(rep(1, nrow(frame)))
}

# The right side of the formula, without cluster(), which only changes the standard errors.
get_predictor_terms <- function(input) {
  right_terms <- delete.response(terms(input$frame))
  cluster <- which(startsWith(attr(right_terms, "term.labels"), "cluster("))
  if (length(cluster)) delete.response(terms(update(terms(input$frame), paste(". ~ . -", labels(right_terms)[cluster])))) else right_terms
}

get_model_rows <- function(tables, kept, model) {
  prepared <- models$prepare_imputations(tables, kept, model)
  get_row_weights <- function(input) {
    outcome <- model.response(input$frame)
    trials <- if (is.matrix(outcome) && !inherits(outcome, "Surv")) rowSums(outcome) else 1
    as.double(models$ensure_weights(input$table)$.weights * trials)
  }
  list(
    predictors = all.vars(get_predictor_terms(prepared[[1]])), used = lapply(prepared, `[[`, "used"),
    strata = as.character(find_calls("strata", prepared[[1]]$frame)$columns), weights = lapply(prepared, get_row_weights)
  )
}

# New rows are appended to the fitted rows, so that factor(), relevel() and strata() find the same levels.
build_design <- function(input, new) {
  predictors <- get_predictor_terms(input)
  fitted_rows <- seq_len(nrow(input$table))
  # factor() labels the integer 100000 as "100000", but the double as "1e+05".
  for (name in names(new)) {
    is_whole <- is.integer(input$table[[name]]) && isTRUE(all(new[[name]] == suppressWarnings(as.integer(new[[name]]))))
    if (is_whole) new[[name]] <- as.integer(new[[name]])
  }
  rows <- if (ncol(new)) droplevels(rbind(input$table[names(new)], new)) else data.frame(row.names = seq_len(length(fitted_rows) + nrow(new)))
  # Values for which the formula is undefined come back as NA, and Python names them.
  frame <- suppressWarnings(model.frame(predictors, rows, na.action = na.pass))
  for (name in names(frame)) {
    fitted_column <- input$frame[[name]]
    if (is.factor(fitted_column) || is.character(fitted_column)) {
      frame[[name]] <- factor(frame[[name]], levels(as.factor(fitted_column)), ordered = is.ordered(fitted_column))
    }
  }
  stratum <- match(get_strata(frame), levels(get_strata(input$frame)))[-fitted_rows]
  offset <- if (is.null(model.offset(frame))) numeric(nrow(new)) else as.double(model.offset(frame))[-fitted_rows]
  # A single stratum has no contrasts, and no coefficient needs them.
  for (j in find_calls("strata", frame)$indices) {
    if (nlevels(frame[[j]]) == 1) frame[[j]] <- numeric(nrow(frame))
  }
  x <- model.matrix(predictors, frame)[-fitted_rows, , drop = FALSE]
  list(x = x, offset = replace(offset, is.na(stratum), NA), stratum = stratum)
}

build_designs <- function(tables, kept, model, new) {
  Map(
    function(input, rows) {
      design <- build_design(input, rows)
      list(
        terms = colnames(design$x), design = as.double(design$x), offset = design$offset, stratum = design$stratum,
        variables = input$variables, shown = as.list(input$shown)
      )
    },
    models$prepare_imputations(tables, kept, model), new
  )
}

get_survival_times <- function(tables, kept, model) {
  unique(unlist(lapply(models$prepare_imputations(tables, kept, model), function(input) {
    outcome <- unclass(model.response(input$frame))
    time <- outcome[, if ("stop" %in% colnames(outcome)) "stop" else 1]
    c(time[outcome[, "status"] != 0], tapply(time, get_strata(input$frame), max), use.names = FALSE)
  })))
}

# survfit's cumulative hazard and its standard error, for each new row and then each time.
compute_cox_hazards <- function(tables, kept, model, new, times, is_jackknifed) {
  strata <- survival::strata
  lapply(models$prepare_imputations(tables, kept, model), function(input) {
    fit <- suppressWarnings(models$fit_imputation(input, model))
    # survfit cannot evaluate every formula on new rows, so it gets the same fit on its matrix.
    build_columns <- function(rows) {
      design <- build_design(input, rows)
      data.frame(x = I(unname(design$x[, names(coef(fit)), drop = FALSE])), shift = design$offset, stratum = design$stratum)
    }
    fitted_data <- cbind(build_columns(input$table[names(new)]), weight = models$ensure_weights(input$table)$.weights)
    outcome <- fit$y
    stratified <- length(unique(fitted_data$stratum)) > 1
    formula <- if (stratified) outcome ~ x + offset(shift) + strata(stratum) else outcome ~ x + offset(shift)
    rows <- build_columns(new)
    # A column of hazards and one of their model-based standard errors.
    compute_hazards <- function(coefficients, weight_factors = 1) {
      fitted_data$weight <- fitted_data$weight * weight_factors
      matrix_fit <- survival::coxph(formula, fitted_data, weights = weight, init = coefficients, iter.max = 0, robust = FALSE, model = TRUE)
      curves <- survival::survfit(matrix_fit, rows)
      do.call(rbind, lapply(seq_len(nrow(new)), function(j) {
        curve <- if (nrow(new) > 1) curves[j] else curves
        step <- replace(findInterval(times, curve$time) + 1, times > max(curve$time), NA)
        cbind(c(0, curve$cumhaz)[step], c(0, curve$std.err)[step])
      }))
    }
    hazards <- compute_hazards(coef(fit))
    error <- if (is_jackknifed) {
      changes <- models$MODELS$coxph$jackknife(fit, input$formula, input$table, model)
      squares <- lapply(seq_len(nrow(changes)), function(k) {
        (compute_hazards(coef(fit) + changes[k, ], models$get_deletion_weights(fit, k))[, 1] - hazards[, 1])^2
      })
      sqrt(Reduce(`+`, squares) * (1 - 1 / nrow(changes)))
    } else if (!is.null(fit$naive.var)) {
      compute_robust_error <- make_robust_error_function(fit, fitted_data, times)
      hazards[, 1] * unlist(lapply(seq_len(nrow(new)), function(j) rep_len(compute_robust_error(rows[j, ]), length(times))))
    } else {
      hazards[, 2]
    }
    list(hazard = as.double(hazards[, 1]), error = as.double(error))
  })
}

# survfit takes the baseline's rows as independent, and weights as counts, even for a robust fit.
# This returns a function that gives a new row's sandwich standard errors of the log cumulative hazard,
# from each cluster's influence on the coefficients and on Breslow's baseline.
make_robust_error_function <- function(fit, fitted_data, times) {
  y <- unclass(fit$y)
  exit <- y[, ncol(y) - 1]
  entry <- if (ncol(y) == 3) y[, 1] else rep(-Inf, nrow(y))
  cluster <- if (is.null(fit$model[["(cluster)"]])) seq_along(exit) else fit$model[["(cluster)"]]
  coefficient_influence <- rowsum(as.matrix(residuals(fit, "dfbeta", weighted = TRUE)), cluster)
  x <- unclass(fitted_data$x)
  eta <- drop(x %*% coef(fit)) + fitted_data$shift
  compute_cumsum <- function(values) apply(rbind(0, as.matrix(values)), 2, cumsum)

  function(row) {
    in_stratum <- fitted_data$stratum == row$stratum
    risk <- in_stratum * fitted_data$weight * exp(eta - mean(eta))
    events <- in_stratum * fitted_data$weight * y[, "status"]
    steps <- sort(unique(exit[events > 0]))
    if (!length(steps)) return(0)
    sums <- cbind(risk, risk * x)
    sum_at_risk <- function(time) { # The sums over the rows whose `time` is at or after each step.
      at_risk_count <- length(time) - findInterval(steps, sort(time), left.open = TRUE)
      compute_cumsum(sums[order(-time), , drop = FALSE])[at_risk_count + 1, , drop = FALSE]
    }
    at_risk <- sum_at_risk(exit) - sum_at_risk(entry)
    total <- at_risk[, 1]
    jump <- drop(rowsum(events[events > 0], match(exit[events > 0], steps))) / total
    baseline <- compute_cumsum(jump)
    expected <- compute_cumsum(jump / total)
    centre <- compute_cumsum(jump * at_risk[, -1, drop = FALSE] / total)
    first <- findInterval(entry, steps)
    last <- findInterval(exit, steps)
    vapply(findInterval(times, steps), function(k) {
      if (k == 0) return(0)
      baseline_influence <- events * (last <= k) / c(1, total)[last + 1] -
        risk * (expected[pmin(last, k) + 1] - expected[pmin(first, k) + 1])
      slope <- as.double(row$x) * baseline[k + 1] - centre[k + 1, ]
      sqrt(sum((rowsum(baseline_influence, cluster) + coefficient_influence %*% slope)^2)) / baseline[k + 1]
    }, 0)
  }
}

# Fits a model to every imputation. `model` holds the formula, as code that Python has validated, and
# the options. Each table may have the columns .weights, .cluster, .strata, .fpc and .waves.

formulas <- load_script("formulas")
evaluate_expression <- formulas$evaluate_expression
likelihoods <- load_script("likelihoods")

get_family <- function(model) get(model$family, asNamespace("stats"))(link = model$link)

# lme4 needs the column to exist.
ensure_weights <- function(table) if (is.null(table$.weights)) cbind(table, .weights = 1) else table

# One fitter for each row of MODELS in inference/models.py. `fit` takes the selected rows, or a survey
# design built from all rows. `summarize` returns the statistics that differ from `DEFAULT_STATISTICS`.
# A model with `full_rank` would fail on, or drop, an aliased term.
# `jackknife` gives the change in the estimates when each cluster is deleted, as a row of a matrix.
MODELS <- list(
  lm = list(
    fit = function(formula, table, model) lm(formula, table, weights = .weights, x = TRUE),
    summarize = function(fit, ...) list(r_squared = unlist(summary(fit)[c("r.squared", "adj.r.squared")]))
  ),
  glm = list(
    fit = function(formula, table, model) {
      # dpois would warn once for each fractional count.
      fit <- muffle_warnings("^non-integer x =", glm(formula, get_family(model), table, weights = .weights, x = TRUE))
      if (fit$family$family == "poisson" && any(abs(fit$y - round(fit$y)) > 1e-3)) {
        warning("family='poisson' is for counts, but some are non-integer.", call. = FALSE)
      }
      fit
    },
    summarize = function(fit, ...) list(drift = likelihoods$compute_glm_drift(fit, fit$x))
  ),
  coxph = list(
    fit = function(formula, table, model, ...) {
      survival::coxph(formula, table, weights = .weights, x = TRUE, model = TRUE, ...)
    },
    summarize = function(fit, ...) {
      list(
        dfcom = fit$nevent - length(coef(fit)), clusters = count_clusters(fit), model_based = get_unit_covariance(fit),
        drift = likelihoods$compute_cox_drift(fit)
      )
    },
    jackknife = function(...) refit_without_clusters(..., get_estimates = coef)
  ),
  finegray = list(
    fit = function(formula, table, model) {
      table <- ensure_weights(table)
      subjects <- data.frame(.id = seq_len(nrow(table)))
      subjects$.outcome <- eval(formula[[2]], table, environment(formula))
      # A row with the competing event stays at risk, weighted by its chance of being uncensored.
      intervals <- survival::finegray(.outcome ~ .id, subjects)
      table <- list2DF(c(lapply(table, `[`, intervals$.id), intervals))
      formula[[2]] <- quote(survival::Surv(fgstart, fgstop, fgstatus))
      survival::coxph(formula, table, weights = .weights * fgwt, cluster = .id, x = TRUE, model = TRUE)
    },
    summarize = function(fit, ...) list(dfcom = fit$nevent - length(coef(fit)), drift = likelihoods$compute_cox_drift(fit))
  ),
  survreg = list(
    fit = function(formula, table, model, ...) {
      survival::survreg(formula, table, weights = .weights, dist = model$dist, x = TRUE, model = TRUE, ...)
    },
    summarize = function(fit, ...) {
      labels <- if (length(fit$scale) == 1) "Log(scale)" else sprintf("Log(scale[%s])", names(fit$scale))
      scales <- if (nrow(fit$var) > length(coef(fit))) setNames(log(fit$scale), labels)
      list(
        estimates = c(coef(fit), scales), covariance = fit$var, ancillary = names(scales),
        clusters = count_clusters(fit), model_based = get_unit_covariance(fit), drift = likelihoods$compute_survreg_drift(fit),
        converged = fit$iter < survival::survreg.control()$maxiter
      )
    },
    jackknife = function(...) {
      refit_without_clusters(..., get_estimates = function(fit) c(coef(fit), log(fit$scale))[seq_len(nrow(fit$var))])
    }
  ),
  lmer = list(
    full_rank = TRUE,
    fit = function(formula, table, model) lme4::lmer(formula, ensure_weights(table), model$reml, weights = .weights),
    summarize = function(fit, formula, table, model) {
      deviance <- lme4::lmer(formula, ensure_weights(table), model$reml, weights = .weights, devFunOnly = TRUE)
      c(summarize_mixed_fit(fit), list(term_dfcom = likelihoods$compute_satterthwaite_df(fit, deviance)))
    }
  ),
  glmer = list(
    full_rank = TRUE,
    fit = function(formula, table, model) lme4::glmer(formula, ensure_weights(table), get_family(model), weights = .weights),
    summarize = function(fit, formula, table, model) {
      design <- unname(lme4::getME(fit, "X"))
      c(summarize_mixed_fit(fit), list(design = design, drift = compute_separation_drift(formula, table, model)))
    }
  ),
  mmrm = list(
    full_rank = TRUE,
    fit = function(formula, table, model) {
      table[c(".cluster", ".waves")] <- lapply(table[c(".cluster", ".waves")], factor)
      mmrm::mmrm(formula, table, table$.weights, mmrm::cov_struct("us", ".waves", ".cluster"), reml = model$reml)
    },
    summarize = function(fit, formula, table, model) {
      # Satterthwaite's degrees of freedom follow from the variance of each element of vcov(fit).
      gradients <- do.call(cbind, lapply(mmrm::component(fit, "jac_list"), as.double))
      gradients <- gradients %*% t(chol(mmrm::component(fit, "theta_vcov")))
      diagonal <- gradients[as.logical(diag(length(coef(fit)))), , drop = FALSE]
      list(
        dfcom = nrow(table) - length(coef(fit)), converged = attr(fit, "converged"),
        term_dfcom = as.double(2 * diag(vcov(fit))^2 / rowSums(diagonal^2)), covariance_gradients = as.double(gradients)
      )
    }
  ),
  polr = list(
    full_rank = TRUE,
    fit = function(formula, table, model) {
      method <- if (model$link == "logit") "logistic" else model$link
      MASS::polr(
        update(formula, as.factor(.) ~ .), table, weights = .weights, method = method, Hess = TRUE,
        control = list(maxit = 1000)
      )
    },
    summarize = function(fit, formula, table, model) {
      c(likelihoods$summarize_polr(fit, model), list(ancillary = names(fit$zeta), outcomes = fit$lev))
    }
  ),
  multinom = list(
    full_rank = TRUE,
    fit = function(formula, table, model) {
      nnet::multinom(
        formula, table, weights = .weights, model = TRUE, Hess = TRUE, trace = FALSE, maxit = 1000,
        MaxNWts = 10000
      )
    },
    summarize = function(fit, formula, table, model) {
      dfcom <- nrow(table) - length(coef(fit))
      c(likelihoods$summarize_multinom(fit, model), list(dfcom = dfcom, outcomes = fit$lev))
    }
  ),
  geeglm = list(
    full_rank = TRUE,
    fit = function(formula, table, model) {
      # geeglm starts a new cluster wherever the number changes, and takes no factor as its outcome.
      table$.cluster <- as.integer(factor(table$.cluster))
      table <- table[do.call(order, table[names(table) %in% c(".cluster", ".waves")]), ]
      if (is.factor(eval(formula[[2]], table, environment(formula)))) {
        formula[[2]] <- bquote(as.integer(.(formula[[2]])) - 1)
      }
      outcome <- eval(formula[[2]], table, environment(formula))
      if (model$family == "binomial" && NCOL(outcome) == 2) {
        # geeglm replaces the weights of a cbind() outcome by its trials.
        table <- ensure_weights(table)
        table$.weights <- table$.weights * rowSums(outcome)
        table$.proportion <- outcome[, 1] / rowSums(outcome)
        table <- droplevels(table[table$.weights > 0, ])
        formula[[2]] <- quote(.proportion)
      }
      muffle_warnings("^non-integer #successes", geepack::geeglm(
        formula, get_family(model), table, weights = .weights, id = .cluster, waves = .waves,
        corstr = model$corstr
      ))
    },
    summarize = function(fit, formula, table, model) {
      list(
        clusters = length(fit$geese$clusz), model_based = fit$geese$vbeta.naiv,
        converged = fit$geese$error == 0,
        drift = compute_separation_drift(formula, table, model)
      )
    },
    jackknife = function(fit, ...) likelihoods$compute_gee_deletions(fit)
  ),
  svyglm = list(
    survey = TRUE, full_rank = TRUE,
    fit = function(formula, design, model) {
      # The same fit, without glm's warning that weighted counts are no integers.
      model$family <- sub("^(binomial|poisson)$", "quasi\\1", model$family)
      eval(bquote(survey::svyglm(.(formula), design, family = get_family(model))))
    },
    summarize = function(fit, ...) list(drift = compute_separation_drift(...))
  ),
  svycoxph = list(
    survey = TRUE, full_rank = TRUE,
    fit = function(formula, design, model) eval(bquote(survey::svycoxph(.(formula), design, x = TRUE))),
    summarize = function(fit, formula, table, model) {
      list(dfcom = fit$degf.resid, drift = likelihoods$compute_cox_drift(MODELS$coxph$fit(formula, table, model)))
    }
  )
)

DEFAULT_STATISTICS <- list(
  estimates = coef,
  covariance = function(fit) if (length(coef(fit))) vcov(fit),
  dfcom = df.residual,
  converged = function(fit) !isFALSE(fit$converged)
)

count_clusters <- function(fit) {
  if (!is.null(fit$model[["(cluster)"]])) length(unique(fit$model[["(cluster)"]]))
}

# A robust survival fit's model-based covariance, as if its weights had a mean of 1.
get_unit_covariance <- function(fit) fit$naive.var * mean(likelihoods$get_weights(fit$model))

# The factor on each row's weight that deletes a survival model's cluster number `index`.
get_deletion_weights <- function(fit, index) {
  cluster <- fit$model[["(cluster)"]]
  ifelse(cluster == unique(cluster)[index], likelihoods$DELETED_WEIGHT, 1)
}

# One Newton step from the estimates, without each cluster in turn (Lipsitz and Parzen 1996).
refit_without_clusters <- function(fit, formula, table, model, get_estimates) {
  estimates <- get_estimates(fit)
  table <- ensure_weights(table)
  weights <- table$.weights
  do.call(rbind, lapply(seq_len(count_clusters(fit)), function(index) {
    table$.weights <- weights * get_deletion_weights(fit, index)
    refit <- suppressWarnings(MODELS[[model$name]]$fit(formula, table, model, init = estimates, iter.max = 1))
    get_estimates(refit) - estimates
  }))
}

# The terms whose sandwich variance is invalid: all with 2 clusters, and any for which it is zero.
find_saturated_terms <- function(statistics) {
  ratios <- diag(as.matrix(statistics$covariance)) / diag(as.matrix(statistics$model_based))
  names(statistics$estimates)[which(ratios < 1e-6 | statistics$clusters < 3)]
}

# With few clusters the sandwich is too small. The cluster jackknife replaces it if any of its standard
# errors is over 10% larger, which is when a 95% interval would cover less than about 92%.
correct_sandwiches <- function(summaries, fits, prepared, model) {
  is_eligible <- function(statistics) {
    isTRUE(statistics[["clusters"]] < 50) && length(statistics$terms) && !anyNA(statistics$estimates) && !length(statistics$saturated)
  }
  if (model$verbatim || !all(vapply(summaries, is_eligible, TRUE))) return(summaries)
  covariances <- Map(
    function(fit, input) {
      changes <- MODELS[[model$name]]$jackknife(fit, input$formula, input$table, model)
      crossprod(changes) * (1 - 1 / nrow(changes))
    },
    fits, prepared
  )
  is_larger <- function(statistics, covariance) {
    any(diag(covariance) > 1.1^2 * diag(matrix(statistics$covariance, nrow(covariance))))
  }
  if (!isTRUE(any(mapply(is_larger, summaries, covariances)))) return(summaries)
  Map(
    function(statistics, covariance) modifyList(statistics, list(covariance = as.double(covariance), is_jackknifed = TRUE)),
    summaries, covariances
  )
}

summarize_mixed_fit <- function(fit) {
  factors <- lme4::getME(fit, "flist")
  random <- Map(
    function(group, design, covariance) {
      list(
        group = names(factors)[group], codes = as.integer(factors[[group]]), terms = colnames(design),
        design = unname(design[, , drop = FALSE]), covariance = as.double(covariance)
      )
    },
    attr(factors, "assign"), likelihoods$get_random_designs(fit), lme4::VarCorr(fit)
  )
  list(
    estimates = lme4::fixef(fit), covariance = as.matrix(vcov(fit)), random = unname(random),
    residual = if (lme4::isLMM(fit)) sigma(fit)^2, singular = lme4::isSingular(fit),
    converged = fit@optinfo$conv$opt == 0,
    # lme4's codes for a Hessian that is indefinite, singular or not finite.
    is_degenerate = any(fit@optinfo$conv$lme4$code %in% c(-3, -4, -6))
  )
}

get_fixed_formula <- function(formula, model) if (model$mixed) reformulas::nobars(formula) else formula

# Detects separation with an ordinary glm, as it does not depend on the clusters or the design.
compute_separation_drift <- function(formula, table, model) {
  fit <- suppressWarnings(MODELS$glm$fit(get_fixed_formula(formula, model), table[names(table) != ".weights"], model))
  likelihoods$compute_glm_drift(fit, fit$x)
}

build_survey_design <- function(table, used) {
  to_formula <- function(name) if (name %in% names(table)) reformulate(name)
  if (is.null(table$.fpc)) table <- ensure_weights(table)
  design <- survey::svydesign(
    if (is.null(table$.cluster)) ~1 else ~.cluster,
    strata = to_formula(".strata"), weights = to_formula(".weights"), fpc = to_formula(".fpc"), data = table, nest = TRUE
  )
  design <- design[used, ]
  design$variables <- droplevels(design$variables)
  design
}

# For each imputation: the formula, the rows that it can use, and their model frame.
prepare_imputations <- function(tables, kept, model) {
  common <- formulas$interpret_formula(model, tables, kept)
  lapply(seq_along(tables), function(i) {
    interpreted <- if (model$verbatim) formulas$interpret_formula(model, tables, kept, from = i) else common
    bound <- formulas$bind_to_table(interpreted$code, tables[[i]], model$mark)
    formula <- bound$formula
    interpreted$shown <- c(bound$shown, interpreted$shown)
    frame_formula <- if (model$mixed) reformulas::subbars(formula) else formula
    used <- kept[[i]]
    frame <- model.frame(frame_formula, tables[[i]][used, , drop = FALSE], na.action = na.omit)
    used[which(used)[attr(frame, "na.action")]] <- FALSE
    table <- droplevels(tables[[i]][used, , drop = FALSE])
    c(interpreted, list(
      formula = formula, used = used, table = table, whole = tables[[i]], variables = names(frame),
      frame = model.frame(get_fixed_formula(formula, model), table, drop.unused.levels = TRUE)
    ))
  })
}

get_basis <- function(tables, kept, model) prepare_imputations(tables, kept, model)[[1]]$basis

fit_imputation <- function(input, model) {
  fitter <- MODELS[[model$name]]
  fitter$fit(input$formula, if (isTRUE(fitter$survey)) build_survey_design(input$whole, input$used) else input$table, model)
}

summarize_fit <- function(fit, input, model) {
  statistics <- MODELS[[model$name]]$summarize(fit, input$formula, input$table, model)
  for (name in setdiff(names(DEFAULT_STATISTICS), names(statistics))) statistics[[name]] <- DEFAULT_STATISTICS[[name]](fit)
  if (!is.null(statistics[["clusters"]]) && length(statistics$estimates)) statistics$saturated <- find_saturated_terms(statistics)
  statistics$model_based <- NULL
  statistics$terms <- as.character(names(statistics$estimates))
  statistics$estimates <- as.double(statistics$estimates)
  statistics$covariance <- as.double(statistics$covariance)
  c(statistics, list(rows = sum(input$used)))
}

find_aliased_terms <- function(input) {
  design <- model.matrix(terms(input$frame), input$frame)
  decomposition <- qr(design)
  colnames(design)[decomposition$pivot[-seq_len(decomposition$rank)]]
}

# A survey model's residual degrees of freedom, as the survey package counts them after a fit.
count_design_df <- function(input) {
  table <- input$table
  strata <- if (is.null(table$.strata)) numeric(nrow(table)) else table$.strata
  unit_count <- if (is.null(table$.cluster)) nrow(table) else sum(!duplicated(cbind(strata, table$.cluster)))
  formula_terms <- terms(input$frame)
  assignments <- attr(model.matrix(formula_terms, input$frame), "assign")
  # A Cox model has no coefficient for the intercept or for strata().
  absent <- if (inherits(model.response(input$frame), "Surv")) c(0, grep("^strata\\([^:]*$", labels(formula_terms)))
  unit_count - length(unique(strata)) + 1 - sum(!assignments %in% absent)
}

# The code of whatever prevents a fit to one imputation, or NULL. Python has the messages.
find_problem <- function(input, model) {
  outcome <- model.response(input$frame)
  if (isTRUE(MODELS[[model$name]]$survey) && count_design_df(input) < 1) return("no_design_df")
  if (!inherits(outcome, "Surv")) return(NULL)
  if (!is.null(attr(outcome, "states")) && !isTRUE(model$has_competing_risk)) return("multistate_event")
  if (attr(outcome, "type") %in% c("right", "mright", "counting") && !any(outcome[, "status"] == 1)) "no_events"
}

# Returns NULL `summaries` if the outcome or the terms prevent a fit. Python raises the error.
fit_models <- function(tables, kept, model, pooling) {
  warnings <- character()
  withCallingHandlers(
    {
      prepared <- prepare_imputations(tables, kept, model)
      first <- prepared[[1]]
      outcome <- model.response(first$frame)
      problem <- unlist(lapply(prepared, find_problem, model))[1]
      categorical <- is.factor(outcome) || is.character(outcome) || model$categorical
      categories <- if (categorical) levels(factor(outcome))
      is_valid_outcome <- !categorical || length(categories) %in% model$category_counts
      aliased <- if (isTRUE(MODELS[[model$name]]$full_rank)) unique(unlist(lapply(prepared, find_aliased_terms)))
      summaries <- pooled <- NULL
      if (is.null(problem) && is_valid_outcome && !length(aliased)) {
        fits <- lapply(prepared, fit_imputation, model)
        summaries <- correct_sandwiches(Map(summarize_fit, fits, prepared, list(model)), fits, prepared, model)
        if (pooling && can_pool(summaries)) pooled <- mice::pool(mice::as.mira(fits))$pooled
      }
    },
    warning = function(condition) {
      warnings <<- union(warnings, trimws(conditionMessage(condition)))
      invokeRestart("muffleWarning")
    },
    message = function(condition) invokeRestart("muffleMessage")
  )
  c(first[c("variables", "unequal", "numbered", "knots")], list(
    shown = as.list(first$shown), problem = problem,
    design_df = if (identical(problem, "no_design_df")) min(vapply(prepared, count_design_df, 0)),
    categories = categories, aliased = aliased, summaries = summaries,
    warnings = warnings, pooled = if (!is.null(pooled)) pooled[c("estimate", "t", "df", "riv", "lambda", "fmi")]
  ))
}

can_pool <- function(summaries) {
  first <- summaries[[1]]$terms
  is_poolable <- function(statistics) {
    identical(statistics$terms, first) && all(is.finite(statistics$covariance)) && is.null(statistics[["clusters"]])
  }
  length(summaries) > 1 && length(first) && !anyDuplicated(first) && all(vapply(summaries, is_poolable, TRUE))
}

# The deviances of a normal model that has only `columns` of the design, fitted by maximum likelihood:
# at each imputation's `separate` estimates, and at their `pooled` means, variances included.
compute_deviances <- function(tables, kept, model, columns) {
  fits <- lapply(prepare_imputations(tables, kept, model), fit_normal_model, model, columns)
  separate <- lapply(fits, `[[`, "parameters")
  pooled <- lapply(setNames(nm = names(separate[[1]])), function(name) Reduce(`+`, lapply(separate, `[[`, name)) / length(separate))
  list(
    separate = mapply(likelihoods$compute_normal_deviance, fits, separate),
    pooled = vapply(fits, likelihoods$compute_normal_deviance, 0, pooled)
  )
}

# The data of a normal likelihood, and its maximum: `coefficients`, the residual `variance`, and a
# covariance matrix for each of the random `effects`.
fit_normal_model <- function(input, model, columns) {
  table <- ensure_weights(input$table)
  data <- list(
    outcome = as.double(model.response(input$frame)), weights = table$.weights, family = get_family(model),
    design = model.matrix(terms(input$frame), input$frame)[, columns, drop = FALSE],
    offset = rep_len(likelihoods$get_offset(input$frame), nrow(table))
  )
  if (!model$mixed) {
    fit <- muffle_warnings(
      "^non-integer x =", glm.fit(data$design, data$outcome, data$weights, offset = data$offset, family = data$family)
    )
    return(c(data, list(parameters = list(coefficients = as.double(coef(fit)), variance = fit$deviance / nrow(table)))))
  }
  table$.design <- data$design
  table$.offset <- data$offset
  bars <- sprintf("(%s)", vapply(reformulas::findbars(input$formula), deparse1, ""))
  right <- c("0", if (any(columns)) ".design", "offset(.offset)", bars)
  formula <- reformulate(right, input$formula[[2]], env = environment(input$formula))
  fit <- suppressMessages(MODELS$lmer$fit(formula, table, list(reml = FALSE)))
  term_names <- lme4::getME(fit, "cnms")
  keys <- make.unique(paste(names(term_names), term_names))
  covariances <- lapply(lme4::VarCorr(fit), function(covariance) covariance[, , drop = FALSE])
  transposed <- lme4::getME(fit, "Zt")
  rows <- split(seq_len(nrow(transposed)), rep(seq_along(keys), diff(lme4::getME(fit, "Gp"))))
  c(data, list(
    effects = setNames(lapply(rows, function(indices) transposed[indices, , drop = FALSE]), keys),
    parameters = c(list(coefficients = as.double(lme4::fixef(fit)), variance = sigma(fit)^2), setNames(covariances, keys))
  ))
}

# mice's own D3, which re-estimates the intercept and any dispersion.
run_mice_d3 <- function(tables, kept, model, null) {
  fits <- lapply(prepare_imputations(tables, kept, model), fit_imputation, model)
  family <- if (model$name == "glm") list(family = call(model$family, link = model$link))
  # D3 rebuilds each model from its frame, which fails on terms such as log(x), so pass the design.
  refit_on_design <- function(columns) {
    mice::as.mira(lapply(fits, function(fit) {
      design <- data.frame(unname(fit$x[, columns, drop = FALSE]))
      formula <- reformulate(c("0", names(design)), "y")
      design$y <- model.response(model.frame(fit))
      eval(as.call(c(as.name(model$name), formula, family, data = quote(design))))
    }))
  }
  as.double(mice::D3(refit_on_design(TRUE), refit_on_design(null))$result)
}

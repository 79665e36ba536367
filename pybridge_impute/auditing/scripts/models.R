# Recording of the estimates of pooled models, and of models that dependent statements fit.

fitters <- c(
  stats = "^(lm|glm|nls|t\\.test|cor\\.test)$", survival = "^(coxph|clogit|survreg)$", lme4 = "^g?lmer(\\.nb)?$",
  lmerTest = "^lmer$", nlme = "^(lme|gls)$", MASS = "^(polr|glm\\.nb|rlm|glmmPQL)$", nnet = "^multinom$",
  geepack = "^geeglm$", mgcv = "^[gb]am$", ordinal = "^clmm?$", survey = "^svy(glm|coxph|olr)$",
  rms = "^(ols|lrm|orm|cph|psm|Glm)$", glmmTMB = "^glmmTMB$", estimatr = "_robust$", plm = "^plm$",
  fixest = "^fe(ols|glm|pois)$", AER = "^(ivreg|tobit)$", betareg = "^betareg$", lavaan = "^(sem|cfa|growth|lavaan)$",
  pscl = "^(zeroinfl|hurdle)$", logistf = "^logistf$", coxme = "^coxme$", lfe = "^felm$", robustbase = "^g?lmrob$",
  ivreg = "^ivreg$", arm = "^bayesglm$", miceadds = "^g?lm\\.cluster$", mlogit = "^mlogit$"
)
# The models that these functions fit are intermediate results or lines in a plot.
searching_functions <- c("step", "stepAIC", "dredge", "boot", "train", "drop1", "add1", "anova", "replicate", "ggplot_build", "abline")
max_fits_per_step <- 1000

# `lambda` is the fraction of the variance that is due to the missing values.
make_estimates <- function(term, estimate, variance, df = Inf, lambda = 0, m = 1) {
  if (is.null(term)) term <- if (length(estimate) > 1) seq_along(estimate) else "estimate"
  columns <- lapply(list(estimate = estimate, variance = variance, df = df, lambda = lambda, m = m), as.double)
  c(list(term = make.unique(as_utf8(as.character(term)))), lapply(columns, rep_len, length(term)))
}

convert_riv <- function(riv) riv / (1 + riv)

convert_fmi <- function(fmi, df) (fmi - 2 / (df + 3)) / (1 - 2 / (df + 3))

# For each pooling function, a function of its value and its frame that returns the estimates.
poolers <- list(
  mice = list(
    pool = function(x, frame) {
      table <- x$pooled
      labels <- lapply(table[intersect(c("y.level", "component", "term"), names(table))], as.character)
      term <- if (length(labels)) do.call(paste, c(unname(labels), sep = ": ")) else rownames(table)
      # mice gives no df for a fit without residual df, such as rlm's. Rubin's are for a large sample.
      df <- ifelse(is.na(table$df), (x$m - 1) / table$lambda^2, table$df)
      make_estimates(term, table$estimate, table$t, df, table$lambda, x$m)
    },
    pool.scalar = function(x, frame) make_estimates(NULL, x$qbar, x$t, x$df, convert_riv(x$r), x$m)
  ),
  mitools = list(MIcombine = function(x, frame) {
    estimate <- x$coefficients
    make_estimates(names(estimate), estimate, diag(as.matrix(x$variance)), x$df, convert_fmi(x$missinfo, x$df), x$nimp)
  }),
  mitml = list(testEstimates = function(x, frame) {
    table <- x$estimates
    make_estimates(rownames(table), table[, 1], table[, 2]^2, table[, "df"], convert_riv(table[, "RIV"]), x$m)
  }),
  Hmisc = list(fit.mult.impute = function(x, frame) {
    estimate <- x$coefficients
    # Summaries of the fit use the complete-data degrees of freedom.
    make_estimates(names(estimate), estimate, diag(x$var), get_degrees_of_freedom(x), 1 - 1 / x$variance.inflation.impute, frame$n.impute)
  }),
  Amelia = list(
    mi.combine = function(x, frame) {
      make_estimates(x$term, x$estimate, x$std.error^2, x$df, convert_riv(x$r), frame$m)
    },
    mi.meld = function(x, frame) {
      estimates <- as.matrix(if (frame$byrow) frame$q else t(frame$q))
      between <- (1 + 1 / nrow(estimates)) * apply(estimates, 2, stats::var)
      make_estimates(colnames(estimates), x$q.mi, x$se.mi^2, Inf, between / x$se.mi^2, nrow(estimates))
    }
  )
)
pooling_names <- unlist(lapply(poolers, names))

watch_models <- function() {
  add_hooks <- function(package, name, extract) {
    exit_hook <- bquote(on.exit(.(exit_model)(.(name), returnValue(), .(extract)), add = TRUE))
    add_prologue(package, name, as.call(c(enter_model, !is.null(extract))), exit_hook)
  }
  for_each_export(fitters, function(package, name) add_hooks(package, name, NULL))
  Map(function(package, extractors) {
    call_on_load(package, function() Map(add_hooks, package, names(extractors), extractors))
  }, names(poolers), poolers)
}

# Only the outermost model counts, and none that an imputer or another pooling function fits.
enter_model <- function(is_pooled) {
  if (is.null(state$step) || is_active(state$model_frame) || is_imputing()) return()
  if (is_pooled && get_package_name(parent.frame(2)) %in% c("mice", "mitml", "miceadds")) return()
  check_model_options()
  if (is.null(state$rerun) && !is_pooled) stop_slow_repetitions(state$step)
  state$model_frame <- parent.frame()
}

exit_model <- function(name, value, extract) {
  frame <- parent.frame()
  if (!identical(state$model_frame, frame)) return()
  state$model_frame <- NULL
  if (is.null(value) || !is.null(state$step$blocker)) return()
  # A failure means a model without standard errors, or the single fit that pool returns.
  tryCatch(
    preserve_random_state(if (is.null(extract)) record_fit(name, value) else record_pooled(name, value, extract, frame)),
    error = function(error) NULL
  )
}

record_pooled <- function(name, value, extract, frame) {
  estimates <- extract(value, frame)
  state$step$has_pooled <- TRUE
  first_argument <- names(formals(sys.function(which_frame(frame))))[1]
  fit <- if (name == "fit.mult.impute") value else tryCatch(get_fits(frame[[first_argument]])[[1]], error = function(error) NULL)
  record_estimates(name, locate_call(name), fit, estimates, is_pooled = TRUE)
}

record_fit <- function(name, fit) {
  step <- state$step
  is_requested <- function(model) model$step == step$index && !model$is_pooled
  if (!is_dependent(step) || !is.null(state$rerun) && is.null(Find(is_requested, state$rerun$models))) return()
  step$recorded_fit_count <- sum(step$recorded_fit_count, 1)
  if (step$recorded_fit_count > max_fits_per_step || any(list_active_calls() %in% searching_functions)) return()
  location <- locate_call(name)
  if (location$named) record_estimates(name, location, fit, extract_estimates(fit), is_pooled = FALSE)
}

extract_estimates <- function(fit) {
  if (inherits(fit, "htest")) {
    # A rank correlation has no standard error, and verdicts use two-sided p-values.
    stopifnot(names(fit$statistic) == "t", fit$alternative == "two.sided")
    estimate <- if (length(fit$estimate) == 2) -diff(fit$estimate) else fit$estimate
    difference <- estimate - fit$null.value
    return(make_estimates(if (identical(names(estimate), "cor")) "correlation" else "difference", difference, (difference / fit$statistic)^2, fit$parameter))
  }
  if (inherits(fit, "lavaan")) {
    table <- lavaan::parameterEstimates(fit)
    table <- table[which(table$se > 0 & table$lhs != table$rhs & table$op != "~1"), ]
    return(make_estimates(paste(table$lhs, table$op, table$rhs), table$est, table$se^2))
  }
  is_mixed <- inherits(fit, c("merMod", "lme", "glmmTMB", "coxme"))
  estimate <- if (is_mixed) nlme::fixef(fit) else stats::coef(fit)
  covariance <- stats::vcov(fit)
  if (inherits(fit, "glmmTMB")) {
    estimate <- estimate$cond
    covariance <- covariance$cond
  }
  variance <- diag(as.matrix(covariance))
  # Unlike vcov(), the summary of a maximum-likelihood fit corrects for the number of coefficients.
  if (inherits(fit, "lme")) variance[] <- summary(fit)$tTable[, "Std.Error"]^2
  if (inherits(fit, "multinom")) estimate <- stats::setNames(c(t(estimate)), names(variance))
  if (inherits(fit, "gam")) estimate <- estimate[seq_len(fit$nsdf)]
  if (!is.null(names(variance))) variance <- variance[names(estimate)]
  make_estimates(names(estimate), estimate, variance, get_degrees_of_freedom(fit))
}

# The degrees of freedom of the t-tests in a model's summary, or Inf for z-tests.
get_degrees_of_freedom <- function(fit) {
  if (inherits(fit, "lmerModLmerTest")) return(stats::coef(summary(fit))[, "df"])
  if (inherits(fit, "lme")) return(fit$fixDF$X)
  if (inherits(fit, "gls")) return(fit$dims$N - fit$dims$p)
  has_fixed_dispersion <- inherits(fit, c("negbin", "geeglm")) ||
    inherits(fit, "glm") && !inherits(fit, "svyglm") && fit$family$family %in% c("binomial", "poisson")
  df <- if (inherits(fit, c("lm", "plm", "nls", "ivreg")) && !has_fixed_dispersion) stats::df.residual(fit)
  if (inherits(fit, c("lm_robust", "iv_robust"))) fit$df else if (isTRUE(df > 0)) df else Inf
}

# Calls with the same step, line and formula are occurrences of one model.
record_estimates <- function(name, location, fit, estimates, is_pooled) {
  formula <- tryCatch(if (!is.atomic(fit)) as.call(as.list(stats::formula(fit))), error = function(error) NULL)
  if (length(formula) != 3) formula <- NULL
  label <- if (!is.null(formula)) deparse_code(formula) else if (inherits(fit, "htest")) as_utf8(fit$data.name) else name
  key <- paste(state$step$index, location$file, location$line, name, label)
  if (!is.null(state$rerun)) {
    model <- state$rerun$models[[key]]
  } else {
    model <- state$models[[key]]
    if (is.null(model) || !identical(model$sources, as.list(get_sources(state$step)))) {
      number <- if (is.null(model)) length(state$models) + 1 else model$number
      model <- state$models[[key]] <- save_record(list(
        kind = "model", id = model$id, number = number, step = state$step$index, name = name, file = location$file,
        line = location$line, label = label, is_pooled = is_pooled, sources = as.list(get_sources(state$step)),
        outcomes = as.list(get_variables(formula[[2]])), variables = as.list(get_variables(formula)),
        row_count = if (!is_pooled) count_unweighted_rows(fit)
      ))
    }
  }
  if (is.null(model)) return()
  occurrence <- length(state$estimates) + 1
  state$estimates[[occurrence]] <- c(estimates, lapply(list(model = model$number, fit = occurrence), rep, length(estimates$term)))
}

count_unweighted_rows <- function(fit) {
  tryCatch(error = function(error) NULL, {
    if (is.null(stats::getCall(fit)$weights)) as.double(if (inherits(fit, "coxph")) fit$n else stats::nobs(fit))
  })
}

# As all.vars(), but d$y gives only y.
get_variables <- function(code) {
  if (get_call_name(code) == "$") return(as.character(code[[3]]))
  if (is.call(code)) unique(unlist(lapply(as.list(code)[-1], get_variables))) else all.vars(code)
}

# Saves the pending estimates as one table. The script's own run has the number 0.
save_estimates <- function(run_number) {
  if (!length(state$estimates)) return()
  table <- do.call(Map, c(list(c), state$estimates))
  save_record(list(kind = "estimates", table = list2DF(c(table, list(run = rep(run_number, length(table$term)))))))
}

# Nonparametric curves and the test of proportional hazards. Arguments are as in models.R.

models <- load_script("models")

# Each imputation's outcome: its type, the rows that have one, and its matrix in those rows.
get_outcomes <- function(tables, kept, model) {
  lapply(suppressWarnings(models$prepare_imputations(tables, kept, model)), function(input) {
    outcome <- model.response(input$frame)
    is_multistate <- !is.null(attr(outcome, "states")) && !isTRUE(model$has_competing_risk)
    list(type = if (is_multistate) "multistate" else attr(outcome, "type"), used = input$used, values = unname(unclass(outcome)[, , drop = FALSE]))
  })
}

# The probability of the event by each of `times`, and its standard error, for each sample. A sample has the columns
# of a Surv object as `values`, with status 2 for a competing event, and `weights` or NULL.
estimate_risks <- function(samples, times) {
  lapply(samples, function(sample) {
    y <- sample$values
    is_multistate <- any(y[, ncol(y)] == 2)
    outcome <- if (ncol(y) == 3) {
      survival::Surv(y[, 1], y[, 2], y[, 3])
    } else {
      survival::Surv(y[, 1], if (is_multistate) factor(y[, 2], 0:2) else y[, 2])
    }
    weights <- sample[["weights"]]
    fit <- survival::survfit(outcome ~ 1, weights = weights, robust = is_multistate || !is.null(weights))
    curve <- summary(fit, times = times, extend = TRUE)
    if (is_multistate) list(curve$pstate[, 2], curve$std.err[, 2]) else list(1 - curve$surv, curve$std.err)
  })
}

# cox.zph's score statistics for each term and then for all terms, in each imputation.
compute_proportionality_statistics <- function(tables, kept, model, transform) {
  lapply(models$prepare_imputations(tables, kept, model), function(input) {
    table <- survival::cox.zph(suppressWarnings(models$fit_imputation(input, model)), transform)$table
    list(
      terms = rownames(table), statistics = unname(table[, "chisq"]), df = unname(table[, "df"]),
      variables = input$variables, shown = as.list(input$shown)
    )
  })
}

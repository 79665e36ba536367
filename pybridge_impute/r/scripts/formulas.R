# Evaluates a validated formula or expression on a set of completed tables.

FORMULA_OPERATORS <- c("~", "+", "-", "*", "/", ":", "^", "(", "|", "||", "%in%")
FACTOR_FUNCTIONS <- c("factor", "as.factor", "ordered", "relevel", "interaction", "strata", "cluster")
SPECIALS <- c("offset", "strata", "cluster")
SUMMARIES <- c("min", "max", "mean", "median", "quantile", "sd")
BASES <- c("ns", "bs", "poly", "scale", "rcs", "cut")

# Rewrites code so that it means the same in every table:
#   - inside a function or a comparison, categories that are numbers count as those numbers;
#   - knots, centres and summaries are taken once, from all tables together (or from those at `from`).
# Each such part becomes a call to a generated function, and `shown` maps it to the user's code.
# `model$basis` is the `basis` of an earlier call, on other rows, whose constants are then kept.
interpret_formula <- function(model, tables, kept = NULL, from = seq_along(tables)) {
  scope <- list2env(list(rcs = rcs, .weights = NULL, .waves = NULL), parent = asNamespace("stats"))
  for (name in c("Surv", "strata", "cluster")) {
    if (name %in% model$functions) scope[[name]] <- getExportedValue("survival", name)
  }
  if (isTRUE(model$has_competing_risk)) scope$Surv <- build_competing_outcome
  shown <- unequal <- numbered <- character()
  knots <- calls <- basis <- list()

  wrap_in_function <- function(original, code) {
    key <- deparse1(original)
    if (is.null(calls[[key]])) {
      name <- paste0(model$mark, "f", length(shown), "_")
      columns <- all.vars(original)
      scope[[name]] <- as.function(c(sapply(columns, function(.) NULL), list(code)), scope)
      calls[[key]] <<- as.call(lapply(c(name, columns), as.name))
      shown[deparse1(calls[[key]])] <<- deparse1(original)
    }
    calls[[key]]
  }

  rewrite <- function(code, is_term) {
    if (is.name(code) && !is_term && as.character(code) %in% model$numerals) {
      return(wrap_in_function(code, bquote(as.numeric(as.character(.(code))))))
    }
    if (!is.call(code)) return(code)
    original <- code
    name <- sub("splines::", "", deparse1(code[[1]]), fixed = TRUE)
    for (i in seq_along(code)[-1]) {
      part <- code[[i]]
      as_term <- if (name == "~" && i == 2 || name %in% FACTOR_FUNCTIONS) {
        is.name(part)
      } else {
        is_term && name %in% FORMULA_OPERATORS
      }
      code[[i]] <- part <- rewrite(part, as_term)
      if (is.name(part) && is.factor(tables[[1]][[as.character(part)]])) {
        if (name == "ifelse") code[[i]] <- wrap_in_function(part, call("as.character", part))
        if (name %in% c("as.numeric", "as.integer")) numbered <<- union(numbered, as.character(part))
      }
    }
    columns <- all.vars(code)
    if (!name %in% c(SUMMARIES, BASES) || !length(columns)) return(code)
    key <- deparse1(original)
    if (!is.null(model$basis)) return(wrap_in_function(original, str2lang(model$basis[[key]])))

    rows <- lapply(tables, `[`, columns)
    if (name == "rcs" && !is.null(kept)) rows <- Map(function(x, keep) x[keep, , drop = FALSE], rows, kept)
    rows <- lapply(rows, na.omit)
    if (length(unique(rows)) == 1) {
      rows <- rows[1]
    } else if (name != "rcs") {
      per_table_code <- lapply(rows, function(table_rows) inline_constants(code, name, list(table_rows), scope))
      if (length(unique(per_table_code)) > 1) unequal <<- union(unequal, key)
      rows <- rows[from]
    }
    fixed <- inline_constants(code, name, rows, scope, isTRUE(model$handles_ties))
    if (name == "rcs") knots[[key]] <<- fixed$knots
    basis[[key]] <<- deparse1(fixed, control = c("keepInteger", "keepNA", "niceNames", "showAttributes", "hexNumeric"))
    wrap_in_function(original, fixed)
  }

  code <- str2lang(model$code)
  is_formula <- is.call(code) && identical(code[[1]], as.name("~"))
  code <- rewrite(code, is_formula)
  list(
    code = if (is_formula) eval(code, scope) else code, scope = scope,
    shown = shown, unequal = unequal, numbered = numbered, knots = knots, basis = basis
  )
}

# Surv(time, event, competing = ...): a multi-state outcome in which the event is 1 and the competing event is 2.
build_competing_outcome <- function(time, event, competing) {
  if (!all(c(event, competing) %in% c(0, 1, NA)) || is.factor(event) || is.factor(competing) || any(event & competing, na.rm = TRUE)) {
    stop(
      "With competing =, both events must be 0/1 or conditions, and no row may have both. ",
      "Write Surv(time, status == 2, competing = status == 1).", call. = FALSE
    )
  }
  survival::Surv(time, factor(event + 2 * competing, 0:2))
}

# R evaluates a formula on the whole table before it selects rows, which matters to calls such as
# as.numeric(stage) and Surv(time, status) with codes 1 and 2. This replaces each variable that is a
# call by a function that gives its whole-table value on any rows. `shown` maps the new calls back.
bind_to_table <- function(formula, table, prefix) {
  scope <- new.env(parent = environment(formula))
  shown <- character()
  rewrite <- function(code, is_term) {
    columns <- all.vars(code)
    if (!is.call(code) || !length(columns)) return(code)
    name <- deparse1(code[[1]])
    if (is_term && name %in% c(FORMULA_OPERATORS, SPECIALS)) {
      # lme4 evaluates a grouping factor itself, and only its distinct values matter.
      indices <- if (name %in% c("|", "||")) 2 else seq_along(code)[-1]
      for (i in indices) code[[i]] <- rewrite(code[[i]], !name %in% SPECIALS && !(name == "~" && i == 2))
      return(code)
    }
    key <- deparse1(code)
    bound_name <- paste0(prefix, "g", match(key, shown, length(shown) + 1), "_")
    scope[[bound_name]] <- function(...) evaluate_rows(code, table[columns], list(...), parent.env(scope))
    bound <- as.call(lapply(c(bound_name, columns), as.name))
    shown[deparse1(bound)] <<- key
    bound
  }
  list(formula = eval(rewrite(as.call(as.list(formula)), TRUE), scope), shown = shown)
}

# The value of `code` for the columns in `rows`, evaluated together with those of `table`.
evaluate_rows <- function(code, table, rows, scope) {
  stacked <- rbind(table, list2DF(setNames(rows, names(table))), make.row.names = FALSE)
  # Unselected rows may be outside a function's domain. Python refuses NA in the selected ones.
  value <- suppressWarnings(eval(code, stacked, scope))
  indices <- -seq_len(nrow(table))
  if (is.matrix(value)) value[indices, , drop = FALSE] else value[indices, drop = TRUE]
}

# Returns `code` with its data-dependent constants, such as knots, computed from the stacked tables.
inline_constants <- function(code, name, tables, scope, handles_ties = TRUE) {
  stacked <- do.call(rbind, tables)
  if (name %in% SUMMARIES) return(eval(code, stacked, scope))
  code <- match.call(if (name == "cut") cut.default else eval(code[[1]], scope), code)
  x <- eval(code$x, stacked, scope)
  if (name == "rcs") {
    code$knots <- resolve_knots(x, eval(code$knots, stacked, scope), length(tables), deparse1(code), handles_ties)
  } else if (name == "cut") {
    # A number of intervals divides the range, so every table is given the same range.
    ends <- range(x, na.rm = TRUE)
    code$x <- call("c", ends, code$x)
    code <- call("[", code, -(1:2))
  } else {
    code <- makepredictcall(eval(code, stacked, scope), code)
    if (!is.null(code$coefs)) code$coefs <- rescale_poly_coefs(code$coefs, length(tables))
    code <- call("unclass", code) # or model.frame would try to write the constants in again
  }
  code
}

# poly() scales its columns by the number of rows, which stacking has multiplied by `m`.
rescale_poly_coefs <- function(coefs, m) {
  if (is.null(coefs$norm2)) return(lapply(coefs, rescale_poly_coefs, m))
  coefs$norm2[-1] <- coefs$norm2[-1] / m
  coefs
}

# The knots of rcs(). `x` is a column of `m` stacked tables, and `knots` a number or the knots.
resolve_knots <- function(x, knots, m, term, handles_ties) {
  refuse <- function(...) stop(term, " needs ", ..., call. = FALSE)
  if (!is.numeric(x)) refuse("a column of numbers.")
  if (is.null(knots)) knots <- 5
  if (length(knots) == 1) {
    if (!knots %in% 3:7) refuse("3 to 7 knots, or their positions in c().")
    knots <- compute_knots(sort(x), knots, m, handles_ties)
  }
  knots <- sort(unique(knots))
  if (length(knots) < 3) refuse("3 different knots. Pass their positions in c(), or use factor().")
  knots
}

# Harrell's default knots for the sorted values `x`: the rule of formula/bases.py, which has the comments.
# A stored fit of version 0.2.0 lacks `handles_ties`, and must get the knots that it was fitted with.
compute_knots <- function(x, knot_count, m, handles_ties) {
  runs <- rle(x)
  distinct <- runs$values
  last <- length(distinct)
  if (last < 3) return(distinct)
  if (handles_ties && last >= 5 && last <= knot_count + 2) return(distinct[-c(1, last)])
  is_mass <- runs$lengths / length(x) >= 0.05
  is_mass <- is_mass[c(1, last)] & handles_ties & last > knot_count + 2 & !any(is_mass[-c(1, last)])
  end_knots <- distinct[c(2, last - 1)][is_mass]
  x <- x[(!is_mass[1] | x > distinct[2]) & (!is_mass[2] | x < distinct[last - 1])]
  free_count <- knot_count - length(end_knots)
  if (free_count == 1) return(c(end_knots, median(x)))
  outer <- if (knot_count == 3) 0.1 else if (knot_count == 7) 0.025 else 0.05
  get_quantiles <- function(first, count) quantile(x, seq(first, 1 - outer, length.out = count), names = FALSE)
  knots <- get_quantiles(if (free_count > 2) outer else 0.5, free_count)
  if (handles_ties && length(unique(knots)) < min(free_count, 3)) knots <- get_quantiles(outer, 2 * free_count)
  if (length(x) >= 5 * m && length(x) < 100 * m) {
    fifth <- 4 * m + ceiling(m / 2)
    knots[c(1, free_count)[!is_mass]] <- c(x[fifth], rev(x)[fifth])[!is_mass]
  }
  c(end_knots, knots)
}

# A restricted cubic spline: x, then truncated cubes that are linear past the last knot, in x's units.
rcs <- function(x, knots = NULL) {
  k <- length(knots)
  compute_cube <- function(j) pmax(x - knots[j], 0)^3 / (knots[k] - knots[1])^2
  curves <- lapply(seq_len(k - 2), function(j) {
    fraction <- (knots[k] - knots[j]) / (knots[k] - knots[k - 1])
    compute_cube(j) - fraction * compute_cube(k - 1) + (fraction - 1) * compute_cube(k)
  })
  unname(do.call(cbind, c(list(x), curves)))
}

# The value of an expression in each table.
evaluate_expression <- function(tables, model) {
  interpreted <- interpret_formula(model, tables)
  lapply(tables, function(table) {
    value <- eval(interpreted$code, table, interpreted$scope)
    if (is.numeric(value) || is.logical(value)) list(is.logical(value), as.double(value))
  })
}

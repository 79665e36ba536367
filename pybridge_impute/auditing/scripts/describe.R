# Conversion of arguments and results to data that contains no code or environments.

aggregates <- list(
  median = c("stats", "median"), mean = c("base", "mean"),
  weighted.mean = c("stats", "weighted.mean"), weighted.mean = c("laeken", "weightedMean"),
  maxCat = c("VIM", "maxCat"), sampleCat = c("VIM", "sampleCat"), medianSamp = c("VIM", "medianSamp")
)

to_serializable <- function(x) {
  if (is.function(x)) {
    is_match <- function(at) isNamespaceLoaded(at[1]) && identical(x, get0(at[2], asNamespace(at[1])))
    matches <- names(Filter(is_match, aggregates))
    if (length(matches)) return(matches[1])
  }
  if (is.null(x)) return(NULL)
  if (is.language(x)) return(deparse_code(x))
  if (is.data.frame(x)) x <- as.matrix(x)
  if (is.matrix(x) && (is.numeric(x) || is.logical(x))) return(array(x, dim(x), dimnames(x)))
  if (is.list(x)) return(lapply(x, to_serializable))
  if (is.factor(x) || is.character(x)) x <- stats::setNames(as_utf8(as.character(x)), names(x))
  if (!is.character(x) && !is.numeric(x) && !is.logical(x)) return(list(r_class = class(x)[1]))
  if (is.null(names(x)) || anyDuplicated(names(x))) as.vector(x) else as.list(x)
}

# Deparses code, with 17 digits only if fewer would change a number.
deparse_code <- function(code) {
  text <- function(...) paste(trimws(deparse(code, 500L, backtick = TRUE, ...)), collapse = " ")
  short <- text(control = NULL)
  exact <- text(control = "digits17")
  same <- tryCatch(identical(str2lang(short), str2lang(exact)), error = function(error) TRUE)
  as_utf8(if (same) short else exact)
}

# For each column that mice imputes by a formula, the right side as mice's sampler writes it.
get_column_formulas <- function(imp) {
  formulas <- list()
  for (block in names(imp$blocks)[imp$calltype %in% "formula"]) {
    formula <- imp$formulas[[block]]
    for (column in imp$blocks[[block]]) {
      others <- lapply(setdiff(all.vars(formula[[2]]), column), as.name)
      formulas[[column]] <- deparse_code(Reduce(function(a, b) call("+", a, b), others, formula[[3]]))
    }
  }
  formulas
}

# The passive formulas that call user-defined functions, with those calls inlined.
inline_passive_formulas <- function(methods) {
  formulas <- stats::setNames(nm = unique(grep("^~", methods, value = TRUE)))
  changed <- lapply(formulas, function(text) {
    code <- str2lang(text)
    if (!identical(inline_functions(code), code)) deparse_code(inline_functions(code))
  })
  changed[lengths(changed) > 0]
}

# Inlines only functions of one expression that use no variables except their arguments.
inline_functions <- function(code) {
  if (!is.call(code)) return(code)
  code <- as.call(lapply(code, inline_functions))
  definition <- if (is.name(code[[1]])) get0(get_call_name(code), globalenv(), "function", inherits = FALSE)
  if (typeof(definition) != "closure") return(code)
  value <- body(definition)
  while (get_call_name(value) %in% c("{", "return") && length(value) == 2) value <- value[[2]]
  arguments <- lapply(as.list(match.call(definition, code))[-1], function(x) if (is.call(x)) call("(", x) else x)
  if (!all(all.vars(value) %in% names(arguments))) return(code)
  call("(", do.call(substitute, list(value, arguments)))
}

model_names <- c(
  lm = "lm", glm = "glm", coxph = "coxph", survreg = "survreg", lmerMod = "lmer",
  lmerModLmerTest = "lmer", glmerMod = "glmer", polr = "polr", multinom = "multinom",
  geeglm = "geeglm"
)

# Describes a model from the fitted object, because the script's text may build it in any way.
describe_model <- function(fit) {
  name <- unname(model_names[class(fit)[1]])
  if (is.na(name)) return(list(class = class(fit)[1]))
  arguments <- as.list(stats::getCall(fit))[-1]
  arguments <- arguments[!names(arguments) %in% c("formula", "data", "family")]
  family <- if (name %in% c("glm", "glmer", "geeglm")) stats::family(fit)
  formula <- stats::formula(fit)
  list(
    name = name, formula = deparse_code(as.call(as.list(formula))), family = family$family,
    link = family$link, outcomes = as.list(all.vars(formula[[2]])),
    terms = as.list(all.vars(formula[[3]])), arguments = lapply(arguments, to_serializable)
  )
}

get_coefficients <- function(fits) {
  if (!class(fits[[1]])[1] %in% names(model_names)) return(NULL)
  unname(lapply(fits, function(fit) as.double(if (isS4(fit)) fit@beta else stats::coef(fit))))
}

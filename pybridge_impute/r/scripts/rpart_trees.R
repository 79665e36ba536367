impute_by_trees <- function(data, predictors, minsplit, minbucket, leaves = list(), ...) {
  completed <- data
  for (target in names(predictors)) {
    missing <- is.na(data[[target]])
    observed <- data[!missing, , drop = FALSE]
    if (!is.numeric(observed[[target]])) observed[[target]] <- factor(observed[[target]])
    type <- if (is.numeric(observed[[target]])) "vector" else "class"
    sizes <- if (is.null(leaves[[target]])) c(minsplit, minbucket) else leaves[[target]] * 2:1
    tree <- rpart::rpart(
      reformulate(predictors[[target]], target), observed,
      xval = 0, minsplit = sizes[1], minbucket = sizes[2], ...
    )
    values <- predict(tree, data[missing, , drop = FALSE], type = type)
    completed[[target]][missing] <- if (is.logical(data[[target]])) as.logical(values) else values
  }
  completed
}

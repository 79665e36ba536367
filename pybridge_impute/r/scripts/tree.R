impute <- function(data, arguments) {
  impute_by_trees <- load_script("rpart_trees")$impute_by_trees
  extract_imputed_cells(data, call_with_data(quote(impute_by_trees), data, arguments))
}

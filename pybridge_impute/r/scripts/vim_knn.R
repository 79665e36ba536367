impute <- function(data, arguments) {
  # The aggregation functions are passed as names from a fixed list.
  for (name in intersect(c("numFun", "catFun"), names(arguments))) {
    arguments[[name]] <- get(arguments[[name]], asNamespace("VIM"), mode = "function")
  }
  # These warnings concern VIM's internals and do not affect the result.
  harmless <- "in levOrders|no explicit 'weights'|precision lost|'character' RHS to 'logical'"
  extract_imputed_cells(data, muffle_warnings(harmless, call_with_data(quote(VIM::kNN), data, arguments)))
}

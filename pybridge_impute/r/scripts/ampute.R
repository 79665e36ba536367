# Return the mask of the cells that mice::ampute sets to NA, in column-major order.
compute_ampute_mask <- function(data, arguments) {
  # The weighted scores use the integer codes of factors, as ampute documents.
  amputed <- muffle_warnings(
    "^Data is made numeric", call_with_data(quote(mice::ampute), data, arguments)
  )
  as.vector(is.na(amputed$amp))
}

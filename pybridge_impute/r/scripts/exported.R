# mice and VIM sort some labels. These labels sort the same way in every locale.
relabel <- function(x, labels) {
  if (is.factor(x)) `levels<-`(x, labels) else factor(x, labels = labels)
}

fill_constant <- function(x) replace(x, is.na(x), x[!is.na(x)][1])

# Writes imputed values into the missing values of column j, and nowhere else.
fill <- function(table, j, values) {
  if (is.factor(table[[j]])) {
    values <- levels(table[[j]])[as.integer(values)]
  } else if (is.logical(table[[j]])) {
    values <- as.logical(values)
  } else if (is.factor(values)) {
    values <- sort(unique(table[[j]]))[values]
  }
  table[[j]][where[, j]] <- values[where[, j]]
  table
}
# BODY

saveRDS(completed, "completed.rds")
stopifnot(identical(readRDS("completed.rds"), completed)) # saveRDS can ignore a full disk.
stacked <- cbind(.imp = rep(seq_along(completed), each = nrow(data)), do.call(rbind, completed))
write.csv(stacked, "completed.csv", row.names = FALSE)

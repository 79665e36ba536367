# mice's lattice plots of an imputation.

trace <- function(mean, sd, labels) {
  dimnames(mean) <- dimnames(sd) <- list(make_ids(length(labels)), NULL, NULL)
  chains <- list(chainMean = mean, chainVar = sd^2, iteration = dim(mean)[2], m = dim(mean)[3])
  loadNamespace("mice")
  colours <- grDevices::hcl.colors(max(chains$m, 2), "Dark 3")
  plot <- plot(structure(chains, class = "mids"), col = colours)
  titles <- paste0(rep(labels, each = 2), c(": mean", ": SD"))
  across <- if (length(labels) > 6) 4 else 2
  ticks <- get_integer_breaks(c(1, chains$iteration))
  wrap_lattice(stats::update(plot, scales = list(x = list(at = ticks))), titles, across, 1.35)
}

density <- function(observed, imputed, labels) {
  formula <- stats::reformulate(make_ids(length(labels)))
  plot <- mice::densityplot(
    build_padded_mids(observed, imputed), formula, xlab = "", key = build_legend("lines"),
    scales = list(x = list(relation = "free"), y = list(relation = "free"))
  )
  wrap_lattice(plot, labels, min(4, ceiling(sqrt(length(labels)))), 2)
}

strip <- function(observed, imputed, labels) {
  plot_by_imputation(mice::stripplot, observed, imputed, labels, factor = 1.2, pch = 20, cex = c(0.6, 0.9))
}

bwplot <- function(observed, imputed, labels) plot_by_imputation(mice::bwplot, observed, imputed, labels)

plot_by_imputation <- function(plotter, observed, imputed, labels, ...) {
  columns <- paste(make_ids(length(labels)), collapse = " + ")
  ticks <- get_integer_breaks(c(0, ncol(imputed[[1]])))
  # mice's bwplot colours the first box alone blue only if the formula has a bare .imp.
  across <- if (identical(plotter, mice::bwplot)) ".imp" else "as.factor(.imp)"
  plot <- do.call(plotter, list(
    build_padded_mids(observed, imputed), stats::as.formula(paste(columns, "~", across)), ...,
    xlab = "Imputation (0 is the observed data)", ylab = "", key = build_legend("points", pch = 20),
    scales = list(
      x = list(at = ticks + 1, labels = ticks, alternating = FALSE), y = list(relation = "free")
    )
  ))
  wrap_lattice(plot, labels, min(4, ceiling(sqrt(length(labels)))), 2)
}

xyplot <- function(observed, imputed, labels) {
  plot <- mice::xyplot(
    build_padded_mids(observed, imputed), v002 ~ v001 | as.factor(.imp), pch = 20, cex = c(0.6, 0.9),
    key = build_legend("points", pch = 20), scales = list(alternating = FALSE)
  )
  titles <- c("Observed data", paste("Imputation", seq_len(ncol(imputed[[1]]))))
  plot <- stats::update(plot, xlab = labels[1], ylab = labels[2])
  picture <- wrap_lattice(plot, titles, min(4, ceiling(sqrt(length(titles)))), 2)
  panel_size <- pmax(c(picture$width, picture$height), measure_text(labels, FONT_SIZE + 1) + 1.2)
  new_picture(panel_size[1], panel_size[2], picture$paint)
}

build_legend <- function(symbol, ...) {
  key <- list(list(col = mice::mdc(4:5), lwd = 2, size = 2, ...), list(c("Observed", "Imputed")))
  c(stats::setNames(key, c(symbol, "text")), columns = 2, between = 0.7)
}

# A mids object for columns of unequal length: observed values, then imputed ones, then NA padding.
build_padded_mids <- function(observed, imputed) {
  rows <- max(lengths(observed) + vapply(imputed, nrow, 0L))
  table <- function(columns) {
    padded <- stats::setNames(lapply(columns, `length<-`, rows), make_ids(length(columns)))
    data.frame(padded, row = seq_len(rows)) # mice needs two columns.
  }
  completed <- lapply(seq_len(ncol(imputed[[1]])), function(i) {
    table(Map(function(values, drawn) c(values, drawn[, i]), observed, imputed))
  })
  as_mids(table(observed), completed)
}

# A picture of a lattice plot on one page, with a title over each panel.
wrap_lattice <- function(plot, titles, across, height) {
  down <- ceiling(length(titles) / across)
  heading <- function(which.given, ...) {
    if (which.given == 1) lattice::panel.text(0.5, 0.5, titles[lattice::packet.number()], col = TEXT_COLOUR)
  }
  plot <- stats::update(
    plot,
    layout = c(across, down), strip = heading, between = list(x = 0.5, y = 0.5),
    par.strip.text = list(lines = 1.4 / length(dim(plot))),
    scales = list(y = list(rot = 0), tck = c(0.6, 0)),
    par.settings = list(fontsize = list(text = FONT_SIZE + 1, points = 8), axis.line = list(col = "grey45"))
  )
  width <- max(if (across > 2) 2.3 else 3, measure_text(titles, FONT_SIZE + 1) + 0.9)
  new_picture(across * width + 0.5, down * height + 0.9, function(viewport) {
    grid::pushViewport(viewport)
    print(plot, newpage = FALSE)
    grid::upViewport(0)
  })
}

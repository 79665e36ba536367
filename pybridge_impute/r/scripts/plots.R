# Renders a plot to a file. A plot is a function of plots_*.R that returns `new_picture()`.

for (part in c("plots_missingness.R", "plots_imputed.R")) {
  sys.source(file.path(script_directory, part), environment(), keep.source = FALSE)
}

FONT_SIZE <- 9
TEXT_COLOUR <- "grey20"

new_picture <- function(width, height, paint) list(width = width, height = height, paint = paint)

draw <- function(plot, arguments, notes, format, path, dpi) {
  open_device <- function(format, width, height) {
    file <- gsub("%", "%%", path, fixed = TRUE)
    switch(format,
      png = grDevices::png(file, width, height, "in", FONT_SIZE, res = dpi, type = "cairo"),
      svg = grDevices::svg(file, width, height, FONT_SIZE),
      pdf = grDevices::cairo_pdf(file, width, height, FONT_SIZE)
    )
  }
  on.exit(grDevices::graphics.off())
  # The size depends on the text, which only a device with the same fonts can measure.
  open_device("pdf", 7, 7)
  picture <- muffle_warnings("deprecated", do.call(plot, arguments))
  width <- max(picture$width, if (length(notes)) 4.5)
  lines <- wrap_text(paste(notes, collapse = " "), width - 0.3)
  footer_height <- if (length(notes)) 0.16 * length(lines) + 0.1 else 0
  grDevices::dev.off()

  open_device(format, width, picture$height + footer_height)
  picture$paint(grid::viewport(y = 1, height = inches(picture$height), just = "top"))
  grid::grid.text(
    lines, inches(0.15), inches(footer_height - 0.16 * seq_along(lines)),
    just = c("left", "bottom"), gp = grid::gpar(fontsize = FONT_SIZE - 1, col = "grey35")
  )
  NULL
}

inches <- function(x) grid::unit(x, "in")

measure_text <- function(texts, size = FONT_SIZE) {
  vapply(texts, USE.NAMES = FALSE, FUN.VALUE = 0, function(text) {
    label <- grid::textGrob(text, gp = grid::gpar(fontsize = size))
    grid::convertWidth(grid::grobWidth(label), "in", valueOnly = TRUE)
  })
}

wrap_text <- function(text, width) {
  characters <- max(nchar(text), 1) + 1
  while (max(measure_text(strwrap(text, characters), FONT_SIZE - 1)) > width && characters > 20) {
    characters <- floor(characters * 0.95)
  }
  strwrap(text, characters)
}

format_count <- function(x) format(x, big.mark = ",", scientific = FALSE, trim = TRUE)

# R gets columns only under these generated names. The user's names are labels and are never parsed.
make_ids <- function(count) sprintf("v%03d", seq_len(count))

# A picture of a gtable whose rows and columns all have absolute sizes.
wrap_gtable <- function(table) {
  new_picture(
    grid::convertWidth(sum(table$widths), "in", valueOnly = TRUE),
    grid::convertHeight(sum(table$heights), "in", valueOnly = TRUE),
    function(viewport) grid::grid.draw(grid::grobTree(table, vp = viewport))
  )
}

# A picture of a ggplot with a panel of the given size, plus the margins that its labels need.
wrap_ggplot <- function(plot, width, height, right = 0) {
  table <- ggplot2::ggplotGrob(plot + ggplot2::theme(
    text = ggplot2::element_text(size = FONT_SIZE + 1),
    axis.text = ggplot2::element_text(size = FONT_SIZE, colour = TEXT_COLOUR),
    legend.text = ggplot2::element_text(size = FONT_SIZE),
    legend.key.size = inches(0.17),
    plot.margin = ggplot2::margin(0.1, max(0.35, right + 0.1), 0.1, 0.1, "in")
  ))
  panel <- table$layout[table$layout$name == "panel", ]
  table$widths[panel$l] <- inches(width)
  table$heights[panel$t] <- inches(height)
  wrap_gtable(table)
}

# Plots of a table's missing values. Python computes the counts: each package draws its plot from a
# small placeholder table, whose data are then replaced by the actual counts.

make_placeholder <- function(missing) {
  stats::setNames(as.data.frame(ifelse(missing, NA_real_, 1)), make_ids(ncol(missing)))
}

name_by_id <- function(labels) stats::setNames(labels, make_ids(length(labels)))

get_integer_breaks <- function(limits) unique(round(pretty(limits)))

# A downward axis in the table's row numbers, for a plot of bands of rows.
build_row_scale <- function(scale, rows, bands) {
  ticks <- unique(pmax(1, get_integer_breaks(c(0, rows))))
  ticks <- ticks[ticks <= rows]
  scale(breaks = 0.5 + (ticks - 0.5) * bands / rows, labels = format_count(ticks), expand = c(0.01, 0))
}

# Removes a plot's scales for `aesthetics`. ggplot2 takes 50 ms to format its message about each
# scale that is replaced.
remove_scales <- function(plot, aesthetics) {
  scales <- plot$scales
  scales$scales <- scales$scales[!scales$find(aesthetics)]
  plot
}

vis_miss <- function(fractions, rows, labels, legend) {
  plot <- visdat::vis_miss(make_placeholder(fractions == 1), show_perc = FALSE, show_perc_col = FALSE)
  fill <- ggplot2::scale_fill_manual(
    NULL, values = c("grey10", "grey92"), limits = c("TRUE", "FALSE"), labels = legend
  )
  plot <- remove_scales(plot, "fill") + fill + ggplot2::guides(fill = ggplot2::guide_legend(order = 1))
  draw_cell_map(plot, fractions, rows, labels, seq_along(labels))
}

vis_dat <- function(fractions, rows, labels, types, sort_type) {
  plot <- visdat::vis_dat(make_placeholder(fractions == 1))
  type <- types[match(plot$data$variable, make_ids(length(types)))]
  plot$data$valueType <- ifelse(is.na(plot$data$valueType), "missing", type)
  colours <- c(
    category = "#F0C987", date = "#C9B3E0", datetime = "#E3B5D3", duration = "#D8C3A5",
    integer = "#9ED9C3", logical = "#F2EA9B", numeric = "#9CC9EB", other = "grey85",
    text = "#F4B0A0", missing = "grey10"
  )
  present_types <- intersect(names(colours), c(types, if (any(fractions > 0)) "missing"))
  plot <- plot + ggplot2::scale_fill_manual(values = colours, limits = present_types) +
    ggplot2::guides(fill = ggplot2::guide_legend("Type", order = 1))
  draw_cell_map(plot, fractions, rows, labels, if (sort_type) order(types) else seq_along(types))
}

draw_cell_map <- function(plot, fractions, rows, labels, order) {
  names <- make_ids(length(labels))
  plot$layers[[1]]$show.legend <- c(fill = TRUE, alpha = FALSE)
  partial <- which(fractions > 0 & fractions < 1, arr.ind = TRUE)
  if (nrow(partial)) {
    shades <- c("up to 5%" = 0.36, "5 to 25%" = 0.52, "25 to 50%" = 0.68, "over 50%" = 0.84)
    bands <- data.frame(
      rows = partial[, 1], variable = names[partial[, 2]],
      fraction = cut(fractions[partial], c(0, 0.05, 0.25, 0.5, 1), names(shades))
    )
    plot <- plot +
      ggplot2::geom_tile(
        ggplot2::aes(variable, rows, alpha = fraction), bands,
        width = 1, height = 1, fill = "grey10", inherit.aes = FALSE
      ) +
      ggplot2::scale_alpha_manual("Missing in a band", values = shades)
  }
  width <- max(4, length(labels) * if (length(labels) > 30) 0.15 else 0.26)
  step <- width / length(labels)
  is_slanted <- step > 0.25
  overhang <- measure_text(labels[order]) * sqrt(0.5) - step * (rev(seq_along(labels)) - 0.5)
  plot <- remove_scales(plot, c("x", "y")) +
    ggplot2::scale_x_discrete(
      NULL, limits = names[order], labels = labels[order], position = "top", expand = c(0, 0)
    ) +
    build_row_scale(ggplot2::scale_y_reverse, rows, nrow(fractions)) +
    ggplot2::theme(
      axis.text.x.top = ggplot2::element_text(
        angle = if (is_slanted) 45 else 90, hjust = 0, vjust = if (is_slanted) 0 else 0.5
      ),
      legend.position = "right", legend.key = ggplot2::element_rect(fill = "grey92", colour = NA),
      panel.grid = ggplot2::element_blank()
    )
  # The legend leaves about an inch for the overhang of the last labels.
  wrap_ggplot(plot, width, 3.8, right = if (is_slanted) max(overhang) - 0.9 else 0)
}

build_count_scale <- function(show_pct, counts) {
  ggplot2::scale_y_continuous(
    breaks = if (show_pct) ggplot2::waiver() else get_integer_breaks, labels = format_count,
    limits = if (!any(counts > 0)) c(0, 1)
  )
}

gg_miss_var <- function(counts, rows, labels, show_pct) {
  plot <- naniar::gg_miss_var(make_placeholder(matrix(TRUE)), show_pct = show_pct)
  # Reversed, so that equal counts read downward in the table's order.
  names <- rev(make_ids(length(counts)))
  plot$data <- data.frame(variable = names, n_miss = counts, pct_miss = 100 * counts / rows)
  plot <- plot + ggplot2::scale_x_discrete(labels = stats::setNames(labels, names)) +
    build_count_scale(show_pct, counts)
  wrap_ggplot(plot, 4.2, max(1.2, length(counts) * if (length(counts) > 30) 0.15 else 0.24))
}

gg_miss_case <- function(counts, rows, columns, show_pct) {
  plot <- naniar::gg_miss_case(make_placeholder(matrix(TRUE)), show_pct = show_pct)
  plot$data <- data.frame(case = seq_along(counts), n_miss = counts, pct_miss = 100 * counts / columns)
  plot <- remove_scales(plot, "x") + build_row_scale(ggplot2::scale_x_reverse, rows, length(counts)) +
    build_count_scale(show_pct, counts)
  wrap_ggplot(plot + ggplot2::theme(panel.grid.minor = ggplot2::element_blank()), 4.2, 3.4)
}

gg_miss_fct <- function(percentages, labels, groups, name) {
  plot <- naniar::gg_miss_fct(data.frame(group = "a", value = NA), group)
  plot$data <- data.frame(
    variable = make_ids(length(labels))[row(percentages)],
    group = make_ids(length(groups))[col(percentages)],
    pct_miss = c(percentages)
  )
  width <- max(2.5, 0.2 * length(groups), measure_text(name, FONT_SIZE + 1))
  is_horizontal <- max(measure_text(groups)) < 0.9 * width / length(groups)
  plot <- plot +
    ggplot2::scale_x_discrete(name, labels = name_by_id(groups), expand = c(0, 0)) +
    ggplot2::scale_y_discrete(NULL, labels = name_by_id(labels), limits = rev, expand = c(0, 0)) +
    ggplot2::expand_limits(fill = c(0, if (!any(percentages > 0)) 100)) +
    ggplot2::theme(axis.text.x = if (is_horizontal) {
      ggplot2::element_text(angle = 0, hjust = 0.5)
    } else {
      ggplot2::element_text(angle = 90, hjust = 1, vjust = 0.5)
    })
  wrap_ggplot(plot, width, max(1.6, length(labels) * if (length(labels) > 30) 0.15 else 0.24))
}

geom_miss_point <- function(points, labels, legend) {
  plot <- ggplot2::ggplot(data.frame(x = points[, 1], y = points[, 2]), ggplot2::aes(x, y)) +
    naniar::geom_miss_point(size = if (nrow(points) > 1000) 0.7 else 1.5, show.legend = TRUE) +
    ggplot2::scale_colour_manual(
      NULL, values = c("#B61A51", "#4F9AD3"), limits = c("Missing", "Not Missing"), labels = legend
    ) +
    ggplot2::labs(x = labels[1], y = labels[2]) +
    ggplot2::theme_minimal() +
    ggplot2::theme(legend.position = "bottom")
  panel_size <- pmax(c(4.4, 3.6), measure_text(labels, FONT_SIZE + 1))
  wrap_ggplot(plot, panel_size[1], panel_size[2])
}

gg_miss_upset <- function(masks, sizes, bars, labels) {
  rows <- rep(seq_along(sizes), sizes)
  data <- list2DF(lapply(make_placeholder(masks), `[`, rows))
  old <- options(scipen = 20)
  on.exit(options(old))
  parts <- naniar::gg_miss_upset(data, nsets = length(labels), nintersects = bars, text.scale = 1.3)
  # UpSetR's own layout has fixed proportions, so its three panels get a new layout.
  panel <- function(part) gtable::gtable_filter(part, "^panel$")$grobs[[1]]
  draw_text <- function(text, ...) {
    grid::textGrob(text, gp = grid::gpar(fontsize = FONT_SIZE, col = TEXT_COLOUR), ...)
  }
  sets <- match(sub("_NA$", "", parts$labels), names(data))
  heights <- (seq_along(sets) - 0.5) / length(sets)
  totals <- format_count(colSums(masks * sizes))[sets]
  step <- max(0.22, measure_text(as.character(max(sizes)), 8) + 0.06)
  table <- gtable::gtable(
    inches(c(
      0.15, 1, max(measure_text(totals)) + 0.05, max(measure_text(labels)) + 0.25,
      max(2.5, step * (bars + 1)), 0.2
    )),
    inches(c(0.15, 2.6, 0.24 * length(sets), 0.35))
  )
  wrap_gtable(gtable::gtable_add_grob(
    table,
    list(
      panel(parts$Main_bar), panel(parts$Matrix), panel(parts$Sizes),
      draw_text(totals, x = 1, y = heights, hjust = 1),
      draw_text(labels[sets], x = grid::unit(1, "npc") - inches(0.08), y = heights, hjust = 1),
      draw_text("Rows that lack this combination", x = grid::unit(1, "npc") - inches(0.15), rot = 90),
      draw_text("Missing values", x = 1, y = 0.7, hjust = 1)
    ),
    t = c(2, 3, 3, 3, 3, 2, 4), l = c(5, 5, 2, 3, 4, 4, 2), r = c(5, 5, 2, 3, 4, 4, 3),
    clip = "off", name = paste0("part", 1:7)
  ))
}

md_pattern <- function(masks, sizes, copies, counts, labels) {
  data <- make_placeholder(masks[rep(seq_along(sizes), copies), , drop = FALSE])
  cell <- if (max(dim(masks)) > 20) 0.17 else 0.27
  is_rotated <- max(measure_text(format_count(counts))) > 0.9 * cell
  total <- format_count(sum(counts))
  left <- max(measure_text(format_count(sizes))) + 0.35
  right <- max(measure_text(total), 0.4) + 0.35
  # Each margin exceeds `cell` by more than a pixel, or the outer margin `omi` would be negative.
  top <- max(measure_text(labels) + 0.2, 0.35)
  bottom <- if (is_rotated) max(measure_text(format_count(counts))) + 0.2 else 0.35
  size <- cell * rev(dim(masks))
  new_picture(left + size[1] + right, top + size[2] + bottom, function(viewport) {
    # md.pattern() reserves a cell on each side, and would write the placeholder's counts there.
    device <- grDevices::dev.size()
    corner <- c(left + (device[1] - left - size[1] - right) / 2, device[2] - top - size[2]) - cell
    graphics::par(
      omi = c(corner[2:1], rev(device - corner - size - 2 * cell)), xaxs = "i", yaxs = "i",
      fg = "white", col = "transparent", xpd = NA
    )
    utils::capture.output(drawn <- mice::md.pattern(data))
    drawn <- drawn[-nrow(drawn), -ncol(drawn), drop = FALSE] == 0
    columns <- match(colnames(drawn), names(data))
    key <- function(missing) apply(missing, 1, paste, collapse = "")
    patterns <- match(key(drawn), key(masks[, columns, drop = FALSE]))
    draw_text <- function(x, y, text, ...) {
      at <- function(cells, axis) inches(corner[axis] + cell * (cells + 1))
      grid::grid.text(text, at(x, 1), at(y, 2), gp = grid::gpar(fontsize = FONT_SIZE, col = TEXT_COLOUR), ...)
    }
    across <- seq_along(columns) - 0.5
    down <- rev(seq_along(patterns)) - 0.5
    draw_text(across, length(down) + 0.25, labels[columns], rot = 90, hjust = 0)
    draw_text(-0.25, down, format_count(sizes[patterns]), hjust = 1)
    draw_text(length(across) + 0.25, c(down, -0.5), c(rowSums(drawn), total), hjust = 0)
    if (is_rotated) {
      draw_text(across, -0.25, format_count(counts[columns]), rot = 90, hjust = 1)
    } else {
      draw_text(across, -0.5, format_count(counts[columns]))
    }
  })
}

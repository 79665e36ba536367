# For each package, its version, or why it does not load.
load_packages <- function(packages) {
  sapply(packages, simplify = FALSE, function(package) {
    if (!nzchar(system.file(package = package))) return(list(ok = FALSE, detail = "not installed"))
    tryCatch(
      list(ok = TRUE, detail = unname(getNamespaceVersion(suppressWarnings(loadNamespace(package))))),
      error = function(error) list(ok = FALSE, detail = conditionMessage(error))
    )
  })
}

# Whether plots get readable labels.
can_draw_text <- function() {
  render_png <- function(label) {
    file <- tempfile(fileext = ".png")
    on.exit(unlink(file))
    grDevices::png(file, 100, 100)
    grid::grid.text(label)
    grDevices::dev.off()
    readBin(file, "raw", file.size(file))
  }
  # With no font, every letter is drawn as nothing or as the same box.
  !identical(render_png("i"), render_png("W"))
}

site_name: pybridge_impute
site_description: R's imputers from Python, beside scikit-learn's, in one harness
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            force_inspection: true # Docstrings inherit their parameters as classes are made.
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            docstring_options:
              warnings: false
nav:
  - index.md
  - Analysing a study:
      - tutorial.md
      - exploring.md
      - methods.md
      - mice.md
      - amelia.md
      - repairs.md
      - smcfcs.md
      - inference.md
      - models.md
      - after-the-fit.md
      - questionnaires.md
      - cohorts.md
      - sensitivity.md
      - trials.md
      - bootstrap.md
      - reports.md
      - saving.md
  - Reproducing a paper:
      - audit.md
      - reproducing.md
      - from-r.md
      - differences.md
      - environments.md
      - engines.md
      - cross-checking.md
  - Building a pipeline:
      - pipelines.md
      - comparing.md
      - runs.md
      - extending.md
  - Reference:
      - api.md
      - reference/imputing.md
      - reference/methods.md
      - reference/analysing.md
      - reference/evaluating.md
      - reference/r-and-files.md
      - cli.md
      - files.md
      - runtime.md
      - limits.md
      - benchmarks.md
  - Development:
      - architecture.md
      - algorithms.md
      - formats.md

"""Self-contained HTML reports, with their tables as CSV.

To make `Report.of` accept a new result type, register a function of the result and a title here.
"""

from ..core.result import Imputation
from ..evaluation.comparison.result import Comparison
from ..evaluation.crosscheck.check import CrossCheck
from ..evaluation.resampling.bootstrap import Bootstrap
from ..evaluation.resampling.validation import Validation
from ..evaluation.sensitivity import Sensitivity
from ..inference.describe import Description
from ..inference.fits import Fits
from .analysis import build_description_report
from .builder import build_report
from .comparison import build_comparison_report
from .results import (
    build_bootstrap_report,
    build_cross_check_report,
    build_imputation_report,
    build_validation_report,
)
from .sensitivity import build_sensitivity_report
from .trial import build_analysis_report

build_report.register(Imputation, build_imputation_report)
build_report.register(Fits, build_analysis_report)
build_report.register(Description, build_description_report)
build_report.register(Sensitivity, build_sensitivity_report)
build_report.register(Comparison, build_comparison_report)
build_report.register(CrossCheck, build_cross_check_report)
build_report.register(Validation, build_validation_report)
build_report.register(Bootstrap, build_bootstrap_report)

"""Plots. Each function returns a `Figure`."""

from .contrasts import spline, subgroups
from .estimates import forest
from .figure import Figure
from .heat_maps import column_errors, correlations
from .imputed import bwplot, density, strip, trace, xyplot
from .margins import agreement
from .methods import by_rate, errors
from .missingness import (
    geom_miss_point,
    gg_miss_case,
    gg_miss_fct,
    gg_miss_upset,
    gg_miss_var,
    md_pattern,
    vis_dat,
    vis_miss,
)
from .resampled import bootstrap, calibration
from .survival_curves import survival
from .tipping import tipping_point

__all__ = [
    "Figure",
    "agreement",
    "bootstrap",
    "bwplot",
    "by_rate",
    "calibration",
    "column_errors",
    "correlations",
    "density",
    "errors",
    "forest",
    "geom_miss_point",
    "gg_miss_case",
    "gg_miss_fct",
    "gg_miss_upset",
    "gg_miss_var",
    "md_pattern",
    "spline",
    "strip",
    "subgroups",
    "survival",
    "tipping_point",
    "trace",
    "vis_dat",
    "vis_miss",
    "xyplot",
]

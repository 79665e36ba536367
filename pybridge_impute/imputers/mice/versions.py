"""The behaviours that differ between releases of mice, and the choice of the release to run."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from ...common.notes import Notes
from ...errors import ParameterError, RError, RPackageError, SetupError
from ...r.environments import Packages
from ...r.install import pins
from ...r.install.requirements import parse_requirements, split_version
from ...r.session import get_r_versions

type Version = tuple[int, ...]

PINNED_VERSION = split_version(pins.VERSIONS["mice"])
RELEASES = (*((3, minor, 0) for minor in range(8, 20)), *((3, 20, patch) for patch in range(5)))


@dataclass(frozen=True)
class Behavior:
    """What a version of mice does. Each flag is False in 3.8, and `CHANGES` says when it is set.

    Attributes
    ----------
    matches_by_index : bool
        pmm shuffles and sorts the donors once, instead of adding noise to each distance.
    limits_monotone_predictors : bool
        A single monotone sweep predicts a column only from earlier ones.
    uses_ranger : bool
        rf uses ranger instead of randomForest.
    post_keeps_observed : bool
        ``post`` does not replace the chain's observed values that are in ``where``.
    scores_levels : bool
        pmm matches a factor on its first canonical variate instead of its codes.
    keeps_level_order : bool
        Adding pseudo-cases does not sort the labels of an ordered factor.
    visits_passive_last : bool
        The default visit sequence ends with the passive columns.
    breaks_ties : bool
        pmm draws among tied donors separately for each recipient.
    revised_screening : bool
        ``remove.lindep`` applies ``maxcor`` to both signs, and decomposes again after each removal.
    predicts_complete_columns : bool
        ``quickpred`` selects predictors for complete columns too.
    accepts_factor_clusters : bool
        A cluster can be a factor.
    bootstraps : bool
        polyreg, polr, lda and cart fit each draw to a bootstrap sample.
    augments_single_value : bool
        Pseudo-cases are added even if exactly one value is missing.
    """

    matches_by_index: bool = False
    limits_monotone_predictors: bool = False
    uses_ranger: bool = False
    post_keeps_observed: bool = False
    scores_levels: bool = False
    keeps_level_order: bool = False
    visits_passive_last: bool = False
    breaks_ties: bool = False
    revised_screening: bool = False
    predicts_complete_columns: bool = False
    accepts_factor_clusters: bool = False
    bootstraps: bool = False
    augments_single_value: bool = False


# The flags of `Behavior` that each release sets.
CHANGES: frozendict[Version, tuple[str, ...]] = frozendict(
    {
        (3, 12): ("matches_by_index",),
        (3, 14): ("limits_monotone_predictors", "uses_ranger"),
        (3, 15): ("post_keeps_observed",),
        (3, 17): ("scores_levels",),
        (3, 18): ("keeps_level_order", "visits_passive_last"),
        (3, 20): (
            "breaks_ties",
            "revised_screening",
            "predicts_complete_columns",
            "accepts_factor_clusters",
        ),
        (3, 20, 4): ("bootstraps", "augments_single_value"),
    }
)
# The release that added each argument. An earlier one would ignore it silently.
_FIRST_RELEASES: frozendict[str, Version] = frozendict(
    {
        "ignore": (3, 12),
        "rfPackage": (3, 14),
        "quad.outcome": (3, 14),
        "exclude": (3, 15),
        "quantify": (3, 17),
        "trim": (3, 17),
        "random.effects": (3, 20, 0),
        "bootstrap": (3, 20, 4),
    }
)


@cache
def get_behavior(version: Version) -> Behavior:
    """Return the behaviour of a version."""
    flags = {name: version >= first for first, names in CHANGES.items() for name in names}
    return Behavior(**flags)


def is_built_for_old_r(version: Version) -> bool:
    """Return whether conda-forge's build of a version runs on R 3.5, which samples by rounding."""
    return version < (3, 9)


def parse_version(text: object) -> Version:
    """Return the latest release that starts with the components of `text`, or else those."""
    parts = split_version(str(text))
    return max((release for release in RELEASES if release[: len(parts)] == parts), default=parts)


def format_version(version: Version) -> str:
    """Return the shortest text for which `parse_version` returns `version`, such as "3.13"."""
    is_only_patch = [release for release in RELEASES if release[:2] == version[:2]] == [version]
    return ".".join(map(str, version[:2] if is_only_patch else version))


def check_release(value: object) -> None:
    """Raise unless `value` is None or one of `RELEASES`."""
    is_well_formed = re.fullmatch(r"\d+(\.\d+){1,2}", str(value))
    if value is not None and not (is_well_formed and parse_version(value) in RELEASES):
        raise ParameterError(
            f"mice_version must be a release from '{format_version(RELEASES[0])}' to "
            f"'{format_version(RELEASES[-1])}', as a string; got {value!r}. To run another "
            "version in R, pass one such as r_environment=['mice=3.6.0']."
        )


def check_arguments(version: Version, argument_groups: Iterable[Mapping[str, object]]) -> None:
    """Raise if `version` predates one of the arguments that are not None."""
    for group in argument_groups:
        for name, value in group.items():
            if value is not None and version < _FIRST_RELEASES.get(name, ()):
                raise ParameterError(
                    f"mice {format_version(version)} has no argument {name!r}. Remove it, or set "
                    f"mice_version to '{format_version(_FIRST_RELEASES[name])}' or later."
                )


def query_version(r_environment: Packages | None) -> Version:
    """Return the version of mice in an R environment, or in the default R."""
    return split_version(get_r_versions("mice", r_environment=r_environment)["mice"])


def find_default_version() -> Version:
    """Return the version of mice in the user's own R if that is usable, and else the pinned one."""
    path = os.environ.get("PYBRIDGE_IMPUTE_R")
    return _query_own_version(path) if path else PINNED_VERSION


@cache
def _query_own_version(path: str) -> Version:
    """Query the R that ``PYBRIDGE_IMPUTE_R`` selects. Its `path` is only the cache key."""
    try:
        return query_version(None)
    except SetupError, RPackageError, RError:  # The Python engine needs no R.
        return PINNED_VERSION


def report_followed_version(notes: Notes, version: Version) -> None:
    """Record that the Python engine follows the user's own mice, if it is not the pinned one."""
    if version == PINNED_VERSION:
        return
    source = f"mice {format_version(version)}, the version in the R of PYBRIDGE_IMPUTE_R"
    if version in RELEASES:
        notes.remark(f"The Python engine followed {source}.", code="followed_version")
    else:
        notes.caution(
            f"The Python engine has no record of {source}, so its cells can differ from R's.",
            code="unknown_version",
            advice='Use engine="r", or set mice_version.',
        )


def select_environment(
    version: Version, packages: Iterable[str], r_environment: Packages | None
) -> Packages | None:
    """Return `r_environment` with this version of mice, or else an R with it and `packages`."""
    requirement = f"mice={format_version(version)}"
    if r_environment is not None:
        return [*map(str, parse_requirements(r_environment)), requirement]
    return None if version == find_default_version() else [requirement, *packages]

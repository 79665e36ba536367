"""Serialization of the chains' state in an imputation, and restoration of the specification."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.imputed_table import ImputedTable
from ...core.task import Job, fill_constant_columns
from ...data.arrays import Floats
from ...data.labels import format_as_r
from ...data.scaling import Units
from ...data.table import Table
from ...formula.rendering import quote_label
from .adjustments import has_log_odds_delta
from .diagnostics import MiceRun
from .r_arguments import format_block_formula, format_post
from .spec import MiceSpec
from .versions import parse_version

_NO_SHIFT_IN_MIDS = (
    'stop("A mids cannot hold a delta on the log-odds scale. Use extend in Python.")'
)


# The keys in stored data, and the fields that they hold. The keys must not change. Version 0.2.0
# also stored "rare" and "restarts", for repairs that the corrected draws have replaced.
_STORED_FIELDS = frozendict(
    {
        name: name
        for name in (
            *("methods", "chosen", "defaults", "predictors", "order", "options", "groups"),
            *("constants", "full_rank", "corrected", "analyses", "deferred_deltas", "withheld"),
            *("delta", "post", "formulas", "blots", "ignore", "donors", "use_matcher"),
            *("independent_chains", "extrapolated", "version", "samples_by_rounding"),
            "joint_methods",
        )
    }
)


def _to_builtin(value: Any) -> Any:
    """Return a field of a specification in the container types that storage supports."""
    match value:
        case frozendict():
            return {key: _to_builtin(item) for key, item in value.items()}
        case tuple():
            return list(map(_to_builtin, value))
        case frozenset():
            return set(value)
    return value


def build_state(job: Job, spec: MiceSpec, run: MiceRun, iteration: int) -> dict[str, Any]:
    """Return the state required to continue a run, in this package or in a mids object."""
    setup = {key: _to_builtin(getattr(spec, name)) for key, name in _STORED_FIELDS.items()}
    is_default_where = (spec.where == spec.table.missing).all()
    chains = {
        "setup": setup,
        "where": None if is_default_where else spec.where,
        "units": job.units.changes,
        "bounds": dict(job.bounds),
        "predictive": job.predictive,
        "draws": {j: c for j, c in run.cells.items() if not _is_in_result(job, spec, j, c)},
        "streams": run.chain_states,
    }
    return {"chains": chains, "iteration": iteration} | _build_mids_state(job, spec)


def _is_in_result(job: Job, spec: MiceSpec, j: int, drawn: Floats) -> bool:
    """Return whether a column's draws equal the imputed cells, and so need no second copy."""
    position = job.table.columns[j].position
    is_shifted = j in spec.deferred_deltas or (spec.deferred_deltas and spec.is_passive(j))
    is_changed = position in job.units.changes or position in job.bounds or is_shifted
    is_complete = (spec.where[:, j] == job.wanted[:, j]).all() and np.isfinite(drawn).all()
    return bool(is_complete and not is_changed)


def _build_mids_state(job: Job, spec: MiceSpec) -> dict[str, Any]:
    """Return the parts of a mids that are R code, in the user's names and units."""
    labels, blocks = job.table.labels(range(len(spec.methods))), spec.blocks()
    mids_state: dict[str, Any] = {"visit_sequence": [labels[j] for b in blocks for j in b.columns]}
    if spec.ignore is not None:
        mids_state["ignore"] = spec.ignore
    if not (spec.formulas or spec.delta or spec.post or job.bounds):
        return mids_state
    texts = [format_as_r(label) for label in labels]
    names = [quote_label(text) for text in texts]
    values = [job.units.restore(job.table.values[:, j], c) for j, c in enumerate(job.table.columns)]
    table = job.table.with_values(np.column_stack(values))
    job = replace(job, table=table, units=Units(), notes=deepcopy(job.notes))
    spec = spec.with_changes(table=table, deferred_deltas=frozenset())
    post = {
        text: _NO_SHIFT_IN_MIDS
        if has_log_odds_delta(spec, j)
        else format_post(job, spec, j, names, labelled=True)
        for j, text in enumerate(texts)
    }
    formulas = {
        texts[block.columns[0]]: format_block_formula(job, spec, block, names)
        for block in blocks
        if block.columns[0] in spec.formulas
    }
    return mids_state | {
        "post": {text: code for text, code in post.items() if code},
        "formulas": formulas,
        "calltype": dict.fromkeys(formulas, "formula"),
    }


def restore_spec(imputation: ImputedTable, table: Table) -> MiceSpec:
    """Restore the specification that `build_state` stored, for `table`. It is not validated."""
    chains = imputation.state["chains"]
    table = fill_constant_columns(table, chains["setup"]["constants"])
    where = table.missing.copy(order="F") if chains["where"] is None else chains["where"]
    stored = chains["setup"]
    fields = {name: stored[key] for key, name in _STORED_FIELDS.items() if key in stored}
    # Version 0.2.0 listed rare categories in verbatim runs too, but repaired only with "full_rank".
    if stored["full_rank"]:
        fields.setdefault("corrected", dict.fromkeys(stored.get("rare", ()), 1))
    if version := imputation.provenance.get("versions", {}).get("mice"):
        fields.setdefault("version", parse_version(version))
    return MiceSpec(table=table, where=where, **fields)

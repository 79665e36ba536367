"""Replay of recorded calls: translate each to Python, run it, and compare the results."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

import pybridge_impute as pbi

from ..common.formatting import format_list
from ..common.notes import Note, capture_notes
from ..errors import PybridgeError, SetupError
from ..imputers.mice.methods import is_passive
from ..imputers.mice.versions import PINNED_VERSION, RELEASES, format_version, parse_version
from ..r.install import pins
from .arguments import (
    TRANSLATORS,
    Options,
    TranslationError,
    exclude_columns,
    get_method_settings,
    get_non_null_arguments,
    to_builtin,
    translate_model,
)
from .compare import has_same_cells, has_same_estimates, has_same_pooled_table
from .packages import Installation
from .records import RecordedCall, Recording, to_list
from .translation import Translation

# A call that took longer in R is replayed on the Python engine, if that gives its cells.
_SLOW_CALL_SECONDS = 2


@dataclass(eq=False)
class AuditedCall:
    """A recorded call, and the results of its audit.

    Attributes
    ----------
    source : AuditedCall or None
        The call that produced its input.
    variable, python, result
        Its variable in the translation, the expression, and its value. Empty if there is none.
    reason : str
        Why it has no translation, or why the translation does not count as checked.
    data, method, options
        The arguments of `impute` that give its cells in one call.
    model : dict
        For ``with`` and ``pool``, the arguments of `with_`.
    warnings : list of Note
        The warnings that were raised when the translation ran.
    ignored_columns : list of str
        The text columns that mice ignored, and that `options` thus excludes.
    python_engine : str
        The verdict on the Python engine.
    faults : dict
        Each fault, and its kind.
    """

    call: RecordedCall
    source: AuditedCall | None = None
    variable: str = ""
    python: str = ""
    result: Any = None
    is_reproduced: bool = False
    reason: str = ""
    data: pd.DataFrame | None = None
    method: str = ""
    options: Options = field(default_factory=dict)
    model: Options = field(default_factory=dict)
    warnings: list[Note] = field(default_factory=list)
    ignored_columns: list[str] = field(default_factory=list)
    python_engine: str = ""
    faults: dict[Note, str] = field(default_factory=dict)

    @property
    def imputation(self) -> AuditedCall | None:
        """The recorded imputation that this call is, or that it analyses."""
        if self.call.name in ("with", "pool"):
            return self.source.imputation if self.source else None
        return self

    @property
    def initial_call(self) -> AuditedCall:
        """The call that started the chains which ``mice.mids`` continues, or else this call."""
        return self.source.initial_call if self.source and self.call.name == "mice.mids" else self

    def copy_options(self) -> Options:
        """Return the options with a copy of the random state, which a run advances."""
        state = self.options["random_state"]
        return self.options | {"random_state": state if isinstance(state, int) else state.copy()}

    def build_python_options(self) -> Options:
        """Return a copy of the options with which the Python engine should give the same cells."""
        options = self.copy_options() | {"engine": "python"}
        if self.method != "mice":
            return options
        version = parse_version(self.call.version)
        if version in RELEASES and version != PINNED_VERSION:
            options.pop("r_environment", None)
            options["mice_version"] = format_version(version)
        return options


def _list_text_columns(data: pd.DataFrame) -> list[str]:
    return [str(c) for c, dtype in data.dtypes.items() if dtype.kind == "O" and dtype != "category"]


def replay_calls(
    recording: Recording, translation: Translation, installation: Installation
) -> list[AuditedCall]:
    """Translate and run every call, in the script's order."""
    by_id: dict[str | None, AuditedCall] = {}
    for number, call in enumerate(recording.calls, 1):
        audited = by_id[call.id] = AuditedCall(call, by_id.get(call.source))
        comment = f"Line {call.line} of {call.file!r}: {call.name!r}"
        try:
            with capture_notes() as audited.warnings:
                stem, python = _CallTranslator(
                    audited, number, recording, translation, installation
                ).translate()
                audited.result = translation.run(f"{stem}_{number}", python, comment)
        except SetupError:
            raise
        except Exception as error:  # A failure in one call must not abort the audit.
            is_expected = isinstance(error, TranslationError | PybridgeError)
            audited.reason = " ".join((str(error) if is_expected else repr(error)).split())
            translation.append_line(
                f"# {comment} is not translated: {audited.reason!r}", separate=True
            )
            continue
        audited.variable, audited.python, audited.is_reproduced = (
            f"{stem}_{number}",
            python,
            _has_same_result(audited),
        )
        if not audited.is_reproduced:
            audited.reason = "The translation ran, but did not give the script's result."
            translation.append_line("# This did not give the script's result.")
        if call.name == "pool":
            translation.append_line(f"print({audited.variable})")
    return list(by_id.values())


def _has_same_result(audited: AuditedCall) -> bool:
    if audited.call.name == "with":
        return has_same_estimates(audited.result, audited.call)
    if audited.call.pooled is not None:
        return has_same_pooled_table(audited.result, audited.call.pooled)
    return has_same_cells(audited.result, audited.call)


@dataclass
class _CallTranslator:
    """Translates one call. Each method returns a variable name prefix and a Python expression."""

    audited: AuditedCall
    number: int
    recording: Recording
    translation: Translation
    installation: Installation

    def translate(self) -> tuple[str, str]:
        name = self.audited.call.name
        if "::" in name:
            self.audited.data = self.recording.tables.get(self.audited.call.data or "")
            raise TranslationError(f"There is no translation of {name}.")
        if not self.audited.call.finished:
            raise TranslationError("It did not finish in the script.")
        translators = {
            "mice.mids": self._translate_extend,
            "with": self._translate_with,
            "pool": self._translate_pool,
        }
        return translators.get(name, self._translate_impute)()

    def _format_call(self, function: str, *positional: str, **options: Any) -> str:
        arguments = [*positional, *self.translation.format_arguments(options, self.number)]
        return f"{function}({', '.join(arguments)})"

    def _translate_impute(self) -> tuple[str, str]:
        audited, call = self.audited, self.audited.call
        translate_imputation(audited, self.recording, self.installation)
        if call.random_state is None:
            raise TranslationError("It was saved without a seed, so its cells cannot be repeated.")
        assert call.data is not None and audited.data is not None
        options = audited.options
        is_other_version = call.version != pins.VERSIONS["mice"]
        is_slow = call.is_saved or call.seconds > _SLOW_CALL_SECONDS
        if call.used_python:  # Its pilot run compared the engines.
            audited.python_engine, options = "identical", audited.build_python_options()
        elif audited.method == "mice" and (is_slow or is_other_version):
            with suppress(PybridgeError), capture_notes():
                result = pbi.impute(audited.data, "mice", **audited.build_python_options())
                if has_same_cells(result, call):
                    audited.python_engine, options = "identical", audited.build_python_options()
                elif call.is_saved:  # R would take longer to give the same other cells.
                    options = audited.build_python_options()
        data = self.translation.store_table(call.data, audited.data)
        return "imp", self._format_call("pbi.impute", data, repr(audited.method), **options)

    def _translate_extend(self) -> tuple[str, str]:
        audited, arguments = self.audited, get_non_null_arguments(self.audited.call)
        if "newdata" in arguments:
            raise TranslationError("extend has no option for newdata.")
        if get_method_settings(audited.call) != get_method_settings(audited.initial_call.call):
            raise TranslationError(
                "Its settings, such as donors, are not those of the first call. mice.mids drops "
                "them unless they are repeated, and extend keeps them."
            )
        earlier, maxit = self._get_input_variable(), to_builtin(arguments.get("maxit", 1))
        if audited.source and audited.source.options:
            total = audited.source.options.get("maxit", pbi.Mice.maxit) + maxit
            audited.data, audited.method = audited.source.data, audited.source.method
            audited.options = audited.source.options | {"maxit": total}
        return "imp", self._format_call(f"{earlier}.extend", maxit=maxit)

    def _translate_with(self) -> tuple[str, str]:
        audited = self.audited
        audited.model = translate_model(audited.call.model)
        imputation = self._get_input_variable()
        columns, model = self.translation.get_value(imputation).data.columns, audited.call.model
        variables = (*model["outcomes"], *model["terms"])
        if outside := [name for name in variables if name not in (*columns, ".", "pi")]:
            raise TranslationError(
                f"It uses {format_list(outside)} from outside the imputed table."
            )
        if self.translation.get_value(imputation).details.get("overimputed"):
            raise TranslationError(
                "R analyses draws instead of observed values, which with_ keeps."
            )
        options = {k: v for k, v in audited.model.items() if k not in ("analysis", "model")}
        positional = imputation, repr(audited.model["analysis"]), repr(audited.model["model"])
        return "fits", self._format_call("pbi.with_", *positional, **options)

    def _translate_pool(self) -> tuple[str, str]:
        audited, arguments = self.audited, get_non_null_arguments(self.audited.call)
        if audited.call.pooled is None:
            raise TranslationError("With one imputation, R pools nothing.")
        if "custom.t" in arguments or str(arguments.get("rule", "rubin1987"))[:2] != "ru":
            raise TranslationError("It pools by other rules than Rubin's.")
        if audited.source and audited.source.call.name == "with":
            fits, audited.model = self._get_input_variable(), audited.source.model
        else:
            fits = self._translate_with()[1]
        options = {"dfcom": to_builtin(arguments["dfcom"])} if "dfcom" in arguments else {}
        return "pooled", self._format_call("pbi.pool", fits, **options)

    def _get_input_variable(self) -> str:
        """Return the variable that holds the call's first argument."""
        source, mids = self.audited.source, self.audited.call.mids
        if mids is not None:
            return self.translation.store_mids(self.recording.directory / mids)
        if source is None:
            raise TranslationError("Its models could not be traced to an imputation.")
        if not source.variable:
            raise TranslationError(
                f"It depends on line {source.call.line}, which is not translated."
            )
        return source.variable


def translate_imputation(
    audited: AuditedCall, recording: Recording, installation: Installation
) -> None:
    """Set the `data`, `method` and `options` of an imputation call."""
    call = audited.call
    data = recording.tables.get(call.data or "")
    if data is None or not data.columns.is_unique:
        raise TranslationError("Its data is not a table of atomic columns with distinct names.")
    audited.data, (audited.method, make_options) = data, TRANSLATORS[call.name]
    options = make_options(call, data)
    if call.name == "mice" and installation.environment and call.version != pins.VERSIONS["mice"]:
        options["r_environment"] = list(installation.environment)
    has_matcher_option = audited.method == "mice" and parse_version(call.version) >= (3, 12)
    if has_matcher_option and "use.matcher" in installation.old_defaults:
        options.setdefault("use_matcher", True)
    text_columns = _list_text_columns(data)
    if text_columns and audited.method == "mice" and _ignores_text(options, text_columns):
        options |= exclude_columns(options, text_columns)
        audited.ignored_columns = text_columns
    elif text_columns:
        options["strings_as_factors"] = False
    # Reruns need only the options, even if the random state cannot be restored.
    audited.options = options | {"verbatim": True, "random_state": 1}
    if call.random_state is not None:
        audited.options["random_state"] = _restore_random_state(call)


def _ignores_text(options: Options, text_columns: list[str]) -> bool:
    """Return whether mice sets the text columns aside as constants, and no formula reads them."""
    methods = to_list(options.get("method"))
    code = " ".join([*filter(is_passive, methods), *options.get("post", {}).values()])
    variables = re.findall(r"`[^`]+`|[\w.]+", code)
    return not (
        options.get("r_args", {}).keys() & {"allow.na", "remove.constant"}
        or options.keys() & {"blocks", "formulas", "where"}
        or any(name.strip("`") in text_columns for name in variables)
    )


def _restore_random_state(call: RecordedCall) -> int | pbi.RStream:
    """Return the seed if it produces the call's random state, or else a stream in that state."""
    state = np.asarray(call.random_state)
    for stream in (pbi.RStream(call.seed), pbi.RStream(call.seed, "rounding")):
        if state[0] == stream.state[0]:
            stream.state[:] = state
            is_default_stream = stream.is_unused and stream.sample_kind == "rejection"
            return stream.seed if is_default_stream else stream
    raise TranslationError("The script chose a random number generator other than R's default.")

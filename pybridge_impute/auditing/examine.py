"""The `audit` function: run the scripts, replay and rerun their calls, and build the result."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from ..common.checks import add_keyword_suggestions, check_flags, check_number
from ..common.progress import show_progress
from ..common.provenance import build_provenance
from ..common.scratch import create_scratch
from ..errors import ParameterError
from ..r.environments import Packages
from ..r.session import get_r_versions
from .budget import TimeBudget
from .engines import check_engines
from .faults import find_analysis_faults, find_imputation_faults
from .narrative import build_repository_notes
from .packages import select_installation
from .process import start_session
from .records import read_exit_event, read_recording
from .replay import replay_calls
from .repository import list_paths, open_repository
from .reruns import Reruns
from .result import Audit, build_audit, check_output_directory
from .substitutes import impute_slow_call
from .translation import Translation

type FilePath = str | os.PathLike[str]


@add_keyword_suggestions
def audit(
    script: FilePath,
    output: FilePath | None = None,
    *,
    data: FilePath | Sequence[FilePath] = (),
    root: FilePath | None = None,
    arguments: Sequence[str] = (),
    r_environment: Packages | None = None,
    old_r: bool = False,
    timeout: float = 3600,
    budget: float = 300,
) -> Audit:
    """Run an R script or repository, and check whether its conclusions depend on its imputations.

    The code runs with your permissions and is not sandboxed. It runs in a temporary copy of its
    directory, which guards against accidents but not malicious code. Audit only code that you
    trust.

    Parameters
    ----------
    script : path
        An R script, an R Markdown or Quarto document, or a directory of them.
    output : path, optional
        The directory for ``report.html``, ``conclusions.csv`` and the other files.
    data : path or list of paths, optional
        Files or directories that the script reads from paths that do not exist here. They are
        matched by name.
    root : path, optional
        The directory to copy. By default, the nearest that has an .Rproj file, .here or .git.
    arguments : list of str, optional
        The command-line arguments of the scripts.
    r_environment : REnvironment, list of str or path, optional
        The R in which to run. By default, one that has the scripts' packages is found or created.
    old_r : bool, default False
        Sample as R did before 3.6, read text as factors as before 4.0, and match as mice did
        before 3.12.
    timeout : float, default 3600
        Seconds after which the scripts are stopped, and again the reruns. What ran is audited.
    budget : float, default 300
        About how many seconds to spend at most on reruns and cross-checks. Unless it is 0, each
        model gets at least five other imputations. A term that needs more is then not checked.

    Returns
    -------
    Audit

    Examples
    --------
    >>> from pathlib import Path
    >>> import pybridge_impute as pbi
    >>> _ = Path("analysis.R").write_text("filled <- VIM::kNN(airquality, k = 3)")
    >>> pbi.audit("analysis.R").calls[["line", "function", "same_cells"]].values.tolist()
    [[1, 'kNN', True]]
    """
    check_flags(old_r=old_r)
    check_number("timeout", timeout, 0.001, 1e7)
    check_number("budget", budget, 0, 1e7)
    if isinstance(arguments, str) or not all(isinstance(item, str) for item in arguments):
        raise ParameterError(f"arguments must be a list of strings; got {arguments!r}.")
    if output is not None:
        check_output_directory(_to_absolute_path(output))
    path = _to_absolute_path(script)
    repository = open_repository(path, None if root is None else _to_absolute_path(root).resolve())
    data_paths = map(_to_absolute_path, [data] if isinstance(data, str | os.PathLike) else data)
    supplied = {data_path: list_paths(data_path) for data_path in data_paths}
    installation = select_installation(repository, r_environment, old_r=old_r)

    with (
        create_scratch("pybridge-audit-") as scratch,
        start_session(
            repository,
            installation,
            scratch,
            data=supplied,
            arguments=arguments,
            timeout=timeout,
            budget=budget,
        ) as session,
    ):
        deadline = time.time() + timeout
        with show_progress("Running the scripts"):
            session.serve_requests(
                lambda name: impute_slow_call(session.records / name, installation, deadline),
                deadline,
            )
            recording = read_recording(session.records, "record")
            if session.exit_message:
                event = read_exit_event(session.records, session.exit_message, path.name)
                recording.events.append(event)
        translation = Translation(scratch.path / "translation")
        with show_progress("Reproducing their calls"):
            calls = replay_calls(recording, translation, installation)
            check_engines(calls, TimeBudget(budget / 6))
            find_imputation_faults(calls, recording.models, runs_pilots=budget > 0)
        files = translation.collect_files()
        with show_progress("Rerunning their models"):
            models = Reruns(session, recording, calls, timeout).check_models(budget * 2 / 3)
    find_analysis_faults(calls, models)

    options = {"script": path.name, "old_r": old_r, "timeout": timeout, "budget": budget}
    packages = {"mice": "mice", "kNN": "VIM", "missForest": "missForest"}
    used_packages = sorted({packages[c.name] for c in recording.calls if c.name in packages})
    versions = get_r_versions(*used_packages, r_environment=installation.environment)
    record = build_provenance("audit", options, r_versions=versions)
    notes = [*build_repository_notes(repository, path), *installation.notes]
    result = build_audit(path.name, recording, calls, models, files, record, notes)
    if output is not None:
        result.save(output)
    return result


def _to_absolute_path(user_path: FilePath) -> Path:
    """Return an absolute path. A symbolic link keeps its name and directory."""
    path = Path(user_path).expanduser().absolute()
    return path.parent.resolve() / path.name

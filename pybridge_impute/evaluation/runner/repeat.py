"""The public interface to the runner, for a user's own simulations."""

from collections.abc import Callable, Iterable
from typing import Any

from ...common.checks import add_keyword_suggestions, check_count
from ...errors import DataError, ParameterError, warn
from ...native.stream import MAX_SEED, Seed
from .checkpoint import OutputDirectory
from .run import MAX_TASKS, generate_task_seeds, resolve_run_seed, run_tasks


@add_keyword_suggestions
def repeat[Value](
    function: Callable[[int], Value],
    repeats: int | Iterable[int],
    *,
    random_state: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    output: OutputDirectory | None = None,
) -> list[Value]:
    """Call a function once for each of many seeds, in parallel and resumably.

    Parameters
    ----------
    function : callable
        ``function(seed)``, which takes all its randomness from that integer. With `output` it must
        return None, numbers, text, numeric arrays, or lists, tuples and dicts of those.
    repeats : int or list of int
        The number of seeds to draw, or the seeds themselves.
    random_state : int, optional
        The source of the drawn seeds. A larger `repeats` extends the same sequence.
    n_jobs, progress, output
        The worker count, whether to show progress, and a directory from which the run can resume.

    Returns
    -------
    list
        The function's values, in the order of the seeds. Its warnings are issued once, at the end.

    Raises
    ------
    DataError
        At the end, if any call failed, because the successful calls may be a biased sample.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> def ozone(seed):
    ...     return pbi.impute(air, "hot_deck", random_state=seed).complete().Ozone.mean()
    >>> len(pbi.repeat(ozone, 10, random_state=1))
    10
    """
    if not callable(function):
        raise ParameterError(f"function must be a function of a seed; got {function!r}.")
    if isinstance(repeats, Iterable):
        if random_state is not None:
            raise ParameterError(
                f"random_state must be None if repeats is a list of seeds; got {random_state!r}."
            )
        seed, seeds = None, list(repeats)
        for task_seed in seeds:
            check_count("Each seed in repeats", task_seed, -MAX_SEED, MAX_SEED)
    else:
        check_count("repeats", repeats, 1, MAX_TASKS)
        seed = resolve_run_seed(random_state, output)
        seeds = generate_task_seeds(seed, repeats)
    run = run_tasks(
        _call_with_seed,
        map(int, seeds),
        shared=function,
        n_jobs=n_jobs,
        progress=progress,
        output=output,
        name="repeat",
        settings={"seed": seed, "repeats": len(seeds)},
        inputs={"function": function},
        label="Repeating",
    )
    if failures := run.failures:
        index, message = next(iter(failures.items()))
        raise DataError(
            f"{len(failures):,} of {len(seeds):,} repeats failed. The first, with seed "
            f"{seeds[index]}: {message}"
        )
    if notes := run.notes("repeats"):
        warn("\n".join(notes))
    return run.values


def _call_with_seed(function: Callable[[int], Any], seed: int) -> Any:
    return function(seed)

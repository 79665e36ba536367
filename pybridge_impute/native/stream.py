"""R's default random number generator as a Python object, and conversion from ``random_state``."""

import copy
import math
import secrets
from numbers import Integral, Real
from typing import Literal

import numpy as np

from .._pickles import new
from ..common.formatting import format_suggestion
from ..data.arrays import Floats, Ints
from ..errors import ParameterError
from .state import REJECTION, ROUNDING, WORD_COUNT, State
lazy from . import draws  # Imports numba.

SampleKind = Literal["rejection", "rounding"]

MAX_SEED = 2**31 - 1

_KIND_CODES = frozendict(rejection=REJECTION, rounding=ROUNDING)
_MAX_POPULATION = 4_500_000_000_000_000
# R fills the state from x -> 69069 x + 1 (mod 2^32), after discarding 51 steps.
# k steps take x to 69069^k x + (1 + 69069 + ... + 69069^(k - 1)).
_POWERS = np.cumprod(np.r_[1, np.full(51 + WORD_COUNT, 69069)], dtype=np.uint32)
_MULTIPLIERS = _POWERS[-WORD_COUNT:]
_INCREMENTS = np.cumsum(_POWERS[:-1], dtype=np.uint32)[-WORD_COUNT:]

type Seed = int | RStream | np.random.RandomState | np.random.Generator | None


def _validate_integer(name: str, value: object, low: int, high: int = _MAX_POPULATION) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ParameterError(f"{name} must be an integer from {low} to {high}, not {value!r}.")
    return int(value)


def _validate_positive(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ParameterError(f"{name} must be a positive, finite number, not {value!r}.")
    return float(value)


class RStream:
    """The random numbers that R gives after ``set.seed(seed)``.

    Passed as `random_state`, a stream keeps its state across calls and engines, as in an R script
    that calls ``set.seed`` once. It is not thread-safe.

    Parameters
    ----------
    seed : int
        A seed in R's integer range.
    sample_kind : {"rejection", "rounding"}, default="rejection"
        R's ``sample.kind``. "rounding" is the sampler of R before 3.6.0.

    Attributes
    ----------
    seed : int
        The seed that the stream started from.
    state : ndarray of 626 int32
        R's ``.Random.seed``. Every draw advances it in place.

    Examples
    --------
    >>> RStream(123).sample(10, 3) + 1
    array([ 3, 10,  2])
    """

    def __init__(self, seed: int, sample_kind: SampleKind = "rejection") -> None:
        self.seed = _validate_integer("The seed", seed, -MAX_SEED, MAX_SEED)
        if not isinstance(sample_kind, str) or sample_kind not in _KIND_CODES:
            raise ParameterError(
                f"Unknown sample_kind {sample_kind!r}. "
                f"{format_suggestion(sample_kind, _KIND_CODES)}"
            )
        self.state: State = np.empty(2 + WORD_COUNT, dtype=np.int32)
        self.state[:2] = _KIND_CODES[sample_kind], WORD_COUNT
        self.state[2:] = (_MULTIPLIERS * np.uint32(self.seed % 2**32) + _INCREMENTS).view(np.int32)

    @property
    def sample_kind(self) -> SampleKind:
        """The algorithm that `sample` uses: "rejection" or "rounding"."""
        return "rounding" if self.state[0] == ROUNDING else "rejection"

    def __repr__(self) -> str:
        kind = "" if self.sample_kind == "rejection" else f", sample_kind={self.sample_kind!r}"
        return f"RStream({self.seed}{kind})"

    def __reduce__(self) -> tuple[object, ...]:
        return new, ("RStream",), vars(self)

    def __setstate__(self, attributes: dict[str, object]) -> None:
        # A copy owns a writable state, even if it was shallow or loaded from a memory map.
        self.__dict__.update(attributes)
        self.state = np.array(self.state)

    @property
    def is_unused(self) -> bool:
        """Whether the state is still the one that ``set.seed(seed)`` produces."""
        return bool((self.state == RStream(self.seed, self.sample_kind).state).all())

    def record(self) -> dict[str, object]:
        """Return the provenance fields needed to reproduce the next draws."""
        state = {} if self.is_unused else {"stream_state": self.state.tolist()}
        return {"seed": self.seed, "sample_kind": self.sample_kind} | state

    def copy(self) -> RStream:
        """Return an independent stream with the same state."""
        return copy.copy(self)

    def uniform(self, size: int = 1) -> Floats:
        """Draw as ``runif(size)``."""
        return draws.draw_uniforms(self.state, _validate_integer("size", size, 0))

    def normal(self, size: int = 1) -> Floats:
        """Draw as ``rnorm(size)``."""
        return draws.draw_normals(self.state, _validate_integer("size", size, 0))

    def gamma(self, shape: float, size: int = 1) -> Floats:
        """Draw as ``rgamma(size, shape)``."""
        return draws.draw_gammas(
            self.state, _validate_positive("shape", shape), _validate_integer("size", size, 0)
        )

    def chisquare(self, df: float, size: int = 1) -> Floats:
        """Draw as ``rchisq(size, df)``."""
        return 2 * self.gamma(_validate_positive("df", df) / 2, size)

    def sample(self, n: int, size: int | None = None, replace: bool = False) -> Ints:
        """Draw indices from 0, as ``sample.int(n, size, replace) - 1``.

        With no `size`, draw `n` of them.
        """
        n = _validate_integer("n", n, 0)
        max_size = _MAX_POPULATION if replace and n else n
        size = n if size is None else _validate_integer("size", size, 0, max_size)
        if replace:
            return draws.draw_indices(self.state, n, size)
        if n <= 10**7 or size > n / 2:
            return draws.draw_distinct_indices(self.state, n, size)
        # For a small sample from a large population, R draws with replacement and skips duplicates.
        distinct: dict[int, None] = {}
        while len(distinct) < size:
            distinct |= dict.fromkeys(
                draws.draw_indices(self.state, n, size - len(distinct)).tolist()
            )
        return np.fromiter(distinct, np.intp, size)


def as_stream(random_state: Seed) -> RStream:
    """Convert `random_state` to an RStream, drawing a seed if it is None or a numpy generator."""
    if isinstance(random_state, RStream):
        return random_state
    if random_state is None:
        return RStream(secrets.randbelow(MAX_SEED))
    if isinstance(random_state, np.random.RandomState):
        return RStream(int(random_state.randint(MAX_SEED)))
    if isinstance(random_state, np.random.Generator):
        return RStream(int(random_state.integers(MAX_SEED)))
    return RStream(random_state)


def derive_seed(stream: RStream) -> int:
    """Return a seed for another generator: ``stream.seed`` if unused, else a hash of the state."""
    if stream.is_unused:
        return stream.seed % 2**32
    return int(np.random.SeedSequence(stream.state.view(np.uint32)).generate_state(1)[0])

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import evaluate_rscript

from pybridge_impute.errors import ParameterError
from pybridge_impute.native import draws
from pybridge_impute.native.stream import RStream

SEEDS = [0, 123, -7, 2**31 - 1, -(2**31 - 1)]
KINDS = ["rejection", "rounding"]
# Each line continues the same stream, so one extra draw fails all later lines.
SCRIPT = {
    "runif(700)": lambda s: s.uniform(700),
    "rnorm(20000)": lambda s: s.normal(20000),
    **{
        f"rgamma(30000, {shape})": lambda s, shape=shape: s.gamma(shape, 30000)
        for shape in (0.05, 0.5, 1, 1.5, 3.7, 13, 13.5, 4000)
    },
    "rchisq(1000, 7)": lambda s: s.chisquare(7, 1000),
    **{
        f"sample.int({n}) - 1": lambda s, n=n: s.sample(n)
        for n in (0, 1, 2, 3, 1024, 1025, 32768, 32769, 70000)
    },
    **{
        f"sample.int({n}, 900, TRUE) - 1": lambda s, n=n: s.sample(n, 900, replace=True)
        for n in (1, 5, 2**15, 2**16, 2**31 - 1, 2**31, 2**31 + 1, 2**32 + 1, 2**48 + 5)
    },
    **{
        f"sample.int({n}, {size}) - 1": lambda s, n=n, size=size: s.sample(n, size)
        for n, size in ((50, 7), (10**7, 20), (10**7 + 1, 20000), (2**40, 20))
    },
}


@pytest.fixture(scope="module")
def from_r():
    tails = ", ".join(f"tail({line}, 40)" for line in SCRIPT)
    return evaluate_rscript(f"""
        result <- lapply(c(rejection = "Rejection", rounding = "Rounding"), function(kind)
          lapply(c({", ".join(map(str, SEEDS))}), function(seed) {{
            suppressWarnings(set.seed(seed, sample.kind = kind))
            list(start = .Random.seed, draws = list({tails}), end = .Random.seed)
          }}))
    """)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", SEEDS)
def test_stream_matches_r_draws_and_state(from_r, kind, seed):
    expected, stream = from_r[kind][SEEDS.index(seed)], RStream(seed, kind)
    assert stream.state.tolist() == expected["start"]
    for (line, draw), values in zip(SCRIPT.items(), expected["draws"], strict=True):
        np.testing.assert_allclose(draw(stream)[-40:], values, rtol=1e-15, err_msg=line)
    assert stream.state.tolist() == expected["end"]


@given(st.integers(1, 2**34), st.integers(0, 1500), st.sampled_from(KINDS))
def test_stream_batch_indices_match_single_draws(n, size, kind):
    bulk, single = RStream(size, kind), RStream(size, kind)
    sequential = [draws.draw_index(single.state, n) for _ in range(size)]
    assert bulk.sample(n, size, replace=True).tolist() == sequential
    assert np.array_equal(bulk.state, single.state)


@pytest.mark.parametrize(
    "clone", [RStream.copy, copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_stream_copy_is_independent(clone):
    stream = RStream(5, "rounding")
    stream.normal(3)
    duplicate = clone(stream)
    assert duplicate.sample(99).tolist() == stream.sample(99).tolist()
    assert repr(duplicate) == "RStream(5, sample_kind='rounding')"


def test_stream_is_determined_by_state():
    stream, other = RStream(1), RStream(2, "rounding")
    stream.state[:] = other.state
    assert stream.sample_kind == "rounding"
    assert stream.sample(50).tolist() == other.sample(50).tolist()


@pytest.mark.parametrize(
    "call",
    [
        *(lambda seed=seed: RStream(seed) for seed in (2**31, -(2**31), 1.0, True, None, "1")),
        lambda: RStream(1, "Rounding"),
        lambda: RStream(1).sample(3, 4),
        lambda: RStream(1).sample(0, 1, replace=True),
        lambda: RStream(1).uniform(-1),
        lambda: RStream(1).gamma(0),
        lambda: RStream(1).chisquare(np.nan),
    ],
)
def test_stream_rejects_invalid_arguments(call):
    with pytest.raises(ParameterError):
        call()


def test_stream_constructor_does_not_import_numba():
    code = (
        "import sys; from pybridge_impute.native.stream import RStream;"
        "import pybridge_impute.native.mice.spec; RStream(1).copy(); print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"

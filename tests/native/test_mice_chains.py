"""The chains against live R, on synthetic tables."""

import _thread
import threading
from dataclasses import asdict, dataclass, field

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells, to_cells

import pybridge_impute as pbi
from pybridge_impute.data.encode import encode_column
from pybridge_impute.data.table import Table
from pybridge_impute.errors import DataError
from pybridge_impute.imputers.mice.methods import METHODS
from pybridge_impute.native.mice.chains import run_chains
from pybridge_impute.native.mice.methods import IMPUTERS
from pybridge_impute.native.mice.spec import Settings, Visit
from pybridge_impute.native.stream import RStream

REFERENCE_MICE = """
result <- lapply(cases, function(case) {
  suppressWarnings(set.seed(case$seed, sample.kind = case$sampler))
  blocks <- setNames(as.list(names(case$data)[case$targets]), paste0("b", seq_along(case$targets)))
  dimnames(case$predictors) <- list(names(blocks), names(case$data))
  s <- case$settings
  imp <- try(suppressWarnings(mice::mice(
    case$data, m = case$m, maxit = case$maxit, method = unlist(case$methods), blocks = blocks,
    predictorMatrix = case$predictors, where = case$where, printFlag = FALSE,
    remove.collinear = FALSE, remove.constant = FALSE, donors = s$donors, ridge = s$ridge,
    matchtype = s$matchtype, eps = s$eps, maxcor = s$maxcor, use.matcher = s$use_matcher
  )), silent = TRUE)
  if (inherits(imp, "try-error")) return(list(error = as.character(imp)))
  cells <- Map(function(draws, column) lapply(unname(draws), function(x)
    if (is.factor(column)) match(as.character(x), levels(column)) - 1 else as.numeric(x)
  ), imp$imp, case$data)
  list(
    cells = unname(cells), mean = c(imp$chainMean), variance = c(imp$chainVar),
    events = as.list(imp$loggedEvents), state = .Random.seed
  )
})
"""


@dataclass
class Case:
    frame: pd.DataFrame
    method: str | dict = "pmm"
    settings: Settings = field(default_factory=Settings)
    visits: list | None = None
    where: np.ndarray | None = None
    sampler: str = "rejection"
    m: int = 2
    maxit: int = 2
    seed: int = 1

    def __post_init__(self):
        encoded = [encode_column(self.frame[name], j) for j, name in enumerate(self.frame)]
        values, columns = zip(*encoded, strict=True)
        self.table = Table(np.array(values).T, columns)
        if self.where is None:
            self.where = self.table.missing
        if self.visits is None:
            self.visits = [
                Visit(j, self.get_method(name), tuple(set(range(len(columns))) - {j}))
                for j, name in enumerate(self.frame)
                if self.where[:, j].any()
            ]

    def get_method(self, name):
        return self.method if isinstance(self.method, str) else self.method.get(name, "pmm")

    def run(self):
        stream = RStream(self.seed, self.sampler)
        job = self.table, self.visits, self.where, self.m, self.maxit, self.settings, stream
        return run_chains(*job), stream

    def to_r_arguments(self):
        columns = np.arange(self.frame.shape[1])
        return {
            "data": self.table,
            "targets": np.array([visit.target + 1 for visit in self.visits]),
            "methods": [visit.method for visit in self.visits],
            "predictors": np.array([np.isin(columns, v.predictors) for v in self.visits], float),
            "where": self.where,
            "settings": asdict(self.settings),
            "sampler": self.sampler.title(),
        } | {name: getattr(self, name) for name in ("m", "maxit", "seed")}


X = make_correlated_table(120, 5)
NUMBERS, MIXED = mask_cells(X), mask_cells(make_mixed_table(200))
BINARY = {"smoker": "logreg", "sex": "logreg"}
CLASSES = BINARY | {"region": "polyreg", "stage": "polr"}
NOISE = np.random.default_rng(5).normal(size=(6, 120))
SCREENED = mask_cells(
    X.assign(
        tiny=NOISE[0] * 0.005,
        twin=X.x0 + 0.02 * NOISE[1],
        opposite=-X.x1 + 0.05 * NOISE[2],
        total=X.x2 + 2 * X.x3 + 0.005 * NOISE[3],
        constant=1.0,
    ),
    columns=["x0", "x1", "x4", "tiny"],
)
UNUSED = MIXED.assign(
    region=MIXED.region.cat.set_categories(["west", "none", "East", "north"]),
    stage=MIXED.stage.cat.set_categories(["low", "mid", "high", "top", "never"]),
)
UNSCALED = make_correlated_table(300, 12).pipe(
    lambda x: (x * np.geomspace(1, 300, 12) + 50).assign(
        x0=1.0, grade=pd.qcut(x.x0, 7, list("abcdefg"))
    )
)
# The upper half is separated so sharply that the other classes start with a probability of 0.
STEEP = make_correlated_table(600, 2).pipe(
    lambda x: x.assign(x0=x.x0**3, grade=pd.qcut(x.x0 + 0.05 * x.x1, 4, list("abcd")))
)
ODD_CELLS = NUMBERS.isna().to_numpy() ^ (np.random.default_rng(3).random(X.shape) < 0.1)


def generate_case(seed):
    # Five continuous columns keep predictions apart, so that rounding decides no draw.
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(60, 300))
    others = make_mixed_table(rows, seed=seed).sample(rng.integers(1, 8), axis=1, random_state=rng)
    frame = make_correlated_table(rows, 5, seed=seed + 100).join(others)
    frame = frame.sample(frac=1, axis=1, random_state=rng)
    methods = {f"x{j}": str(rng.choice(["pmm", "norm", "norm.nob"])) for j in range(5)}
    methods |= {name: str(rng.choice(["pmm", "logreg", "sample"])) for name in BINARY}
    return Case(mask_cells(frame, rng.uniform(0.05, 0.3), seed=seed), methods, seed=seed)


EXACT = {
    **{f"generated {seed}": generate_case(seed) for seed in range(20)},
    **{
        method: Case(NUMBERS, method)
        for method in ("pmm", "norm", "norm.nob", "norm.predict", "mean", "sample")
    },
    "rounding": Case(MIXED, BINARY, sampler="rounding"),
    "matchtype 0": Case(NUMBERS, settings=Settings(matchtype=0, donors=1)),
    "matchtype 2": Case(NUMBERS, settings=Settings(matchtype=2, donors=500)),
    "matcher": Case(NUMBERS, settings=Settings(use_matcher=True)),
    "no iterations": Case(MIXED, maxit=0),
    "many rows": Case(mask_cells(make_correlated_table(40_000, 2)), m=1, maxit=1),
    "mostly missing": Case(mask_cells(make_correlated_table(300, 3), 0.85)),
    "skewed": Case(np.exp(3 * mask_cells(make_correlated_table(1500, 3)))),
    "far from zero": Case(NUMBERS + 2000, "norm"),
    "ridge": Case(NUMBERS.assign(x0=NUMBERS.x0 + 30_000), "norm"),
    **{
        f"pmm on factors {s}": Case(mask_cells(make_mixed_table(150, seed=s)), seed=s)
        for s in range(4)
    },
    "sample on factors": Case(MIXED, "sample"),
    "logreg": Case(MIXED, BINARY),
    "logreg on levels out of order": Case(
        MIXED.assign(sex=pd.Categorical(MIXED.sex, ["male", "female"])), BINARY
    ),
    "logreg on zeros and ones": Case(MIXED.astype({"smoker": "Float64"}), BINARY),
    "logreg with one missing value": Case(
        make_mixed_table(80).assign(sex=lambda f: f.sex.mask(f.index == 7)), BINARY
    ),
    "logreg with separation": Case(
        mask_cells(X.assign(sign=np.where(X.x0 > 0, "up", "down")), columns=["sign"]), "logreg"
    ),
    "unused levels": Case(UNUSED.drop(columns="stage"), BINARY),
    "tied predictions": Case(
        mask_cells(make_mixed_table(200)[["weight", "sex", "region"]], columns=["weight"])
    ),
    "no predictors": Case(
        MIXED, visits=[Visit(0, "norm", ()), Visit(1, "pmm", ()), Visit(4, "logreg", ())]
    ),
    "screening": Case(SCREENED),
    "several redundant": Case(
        mask_cells(
            X.assign(
                **{
                    f"y{j}": X[f"x{j}"] - X.x3 * (j + 2) + 0.004 * (j + 1) * NOISE[j]
                    for j in range(3)
                }
            ),
            columns=["x4"],
        )
    ),
    "screening off": Case(SCREENED.drop(columns="constant"), settings=Settings(eps=0)),
    "maxcor above 1": Case(SCREENED, settings=Settings(maxcor=2)),
    "aliased predictor": Case(
        mask_cells(X.assign(x2=X.x0 - X.x1), columns=["x4"]), "norm", Settings(eps=0)
    ),
    "nearly wide": Case(mask_cells(make_correlated_table(32, 20, correlation=0.96), 0.1), m=1),
    "where": Case(NUMBERS, where=ODD_CELLS),
    "incomplete predictor": Case(
        NUMBERS, visits=[Visit(0, "pmm", (1, 2)), Visit(1, "norm", (0, 3))]
    ),
    "two visits": Case(
        mask_cells(X, columns=["x0", "x1"]),
        visits=[Visit(0, "pmm", (1, 2)), Visit(1, "pmm", (0, 3)), Visit(0, "norm", (4, 3))],
    ),
    **{
        f"defaults {seed}": Case(
            mask_cells(make_mixed_table(150, seed=seed), seed=seed), CLASSES, seed=seed
        )
        for seed in range(3)
    },
    **{
        name: Case(mask_cells(frame, 0.3, columns=[column]), {column: method}, m=3, maxit=1)
        for name, frame, column, method in [
            ("polyreg on ordered", make_mixed_table(400), "stage", "polyreg"),
            ("polyreg on two levels", make_mixed_table(400), "sex", "polyreg"),
            ("polyreg on few rows", make_mixed_table(30), "region", "polyreg"),
            ("polyreg out of iterations", UNSCALED, "grade", "polyreg"),
            ("polr on nominal", make_mixed_table(400), "region", "polr"),
            ("polr on two levels", make_mixed_table(400), "sex", "polr"),
            ("polr on an unused level", UNUSED.dropna(), "stage", "polr"),
            ("polr that cannot start", STEEP, "grade", "polr"),
        ]
    },
    "polr with one missing value": Case(
        make_mixed_table(80).assign(stage=lambda f: f.stage.mask(f.index == 7)),
        CLASSES,
        m=10,
        maxit=1,
    ),
    "crossed factors": Case(
        mask_cells(
            pd.concat(
                [make_mixed_table(700, seed=s).iloc[:, 3:].add_suffix(f"{s}") for s in range(3)],
                axis=1,
            ),
            columns=["sex0", "region0", "stage0"],
        ),
        {f"{name}0": method for name, method in CLASSES.items()},
        m=1,
    ),
}
WIDE = Case(mask_cells(make_correlated_table(32, 42, correlation=0.96), 0.2), m=2, maxit=2)
SINGULAR_CASES = {
    "singular": Case(NUMBERS.assign(x1=NUMBERS.x1 * 1e9)),
    "zero predictor": Case(NUMBERS.assign(x1=0.0), settings=Settings(eps=0)),
}


@pytest.fixture(scope="module")
def from_r():
    cases = EXACT | SINGULAR_CASES | {"wide": WIDE}
    return evaluate_rscript(
        REFERENCE_MICE, cases={name: case.to_r_arguments() for name, case in cases.items()}
    )


def to_floats(values):
    return np.array(values, dtype=float)


@pytest.mark.parametrize("name", EXACT)
def test_chains_match_r_values_statistics_events_and_stream(from_r, name):
    (chains, stream), expected = EXACT[name].run(), from_r[name]
    assert "error" not in expected, expected
    for column, drawn in chains.cells.items():
        np.testing.assert_allclose(
            drawn, to_floats(expected["cells"][column]), rtol=1e-7, atol=1e-7
        )
    for field_name in ("mean", "variance"):
        ours = getattr(chains, field_name).ravel(order="F")
        np.testing.assert_allclose(
            ours, to_floats(expected[field_name] or []), rtol=1e-7, atol=1e-7
        )
    logged = expected["events"] or {"it": [], "im": []}
    steps = [step for step in zip(logged["it"], logged["im"], strict=True) if step[0]]
    assert [event[:2] for event in chains.events] == steps
    assert stream.state.tolist() == expected["state"]


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize(
    ("source", "hidden"),
    [("survival::rotterdam[1:600 * 4, -1]", ["size", "age", "nodes"]), ("mice::boys", [])],
)
def test_verbatim_mice_matches_r_on_clinical_table(source, hidden):
    table = mask_cells(pbi.run_r(source), columns=hidden)
    # The engines sort labels as R does in an English locale, whatever the locale of this R.
    table = table.assign(
        **{
            name: column.cat.rename_categories(list("abcdefgh")[: len(column.cat.categories)])
            for name, column in table.select_dtypes("category").items()
        }
    )
    code = "result <- mice::complete(mice::mice(table, m = 1, maxit = 3, seed = 1, print = FALSE))"
    ours = pbi.impute(table, "mice", m=1, maxit=3, random_state=1, engine="python", verbatim=True)
    assert to_cells(ours.complete()) == evaluate_rscript(code, table=table)


def test_screening_matches_r_predictor_count_on_wide_table(from_r):
    ours = [len(event.what) for event in WIDE.run()[0].events if isinstance(event.what, tuple)]
    rs = [out.count(",") + 1 for out in from_r["wide"]["events"]["out"] if out.startswith("v")]
    assert len(ours) == len(rs)
    # With more columns than rows, rounding selects the eigenvectors of the zero eigenvalues. The
    # chains are then independent samples, as are R's own on two processors.
    standard_error = np.sqrt((np.var(ours) + np.var(rs)) / len(rs))
    assert np.mean(ours) == pytest.approx(np.mean(rs), abs=5 * standard_error)


def test_chains_log_dropped_columns():
    first = EXACT["screening"].run()[0].events[0]
    assert first[:3] == (1, 1, 0)
    assert {"tiny", "twin", "constant"} < set(SCREENED.columns[list(first.what)])


@pytest.mark.parametrize("name", SINGULAR_CASES)
def test_chains_singular_error_names_column(from_r, name):
    assert "singular" in from_r[name]["error"][0]
    with pytest.raises(DataError, match=r"'x0'.*singular"):
        SINGULAR_CASES[name].run()


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (NUMBERS.assign(x0=np.nan), "no observed value"),
        (NUMBERS.assign(x0=NUMBERS.x0.where(X.index == 0)), "too few rows"),
        (NUMBERS.assign(x1=NUMBERS.x1 * 1e200), "too large"),
    ],
)
def test_chains_reject_unfittable_data(frame, cause):
    with pytest.raises(DataError, match=f"'x0'.*{cause}"):
        Case(frame).run()


def test_imputers_cover_listed_methods():
    assert set(IMPUTERS) == {name for name, method in METHODS.items() if method.in_python}


@pytest.mark.parametrize("method", ["logreg", "polyreg", "polr"])
def test_chains_impute_single_observed_category(method):
    answer = pd.Categorical(["yes"] * len(X), ["no", "yes"])
    chains, _ = Case(mask_cells(X.assign(answer=answer), columns=["answer"]), method).run()
    assert set(chains.cells[5].ravel()) == {1}


@pytest.mark.usefixtures("no_garbage_collection")
def test_chains_propagate_keyboard_interrupt():
    case = Case(mask_cells(make_correlated_table(20_000, 3)), maxit=1)
    case.run()
    case.maxit = 10_000
    for _ in range(20):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, _thread.interrupt_main).start()
            case.run()

"""`mice_version`, against each version's own Rscript. All generated tables are synthetic."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_correlated_table, make_mixed_table, mask_cells, run_rscript

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError
from pybridge_impute.imputers.mice import versions
from pybridge_impute.native.mice.matching import match_with_random_ties
from pybridge_impute.native.mice.redundancy import select_like_remove_lindep

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

DATA = mask_cells(make_mixed_table(120).astype({"visits": float})).drop(columns="smoker")
DATA["sex"] = DATA["sex"].astype("category")
OPTIONS = {"m": 2, "maxit": 2, "random_state": 7}
# The R arguments and the parameters of each case. The first has polr on unsorted labels.
CASES = {
    "": {},
    ', method = "pmm"': {"method": "pmm"},
    ', method = "cart"': {"method": "cart"},
}


def encode_tables(tables):
    """Return the stacked tables as R's data.matrix does."""
    stacked = pd.concat(list(tables))
    codes = {name: stacked[name].cat.codes + 1 for name in stacked.select_dtypes("category")}
    return stacked.assign(**codes).to_numpy(float)


def impute_values(data=DATA, **parameters):
    imp = pbi.impute(data, "mice", **OPTIONS | parameters)
    return encode_tables(map(imp.complete, range(imp.m)))


def run_reference_mice(directory, version):
    """Return the values of each of `CASES` from a fresh Rscript that has this version of mice."""
    pbi.run_r("saveRDS(d, path, version = 2)", d=DATA, path=str(directory / "data.rds"))
    lines = [f'stopifnot(startsWith(format(packageVersion("mice")), "{version}."))']
    for index, arguments in enumerate(CASES):
        lines += [
            f'imp <- mice::mice(readRDS("data.rds"), m = 2, maxit = 2, seed = 7{arguments})',
            'stacked <- data.matrix(do.call(rbind, mice::complete(imp, "all")))',
            f'write.csv(stacked, "{index}.csv", row.names = FALSE)',
        ]
    (directory / "plain.R").write_text("\n".join(lines))
    run_rscript(directory / "plain.R", pbi.Mice(mice_version=version).get_r_environment())
    return [pd.read_csv(directory / f"{index}.csv").to_numpy() for index in range(len(CASES))]


def test_mice_version_gives_cells_of_three_versions_on_both_engines(tmp_path):
    default_values = set()
    for version in ("3.8", "3.13", "3.19"):
        references = run_reference_mice(tmp_path, version)
        default_values.add(references[0].tobytes())
        for parameters, expected in zip(CASES.values(), references, strict=True):
            for engine in ("r", "python"):
                actual = impute_values(
                    mice_version=version, engine=engine, verbatim=True, **parameters
                )
                assert actual == pytest.approx(expected, rel=1e-12), (version, engine, parameters)
    assert len(default_values) == 3


def test_mice_version_gives_recorded_cells_of_3_20_4(shared_file):
    recorded = pd.read_csv(shared_file("mice_3_20_4_cells.csv"), dtype=str)
    for (name, method), cells in recorded.groupby(["data", "method"]):
        imp = pbi.impute(
            pbi.load_dataset(name),
            "mice",
            m=2,
            maxit=3,
            method=None if method == "default" else method,
            mice_version="3.20.4",
            engine="python",
            verbatim=True,
            random_state=123,
        )
        for column, rows in cells.groupby("column"):
            actual, expected = imp.imputed(column), rows[["imputation_0", "imputation_1"]]
            dtype = float if pd.api.types.is_numeric_dtype(imp.data[column]) else str
            assert actual.to_numpy(dtype).tolist() == expected.astype(dtype).to_numpy().tolist()


@pytest.mark.parametrize("version", ["3.8", "3.13"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"method": "pmm", "formulas": {"weight": "height * sex"}},
        {"analysis": "weight ~ height * visits", "independent_chains": True},
        {"blocks": [["stage", "region"], ["height"], ["weight", "visits"], ["sex"]]},
    ],
    ids=["formulas", "analysis", "blocks"],
)
def test_corrected_draws_agree_between_engines(version, parameters):
    in_r, in_python = (
        impute_values(mice_version=version, engine=engine, **parameters)
        for engine in ("r", "python")
    )
    assert in_r == pytest.approx(in_python, rel=1e-7)


@pytest.mark.parametrize("engine", ["r", "python"])
def test_extend_keeps_stored_version(tmp_path, engine):
    options = {"mice_version": "3.8", "engine": engine}
    pbi.impute(DATA, "mice", **OPTIONS | options | {"maxit": 1}).save(tmp_path / "first.pbi")
    extended = pbi.load(tmp_path / "first.pbi").extend(1)
    assert (encode_tables(map(extended.complete, range(2))) == impute_values(**options)).all()


def test_to_r_script_runs_in_old_r(tmp_path):
    imp = pbi.impute(DATA, "mice", mice_version="3.8", engine="r", **OPTIONS)
    assert imp.provenance["r_environment"] == ["mice=3.8"]
    script = imp.to_r_script(tmp_path)
    run_rscript(script, ["mice=3.8"])
    written = pd.read_csv(tmp_path / "completed.csv").query("`.imp` == 2")
    assert written["stage"].tolist() == imp.complete(1)["stage"].tolist()


def test_pinned_version_needs_no_environment():
    imp = pbi.impute(DATA, "mice", mice_version="3.19", engine="r", **OPTIONS)
    assert "r_environment" not in imp.provenance


def test_rounding_sampler_does_not_change_callers_stream():
    stream = pbi.RStream(1)
    impute_values(mice_version="3.8", engine="python", random_state=stream)
    assert stream.sample_kind == "rejection"
    assert not stream.is_unused


def test_default_skips_corrections_that_version_makes():
    def impute_stage(version, **parameters):
        data = DATA.assign(weight=DATA.weight.fillna(70))[["weight", "stage"]]
        return impute_values(data, mice_version=version, engine="python", **parameters).tolist()

    assert impute_stage("3.20.4") == impute_stage("3.20.4", verbatim=True)
    assert impute_stage("3.20.3") != impute_stage("3.20.3", verbatim=True)
    without_bootstrap = impute_stage("3.20.4", verbatim=True, r_args={"bootstrap": False})
    assert without_bootstrap == impute_stage("3.20.3", verbatim=True)


def test_default_keeps_negative_predictor_that_3_20_drops():
    complete = make_correlated_table(100, 2, correlation=0.995) * [1, -1]
    data = mask_cells(complete, 0.3, columns=["x0"])
    errors = {}
    for verbatim in (False, True):
        values = impute_values(data, m=1, mice_version="3.20", engine="python", verbatim=verbatim)
        errors[verbatim] = np.abs(values - complete.to_numpy()).mean()
    assert errors[False] < errors[True] / 3


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"mice_version": "3.7"}, "from '3.8' to '3.20.4'"),
        ({"mice_version": 3.20}, "as a string; got 3.2"),
        ({"mice_version": "3"}, "got '3'"),
        ({"mice_version": "3.11", "ignore": DATA.index < 5}, "no argument 'ignore'.*'3.12'"),
        ({"r_args": {"bootstrap": False}}, "mice 3.19 has no argument 'bootstrap'"),
        ({"mice_version": "3.13", "method": "rf"}, "lacks the method 'rf' of mice 3.13"),
    ],
)
def test_mice_version_rejects_unavailable_request(parameters, message):
    with pytest.raises(ParameterError, match=message):
        impute_values(engine="python", **parameters)


@given(st.sampled_from(versions.RELEASES))
def test_format_version_round_trips(release):
    assert versions.parse_version(versions.format_version(release)) == release


@given(st.lists(st.integers(0, 6), min_size=1, max_size=25), st.integers(1, 8), st.integers(0, 99))
def test_match_with_random_ties_draws_from_exactly_the_nearest_donors(keys, pool_size, seed):
    keys, pool_size = np.array(keys, float), min(pool_size, len(keys))
    state, queries = pbi.RStream(seed).state, np.full(3000, 2.3)
    drawn = match_with_random_ties(state, keys, np.arange(len(keys)), queries, pool_size)
    distances = np.abs(keys - 2.3)
    assert set(drawn) == set(np.flatnonzero(distances <= np.sort(distances)[pool_size - 1]))


@given(st.integers(0, 99), st.integers(1, 4))
def test_revised_screening_keeps_a_basis(seed, redundant_count):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40, 4))
    x = rng.permutation(np.hstack([x, x @ rng.normal(size=(4, redundant_count))]), axis=1)
    kept = select_like_remove_lindep(np.corrcoef(x.T), 1e-8, is_revised=True)
    assert len(kept) == np.linalg.matrix_rank(x[:, kept]) == 4

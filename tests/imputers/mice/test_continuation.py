"""More iterations, independent chains, and the note on clusters."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells, to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError
from pybridge_impute.native import threads

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

DATA = mask_cells(make_mixed_table(70).drop(columns=["region", "stage"])).astype(
    {"sex": "category"}
)
NUMBERS = mask_cells(make_correlated_table(60, 4))
ENGINES = pytest.mark.parametrize("engine", ["r", "python"])


def run_mice(data, **parameters):
    return pbi.impute(data, "mice", **{"m": 2, "maxit": 2, "random_state": 4} | parameters)


def list_tables(imp):
    return [to_cells(table) for table in imp]


@ENGINES
@pytest.mark.parametrize(
    "parameters",
    [
        {"donors": 2, "never_impute": "height"},
        {"blocks": [["visits", "weight"], ["sex"]]},
        {"where": np.arange(350).reshape(70, 5) % 3 == 0},
        {"independent_chains": True},
    ],
    ids=["hidden draws", "blocks", "where", "independent"],
)
def test_extend_equals_longer_run(parameters, engine):
    data = (
        DATA.assign(flat=np.where(DATA.index % 9, 2.5, np.nan)) if "donors" in parameters else DATA
    )
    longer = run_mice(data, engine=engine, **parameters)
    start = run_mice(data, engine=engine, maxit=0, **parameters)
    before = list_tables(start)
    extended = start.extend().extend()
    assert list_tables(extended) == list_tables(longer) != before == list_tables(start)
    pd.testing.assert_frame_equal(extended.chain_statistics, longer.chain_statistics)
    assert extended.provenance["parameters"]["maxit"] == 2


@ENGINES
def test_extend_keeps_repairs(engine):
    nested = NUMBERS.assign(
        town=pd.Categorical(NUMBERS.index % 6), county=pd.Categorical(NUMBERS.index % 3)
    )
    longer = run_mice(nested, engine=engine, maxit=3)
    assert any("redundant ones" in note for note in longer.notes)
    assert list_tables(run_mice(nested, engine=engine).extend()) == list_tables(longer)


R_MIDS_ARGUMENTS = {
    "plain": "",
    "squeezed": """method = c("norm", "pmm", "~ I(x0 + x1)", "pmm"), ignore = seq_len(60) < 9,
        post = c("imp[[j]][, i] <- squeeze(imp[[j]][, i], c(-0.5, 1))", "", "", "")""",
    "formulas": "formulas = list(x1 + x0 ~ x2 * x3, x2 ~ x0, x3 ~ log(x1 + 9))",
    "blots": 'blots = list(x0 = list(donors = 1)), visitSequence = "revmonotone"',
}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mids")
    runs = ", ".join(
        f"""{case} = {{
          imp <- mice(d, m = 2, maxit = 1, seed = 3, printFlag = FALSE, {arguments})
          saveRDS(imp, file.path(directory, "{case}.rds"))
          unname(complete(mice.mids(imp, maxit = 2, printFlag = FALSE), "all"))
        }}""".replace(", )", ")")
        for case, arguments in R_MIDS_ARGUMENTS.items()
    )
    return directory, evaluate_rscript(
        f"library(mice); result <- list({runs})", d=NUMBERS, directory=str(directory)
    )


@pytest.mark.parametrize("engine", ["r", "auto"])
@pytest.mark.parametrize("case", R_MIDS_ARGUMENTS)
def test_extend_of_imported_mids_matches_r(case, engine, foreign):
    directory, expected = foreign
    imp = pbi.load(directory / f"{case}.rds").extend(engine=engine).extend(engine=engine)
    for actual, expected_table in zip(imp, expected[case], strict=True):
        np.testing.assert_allclose(actual, pd.DataFrame(expected_table), rtol=1e-9)
    assert imp.chain_statistics.iteration.max() == 3


@pytest.mark.parametrize(
    "change",
    [
        "imp$post[1] <- code",
        'imp$post[1] <- paste("imp[[j]][, i] <-", code)',
        'imp$method[1] <- paste("~", code)',
        'imp$formulas[[1]] <- as.formula(paste("x0 ~", code)); imp$calltype[1] <- "formula"',
    ],
)
def test_extend_rejects_code_in_mids(change, tmp_path):
    code = f"file.create('{(tmp_path / 'ran').as_posix()}')"
    imp = pbi.run_r(f"imp <- mice::mice(d, maxit = 0); {change}; imp", d=NUMBERS, code=code)
    with pytest.raises(ParameterError, match=r"'x0' in this mids is R code.*run_r"):
        imp.extend()
    assert not (tmp_path / "ran").exists()


def test_extend_rejects_result_without_chains():
    imp = run_mice(NUMBERS, engine="python")
    for other in (pbi.impute(NUMBERS, "mean"), imp.assign(total=lambda d: d.x0 + d.x1)):
        with pytest.raises(ParameterError, match="no chains"):
            other.extend()
    with pytest.raises(ParameterError, match="maxit"):
        imp.extend(0)


@pytest.fixture(scope="module")
def separate_runs():
    code = """set.seed(4)
    result <- lapply(sample.int(.Machine$integer.max, 3), function(seed) {
      mice::complete(mice::mice(d, m = 1, maxit = 2, seed = seed, printFlag = FALSE))
    })"""
    return evaluate_rscript(code, d=NUMBERS)


@ENGINES
@pytest.mark.parametrize("workers", [1, 2])
def test_independent_chains_match_separate_r_runs(engine, workers, separate_runs, monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: workers)
    for m in (1, 3):
        imp = run_mice(NUMBERS, m=m, engine=engine, independent_chains=True)
        assert list_tables(imp) == separate_runs[:m]


@pytest.mark.parametrize(
    ("column", "parameters", "is_noted"),
    [
        ("patient_id", {}, True),
        ("School", {}, True),
        ("age", {}, False),
        ("School", {"categorical": "School"}, False),
        ("School", {"not_predictors": "School"}, False),
    ],
)
def test_mice_reports_numeric_cluster(column, parameters, is_noted):
    data = NUMBERS.assign(**{column: NUMBERS.index // 5})
    notes = run_mice(data, engine="python", **parameters).notes
    assert any("identifier that repeats" in note for note in notes) == is_noted


def test_mice_imputes_rare_category_for_row_like_its_only_donor():
    grades = pd.Categorical([None, "rare", *["a", "b", "c"] * 50])
    data = make_correlated_table(152, 3).assign(grade=grades)
    data.iloc[0, :3] = data.iloc[1, :3] = 4.0
    imp = run_mice(data, m=20, engine="python")
    assert (imp.imputed("grade") == "rare").sum().sum() > 3
    assert not any(note.severity == "warning" and "grade" in note.columns for note in imp.notes)

"""Methods of other R packages, against a fresh Rscript. All tables are synthetic."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, mask_cells, run_rscript

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.imputers.mice.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


def make_pupils():
    """Return 6 pupils in each of 3 classes in each of 10 schools."""
    rng, classes = np.random.default_rng(0), np.arange(30).repeat(6)
    x, is_treated = rng.normal(size=180), rng.random(180) < 0.5
    effects = rng.normal(size=10)[classes // 3] + rng.normal(size=30)[classes]
    y = x + 6 * is_treated + effects + rng.normal(size=180)
    columns = {"school": classes // 3 + 1, "room": classes + 1, "x": x, "y": y}
    return pd.DataFrame(columns).assign(
        arm=pd.Categorical(np.where(is_treated, "b", "a")), z=rng.normal(size=180)
    )


DATA = mask_cells(make_pupils(), 0.25, columns=["y"])
WEIGHTS = np.linspace(0.2, 3, len(DATA))
LEVELS = {"levels_id": ["room", "school"]}
OPTIONS = {"m": 2, "maxit": 1, "random_state": 3}
# For each method: the row of R's predictor matrix, R's other arguments, and the parameters.
CASES = {
    "2l.pmm": (
        "c(-2, 0, 3, 0, 1, 0)",
        "blots = list(y = list(donors = 3, match_sampled_pars = FALSE))",
        {
            "predictor_matrix": {"y": {"school": -2, "x": 3, "arm": 1}},
            "blots": {"y": {"donors": 3, "match_sampled_pars": False}},
        },
    ),
    "ml.lmer": (
        "c(0, 0, 1, 0, 0, 1)",
        'levels_id = list(y = c("room", "school")), variables_levels = c(y = ""), model = "pmm", '
        'random_slopes = list(y = list(school = "x"))',
        {
            "predictor_matrix": {"y": ["x", "z"]},
            "blots": {"y": LEVELS | {"model": "pmm", "random_slopes": {"y": {"school": ["x"]}}}},
        },
    ),
    "weighted.pmm": (
        "c(0, 0, 1, 0, 1, 0)",
        "imputationWeights = w",
        {"predictor_matrix": {"y": ["x", "arm"]}, "r_args": {"imputationWeights": WEIGHTS}},
    ),
}


def impute_y(method, data=DATA, **parameters):
    return pbi.impute(data, "mice", method={"y": method}, **OPTIONS | parameters)


@pytest.fixture(scope="module")
def rscript_results():
    impute_y("weighted.pmm")  # Installs miceadds.
    code = """library(miceadds); predictors <- make.predictorMatrix(d)
    result <- list(names = grep("^mice.impute", getNamespaceExports("miceadds"), value = TRUE))"""
    for name, (row, arguments, _) in CASES.items():
        code += f"""
        predictors["y", ] <- {row}
        result[["{name}"]] <- as.matrix(mice(
          d, 2, c("", "", "", "{name}", "", ""), predictors,
          maxit = 1, seed = 3, {arguments})$imp$y)"""
    return evaluate_rscript(code, d=DATA, w=WEIGHTS)


@pytest.mark.parametrize("verbatim", [True, False])
@pytest.mark.parametrize("method", CASES)
def test_miceadds_method_matches_rscript(rscript_results, method, verbatim):
    imp = impute_y(method, verbatim=verbatim, **CASES[method][2])
    assert imp.imputed("y").to_numpy().tolist() == rscript_results[method]
    assert "miceadds" in imp.provenance["versions"]


def test_table_of_methods_names_only_exported_functions(rscript_results):
    listed = {f"mice.impute.{name}" for name in METHODS if METHODS[name].package == "miceadds"}
    assert listed <= set(rscript_results["names"])


def test_ml_lmer_uses_categorical_predictors_and_text_clusters():
    labelled = DATA.assign(school=DATA.school.map("school {:02}".format))
    imp = impute_y("ml.lmer", labelled, blots={"y": LEVELS})
    assert {"ignored_dummies", "cluster_as_predictor"} <= {note.code for note in imp.notes}
    numeric = DATA.assign(arm=(DATA.arm == "b").astype(float))
    options = {"predictor_matrix": {"y": ["x", "arm", "z"]}, "blots": {"y": LEVELS}}
    expected = impute_y("ml.lmer", numeric, verbatim=True, **options).imputed("y")
    assert imp.imputed("y").to_numpy() == pytest.approx(expected.to_numpy())
    uncorrected = impute_y("ml.lmer", verbatim=True, **options).imputed("y")
    assert uncorrected.to_numpy() != pytest.approx(expected.to_numpy())


def test_extension_supports_extend_and_to_r_script(tmp_path):
    parameters = CASES["weighted.pmm"][2]
    impute_y("weighted.pmm", **parameters).save(tmp_path / "first.pbi")
    longer = impute_y("weighted.pmm", **parameters, maxit=2)
    assert pbi.load(tmp_path / "first.pbi").extend(1).imputed("y").equals(longer.imputed("y"))
    run_rscript(longer.to_r_script(tmp_path))
    written = pd.read_csv(tmp_path / "completed.csv").query("`.imp` == 1")
    assert written.y.to_numpy() == pytest.approx(longer.complete().y.to_numpy())


def test_single_level_extension_is_refused_for_mixed_model():
    with pytest.raises(DataError, match="without regard to the clusters"):
        pbi.with_(impute_y("weighted.pmm"), "y ~ x + (1 | school)")


def test_unlisted_method_is_found_among_installed_packages(rscript_results, monkeypatch):
    unlisted = {name: method for name, method in METHODS.items() if method.package == "mice"}
    for module in ("methods", "extensions"):
        monkeypatch.setattr(f"pybridge_impute.imputers.mice.{module}.METHODS", unlisted)
    pbi.imputers.mice.extensions._query_definition.cache_clear()
    imp = impute_y("2l.pmm", **CASES["2l.pmm"][2])
    assert imp.imputed("y").to_numpy().tolist() == rscript_results["2l.pmm"]


def test_only_extension_accepts_further_predictor_codes():
    options = {"predictor_matrix": {"y": {"x": 5}}}
    assert impute_y("weighted.pmm", **options).details["predictor_matrix"].loc["y", "x"] == 5
    with pytest.raises(ParameterError, match="not 5"):
        impute_y("pmm", **options)


@pytest.mark.parametrize(
    ("method", "parameters", "message"),
    [
        ("2l.pnm", {}, "cannot be '2l.pnm'. Did you mean '2l.pmm'"),
        ("polyrg", {"engine": "python"}, r"method 'polyrg' \(Did you mean 'polyreg'"),
        ("weighted.pmm", {"r_args": {"imputationWeight": 1}}, "Did you mean 'imputationWeights'"),
        ("pmm", {"r_args": {"imputationWeights": 1}}, "no option 'imputationWeights'"),
        ("ml.lmer", {}, "needs the cluster identifiers of 'y'"),
        ("ml.lmer", {"blots": {"y": {"levels_id": ["shool"]}}}, "Did you mean 'school'"),
        ("ml.lmer", {"r_args": LEVELS | {"random_slopes": {"school": ["x"]}}}, "by imputed column"),
        ("weighted.pmm", {"r_args": {"interactions": "log(x)"}}, "not R code"),
    ],
)
def test_extension_rejects_bad_request(method, parameters, message):
    with pytest.raises(ParameterError, match=message):
        impute_y(method, **parameters)

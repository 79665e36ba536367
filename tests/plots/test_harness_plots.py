import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from pictures import assert_unclipped
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute import plots
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError
from pybridge_impute.plots.sketch import FigureBuilder

LONG_LABEL = r"_A method, or $\column$, whose name goes on for very much longer than any axis does"


@pytest.fixture
def drawn(monkeypatch):
    """A function that creates a plot, asserts that it is not clipped, and returns its axes."""
    canvases, paint = [], FigureBuilder.draw_with_matplotlib

    def record_canvas(self, title, drawing):
        return paint(self, title, lambda canvas: (canvases.append(canvas), drawing(canvas)))

    def draw_panels(plot, *arguments, **options):
        assert_unclipped(plot(*arguments, **options))
        return canvases[-1].axes

    monkeypatch.setattr(FigureBuilder, "draw_with_matplotlib", record_canvas)
    return draw_panels


@pytest.fixture(scope="module")
def labelled():
    data = make_correlated_table(120, 4).rename(columns={"x0": LONG_LABEL})
    return data.assign(y=data.pop("x3") > 0)


@pytest.fixture(scope="module")
def result(labelled):
    methods = {"mean": "mean", LONG_LABEL: "median", "knn": "knn"}
    design = {"mechanism": ["mcar", "mar"], "rate": [0.3, 0.1], "outcome": "y", "folds": 2}
    return pbi.compare(labelled, methods, repeats=2, random_state=1, **design)


def get_row_labels(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def test_errors_plots_intervals_in_rank_order(drawn, result):
    panels = drawn(plots.errors, result, "rmse", "all", by="mechanism")
    assert [axes.get_title() for axes in panels] == ["MCAR", "MAR"]
    assert panels[0].get_xlabel() == "RMSE, over all cells"
    order = result.summary(cells="all", rank_by="rmse").index.tolist()
    assert get_row_labels(panels[0]) == order
    expected = result.intervals("rmse", "mechanism", cells="all").loc["mar"].loc[order]
    points = [bar.lines[0].get_xdata()[0] for bar in panels[1].containers]
    limits = [bar.lines[2][0].get_segments()[0][:, 0] for bar in panels[1].containers]
    np.testing.assert_allclose(points, expected["mean"])
    np.testing.assert_allclose(limits, expected[["conf_low", "conf_high"]].clip(lower=0))


def test_errors_keeps_method_colours_and_lists_baselines_last(drawn, result):
    colours = []
    for metric in ("variance_ratio", "auc"):
        (axes,) = drawn(plots.errors, result, metric)
        bar_colours = (bar.lines[0].get_color() for bar in axes.containers)
        colours.append(dict(zip(get_row_labels(axes), bar_colours, strict=True)))
    assert list(colours[1])[3:] == ["complete_cases", "unmasked"]
    assert colours[0].items() <= colours[1].items()
    assert len(set(colours[1].values())) == 5


def test_by_rate_plots_means_against_rates(drawn, result):
    _, mar = drawn(plots.by_rate, result, "auc")
    expected = result.intervals("auc", ["mechanism", "rate"])["mean"]["mar"].unstack().sort_index()
    assert len(mar.figure.legends[0].get_texts()) == 5
    for bar in mar.containers:
        rates, means = bar.lines[0].get_data()
        np.testing.assert_allclose(rates.astype(float), [10, 30], atol=1)
        np.testing.assert_allclose(means.astype(float), expected[bar.get_label().strip()])
        assert np.max([limits[:, 1] for limits in bar.lines[2][0].get_segments()]) < 1 + 1e-12


def test_column_errors_groups_rows_and_annotates_values(drawn, result):
    axes, _ = drawn(plots.column_errors, result, groups={"x2": "Skull"})
    assert get_row_labels(axes) == ["Skull", "x2", "Other", LONG_LABEL, "x1"]
    methods = [label.get_text() for label in axes.get_xticklabels()]
    expected = result.by_column().loc[["x2", LONG_LABEL, "x1"], methods].to_numpy()
    assert [text.get_text() for text in axes.texts] == [f"{v:.2f}" for v in expected.ravel()]
    bold = [text.get_fontweight() == "bold" for text in axes.texts]
    assert bold == (expected == expected.min(axis=1, keepdims=True)).ravel().tolist()


def test_column_errors_splits_80_columns_into_two_blocks(drawn):
    data = make_correlated_table(30, 80)
    left, right, _ = drawn(plots.column_errors, pbi.compare(data, ["mean"], repeats=2), "mae")
    assert get_row_labels(left) + get_row_labels(right) == list(data.columns)


def test_errors_flags_failed_method_and_uses_log_scale_for_outlier(drawn):
    methods = {"mean": "mean", "wild": lambda t: t.fillna(1e6), "broken": lambda t: 1 / 0}
    with pytest.warns(ImputationWarning):
        result = pbi.compare(make_correlated_table(30, 3), methods, repeats=1, random_state=1)
    (axes,) = drawn(plots.errors, result)
    assert (get_row_labels(axes), axes.get_xscale()) == (["mean", "wild", "broken †"], "log")


def test_correlations_matches_pandas_and_blanks_weak_pairs(drawn):
    data = mask_cells(make_mixed_table(60)).assign(flat=1.0)
    expected = data[["weight", "height", "visits", "smoker", "flat"]].astype(float).corr()
    threshold = np.nanmedian(expected.abs()) - 1e-9
    axes, _ = drawn(plots.correlations, data, threshold)
    assert get_row_labels(axes) == list(expected)
    shades = axes.collections[0].get_array().filled(np.nan)
    np.testing.assert_allclose(shades, expected.mask(expected.abs() <= threshold, 0))


def test_calibration_and_bootstrap_match_validation_tables(drawn, labelled):
    resampled = pbi.validate(mask_cells(labelled, columns=["x1"]), "y", "mean", resamples=40)
    (axes,) = drawn(plots.calibration, resampled)
    curve = resampled.calibration[["predicted", "observed"]]
    np.testing.assert_allclose(axes.lines[-1].get_xydata(), curve)
    auc, *_ = drawn(plots.bootstrap, resampled)
    limits = resampled.summary().loc["auc", ["corrected", "corrected_low", "corrected_high"]]
    np.testing.assert_allclose(auc.lines[-1].get_xdata(), limits)
    counts, edges, _ = auc.patches[-1].get_data()
    out_of_bag = resampled.resamples.xs("out_of_bag", level="scored_on")["auc"]
    np.testing.assert_array_equal(counts, np.histogram(out_of_bag, edges)[0])


def test_bootstrap_draws_panel_for_constant_coefficient(drawn):
    data = mask_cells(make_correlated_table(40, 2)).assign(one=1.0)
    resampled = pbi.bootstrap(data, pd.DataFrame.mean, "median", resamples=30, random_state=1)
    panels = drawn(plots.bootstrap, resampled)
    assert [axes.get_title() for axes in panels] == ["x0", "x1", "one"]
    assert [axes.patches[0].get_data().values.sum() for axes in panels] == [30] * 3


def test_agreement_draws_panel_per_measure(drawn):
    data = mask_cells(make_correlated_table(60, 2))
    check = pbi.cross_check(data, "hot_deck", "mean", n_seeds=10, random_state=1)
    first, *others = drawn(plots.agreement, check)
    assert (get_row_labels(first), len(others)) == (["x0", "x1"], 3)
    points = np.concatenate([line.get_xydata() for line in first.lines])
    np.testing.assert_allclose(points[points[:, 1].argsort(), 0], check.columns["cell_difference"])


def test_figure_is_unchanged_by_pickling_and_rc_params(result):
    figure = plots.errors(result)
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True, "savefig.facecolor": "k"}):
        assert pickle.loads(pickle.dumps(figure)).render("svg") == figure.render("svg")
        assert plots.errors(result).render() == figure.render()


@pytest.mark.parametrize(
    ("make_plot", "error", "message"),
    [
        (lambda r: plots.errors(r.data), ParameterError, "result of compare"),
        (lambda r: plots.errors(r, "pfc"), ParameterError, "no values of 'pfc'.*'rmse'"),
        (lambda r: plots.by_rate(r, by="rate"), ParameterError, "'classifier'"),
        (lambda r: plots.by_rate(pbi.compare(r.data, ["mean"], repeats=1)), DataError, "one rate"),
        (lambda r: plots.column_errors(r, "auc"), ParameterError, "'auc'"),
        (lambda r: plots.column_errors(r, groups={"X1": "a"}), ParameterError, "groups must"),
        (lambda r: plots.correlations(r.data[["x1"]]), DataError, "two columns"),
        (lambda r: plots.correlations(r.data, 70), ParameterError, "from 0 to 1"),
        (plots.calibration, ParameterError, "result of validate"),
        (plots.bootstrap, ParameterError, "got Comparison"),
        (plots.agreement, ParameterError, "result of cross_check"),
    ],
)
def test_plots_reject_invalid_arguments(result, make_plot, error, message):
    with pytest.raises(error, match=message):
        make_plot(result)

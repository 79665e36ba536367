import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from pictures import assert_unclipped, read_pixels
from scipy import ndimage
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute import plots
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.plots.formatting import format_percent
from pybridge_impute.plots.sketch import FigureBuilder

LONG_LABEL = "Systolic blood pressure at the second follow-up visit (mmHg)"
NAMES = ["a`b\\ %s", "Größe µ²", "x[1]^alpha", "twin", "twin", LONG_LABEL]


def find_regions(mask):
    return [box for box in ndimage.find_objects(ndimage.label(mask)[0]) if mask[box].size > 200]


@pytest.fixture(scope="module")
def odd():
    return mask_cells(make_correlated_table(80, 6)).set_axis(NAMES, axis=1)


@pytest.fixture(scope="module")
def imputed(odd):
    return pbi.impute(odd, "mice", m=3, maxit=3, random_state=1)


@pytest.fixture
def sent(monkeypatch):
    """The arguments that were passed to R."""
    arguments, draw = {}, FigureBuilder.draw_with_r

    def record_arguments(self, title, plot, **plot_arguments):
        arguments.update(plot_arguments)
        return draw(self, title, plot, **plot_arguments)

    monkeypatch.setattr(FigureBuilder, "draw_with_r", record_arguments)
    return arguments


TABLE_PLOTS = {
    "vis_miss": partial(plots.vis_miss, sort_miss=True),
    "vis_dat": plots.vis_dat,
    "gg_miss_var": plots.gg_miss_var,
    "gg_miss_case": partial(plots.gg_miss_case, show_pct=True),
    "gg_miss_fct": lambda d: plots.gg_miss_fct(d, pd.qcut(d.iloc[:, 0], 3)),
    "gg_miss_upset": plots.gg_miss_upset,
    "md_pattern": plots.md_pattern,
    "geom_miss_point": lambda d: plots.geom_miss_point(d, d.columns[0], d.columns[-1]),
}


@pytest.mark.parametrize("name", TABLE_PLOTS)
def test_table_plots_draw_any_column_name_unclipped(name, odd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    figure = TABLE_PLOTS[name](odd)
    assert_unclipped(figure)
    if name != "gg_miss_case":
        short = TABLE_PLOTS[name](odd.rename(columns={LONG_LABEL: "s"}))
        assert np.prod(short.size) < np.prod(figure.size)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [name for name in TABLE_PLOTS if name != "gg_miss_upset"])
def test_table_plots_accept_complete_table(name):
    assert_unclipped(TABLE_PLOTS[name](make_correlated_table(4, 2)))


@pytest.mark.parametrize("plot", [plots.vis_miss, plots.vis_dat, plots.md_pattern])
def test_table_plots_accept_single_missing_row(plot):
    assert_unclipped(plot(np.full((1, 2), np.nan)))


@pytest.mark.parametrize("labels", [["i", "l"], [".", " "]])
def test_md_pattern_draws_labels_narrower_than_a_cell(labels):
    assert_unclipped(
        plots.md_pattern(mask_cells(make_correlated_table(20, 2)).set_axis(labels, axis=1))
    )


@pytest.mark.parametrize("plot", [plots.trace, plots.density, plots.strip, plots.bwplot])
def test_imputation_plots_match_between_engines(plot, odd, imputed):
    figure = plot(imputed)
    assert_unclipped(figure)
    native = pbi.impute(odd, "mice", m=3, maxit=3, random_state=1, engine="python")
    assert plot(native).render() == figure.render()
    single_panel = plot(imputed, LONG_LABEL)
    assert_unclipped(single_panel)
    assert single_panel.size[1] < figure.size[1]


def test_single_missing_value_has_trace_but_no_density():
    data = mask_cells(make_mixed_table(60), columns=["height", "region"])
    data.loc[0, "weight"] = np.nan
    imputation = pbi.impute(data, "mice", m=2, maxit=2, random_state=1)
    assert_unclipped(plots.trace(imputation))
    assert "No density for 'weight'" in plots.density(imputation).notes[0]
    with pytest.raises(DataError, match="No numbers were imputed in 'region'"):
        plots.strip(imputation, "region")


def test_xyplot_highlights_point_if_either_value_is_imputed(odd, imputed, sent):
    assert_unclipped(plots.xyplot(imputed, NAMES[0], LONG_LABEL))
    red = odd[[NAMES[0], LONG_LABEL]].isna().any(axis=1)
    np.testing.assert_array_equal(sent["observed"][0], odd[NAMES[0]][~red])
    np.testing.assert_array_equal(
        sent["imputed"][1].T, [table[LONG_LABEL][red] for table in imputed]
    )


def test_xyplot_accepts_columns_never_observed_together():
    data = make_correlated_table(40, 3)
    data = data.assign(x0=data.x0.mask(data.index < 20), x1=data.x1.mask(data.index >= 20))
    imputation = pbi.impute(data, "mean")
    assert_unclipped(plots.xyplot(imputation, "x0", "x1"))
    with pytest.raises(DataError, match="has either imputed"):
        plots.xyplot(imputation, "x2", "x2")


def test_density_red_curve_uses_only_imputed_values():
    data = make_correlated_table(400, 2, correlation=0.9)
    data.loc[data.x1 > 0.5, "x0"] = np.nan
    image = read_pixels(plots.density(pbi.impute(data, "mice", method="norm", m=2, random_state=1)))
    image = image[len(image) // 5 :]  # Below the key.
    redness = image[..., 0] - image[..., 2]
    red_peak, blue_peak = (np.argwhere(mask)[0, 1] for mask in (redness > 0.15, redness < -0.3))
    # The peaks are 1.4 apart, about an eighth of the width; that of all values is 0.4 away.
    assert red_peak - blue_peak > image.shape[1] / 12


def test_vis_miss_shows_three_missing_values_in_million_rows(sent):
    data = make_correlated_table(1_000_000, 4)
    data.iloc[[0, 517_001, 999_999], 1] = np.nan
    figure = plots.vis_miss(data)
    dark = read_pixels(figure).max(axis=2) < 0.7
    lines = ndimage.binary_erosion(dark, np.ones((2, 150)))
    assert ndimage.label(lines)[1] == 3
    assert sent["labels"] == ["x0 (0%)", "x1 (<0.1%)", "x2 (0%)", "x3 (0%)"]
    assert "band of 4,000 rows" in figure.notes[0]


def test_vis_miss_computes_percentages_from_rows(sent):
    data = make_correlated_table(1_000_000, 2)
    data.iloc[::10, 0] = np.nan
    plots.vis_miss(data)
    assert sent["labels"] == ["x0 (10.0%)", "x1 (0%)"]
    assert sent["legend"] == ["Missing (5.0%)", "Present (95.0%)"]
    assert [format_percent(n, 10**6) for n in (1, 10**6 - 1, 10**6)] == ["<0.1%", ">99.9%", "100%"]


def test_gg_miss_fct_percentages_match_pandas(sent):
    data = mask_cells(make_mixed_table(200))
    plots.gg_miss_fct(data, "stage")
    missing = data.drop(columns="stage").isna()
    expected = 100 * missing.groupby(data.stage, observed=True, dropna=False).mean()
    np.testing.assert_allclose(sent["percentages"], expected.T)
    assert sent["groups"] == ["low", "mid", "high", "top", "(missing)"]


def test_md_pattern_cells_match_pattern_table():
    air = pbi.load_dataset("airquality")
    image = read_pixels(plots.md_pattern(air))
    redness = image[..., 0] - image[..., 2]
    cells = [redness[box].mean() < 0 for box in find_regions(np.abs(redness) > 0.2)]
    assert cells == pbi.diagnostics.md_pattern(air).to_numpy(bool).ravel().tolist()


def test_gg_miss_var_omits_complete_columns_of_wide_table(sent):
    figure = plots.gg_miss_var(
        mask_cells(make_correlated_table(50, 80), columns=["x3", "x41", "x79"])
    )
    assert sent["labels"] == ["x3", "x41", "x79"]
    assert figure.notes == ("Complete columns are left out: 77.",)


def test_md_pattern_breaks_frequency_ties_by_row_order(sent):
    data = mask_cells(make_correlated_table(200, 28), 0.4)
    plots.md_pattern(data)
    np.testing.assert_array_equal(sent["masks"], data.isna()[:40])


@pytest.mark.parametrize(
    ("plot", "note"),
    [
        (plots.gg_miss_var, "120 most incomplete columns, of 130"),
        (plots.md_pattern, "40 commonest patterns"),
        (plots.gg_miss_upset, "may lack other columns"),
    ],
)
def test_table_plots_note_omitted_data(plot, note):
    figure = plot(mask_cells(make_correlated_table(100, 130)))
    assert note in " ".join(figure.notes)
    assert_unclipped(figure)


@pytest.mark.parametrize(
    ("make_plot", "error", "message"),
    [
        (lambda d: plots.vis_miss(d[:0]), DataError, "empty"),
        (lambda d: plots.gg_miss_upset(d.iloc[:, :1]), DataError, "only 'weight' is"),
        (lambda d: plots.md_pattern(d.iloc[:, :1]), DataError, "two columns"),
        (lambda d: plots.gg_miss_fct(d, "height"), DataError, "qcut"),
        (lambda d: plots.gg_miss_fct(d, "Sex"), ParameterError, "Did you mean 'sex'"),
        (lambda d: plots.geom_miss_point(d, "sex", "height"), DataError, "'sex' does not hold"),
        (lambda d: plots.trace(d), ParameterError, "has chains"),
        (lambda d: plots.strip(d), ParameterError, "result of impute"),
        (lambda d: plots.density(pbi.impute(d.iloc[:, :2], "mean")), DataError, "strip plot"),
    ],
)
def test_plots_reject_invalid_input_at_construction(make_plot, error, message):
    with pytest.raises(error, match=message):
        make_plot(mask_cells(make_mixed_table(200)))


def draw_line(canvas):
    canvas.subplots().set(title=r"$\nosuch$")


@pytest.mark.parametrize(
    "make_plot",
    [
        lambda: plots.md_pattern(pbi.load_dataset("airquality")),
        lambda: plots.Figure.from_matplotlib("Axes", (3, 2), draw_line),
    ],
)
def test_figure_supports_save_display_and_pickle(make_plot, tmp_path):
    figure = pickle.loads(pickle.dumps(make_plot()))
    for name, signature in {"100%d.PNG": b"\x89PNG", "a.svg": b"<svg", "a.pdf": b"%PDF"}.items():
        assert signature in figure.save(tmp_path / name).read_bytes()[:300]
    with pytest.raises(ParameterError, match=r"\.png"):
        figure.save(tmp_path / "a.jpg")
    assert len(list(tmp_path.iterdir())) == 3
    png, metadata = figure._repr_png_()
    assert (png, metadata["alt"]) == (figure.render("png"), figure.title)
    assert read_pixels(figure).shape[:2] == tuple(round(200 * side) for side in figure.size[::-1])

"""The report on a trial: its treatment effects, and its missing outcomes by arm and visit."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..common.formatting import format_count
from ..data.arrays import Mask
from ..data.visits import find_dropout_indices
from ..inference.describe import describe
from ..inference.description.columns import can_describe
from ..inference.fits import Fits
from ..inference.pooling import pool
from ..inference.postestimation.designs import format_value
from ..inference.term_names import EffectRow, get_measure
from ..inference.trials import TrialAnalysis
from ..inference.validation.omitted import get_reference_arm
from ..plots.estimates import plot_effects
from ..plots.formatting import format_percent
from .analysis import AnalysisReportBuilder, add_coefficients, add_description
from .builder import BlockSource, Report, set_block_source
from .formatting import format_effect, format_journal_p, format_p_clause
from .methods_text import describe_imputation, describe_model
from .trial_text import describe_assumption, describe_variance


@dataclass(frozen=True, eq=False)
class _ContrastSource:
    """The source of a trial's report, which compares `arms` with the arm `reference`.

    `builder` rebuilds the report for another reference arm. It is None if `reference` is fixed.
    """

    group: Hashable
    arms: list[Hashable]
    reference: Hashable
    builder: TrialReportBuilder | None

    def rebuild_report(self, sources: Sequence[BlockSource]) -> Report | None:
        """Rebuild the report if its default reference arm differs from another's fixed one."""
        references = [
            other.reference
            for other in sources
            if isinstance(other, _ContrastSource)
            and not other.builder
            and other.group == self.group
            and other.reference in self.arms
        ]
        if not self.builder or not references or self.reference in references:
            return None
        return replace(self.builder, reference=references[0]).build(None)


@dataclass(frozen=True, eq=False)
class TrialReportBuilder:
    """Builds the report on a trial. It has the interface of `AnalysisReportBuilder`.

    `reference` is the reference arm: by default the imputation's, or else the first arm.
    """

    trial: TrialAnalysis
    conf_level: float
    reference: Hashable = None

    def build(
        self,
        title: str | None,
        finding: str = "",
        methods: str = "",
        add_sections: Callable[[Report], object] | None = None,
    ) -> Report:
        """Return the report, with an optional additional finding, methods text and sections."""
        fits, means = self.trial.fits, self.trial.estimate_means(self.conf_level)
        assert fits.imputation is not None
        arms = means.index.unique(level=-1).tolist()
        choices = (self.reference, get_reference_arm(fits.imputation, self.trial.group))
        explicit = [arm for arm in choices if arm is not None]
        reference = (explicit or arms)[0]
        effects = self.trial.estimate_effects(self.conf_level, reference)
        assumption = f"{describe_assumption(fits.imputation)} {describe_variance(fits.imputation)}"
        report = Report(
            title or "Treatment effect",
            [self._format_effects(effects), self._format_subjects(), assumption.strip(), finding],
            subtitle=fits.provenance["parameters"].get("formula"),
        )
        self._add_effects(report.section("Treatment effect"), effects, means, reference)
        if add_sections:
            add_sections(report)
        with report.section("Subjects").attempt("The table of characteristics"):
            self._add_characteristics(report)
        self._add_missing(report.section("Missing data"))
        means_text = (
            "Least-squares means hold numeric covariates at their means, and weight the categories "
            "of the others equally. No adjustment was made for multiple comparisons."
        )
        model_text = f"{describe_model(fits, self.conf_level)} {means_text}"
        report.section("Methods", [*describe_imputation(fits.imputation), model_text, methods])
        add_coefficients(report, pool(fits, conf_level=self.conf_level))
        report.notes(fits.notes).provenance(fits.provenance)
        # Additional sections have their own text on the contrast, so it must not change.
        builder = None if explicit or add_sections else self
        set_block_source(report, _ContrastSource(self.trial.group, arms, reference, builder))
        return report

    @property
    def _data(self) -> pd.DataFrame:
        assert self.trial.fits.imputation is not None
        return self.trial.fits.imputation.data

    @property
    def _is_analysed(self) -> Mask:
        """For each subject, whether the model's subset includes it."""
        assert self.trial.fits.selection is not None
        kept = np.asarray(self.trial.fits.selection.kept.any(axis=0))
        return np.asarray(self.trial.layout.tabulate(kept).any(axis=1))

    def _tabulate_observed(self) -> Mask:
        """Return whether each analysed subject's outcome was observed at each visit."""
        is_observed = self._data[self.trial.outcome].notna().to_numpy()
        return self.trial.layout.tabulate(is_observed)[self._is_analysed]

    def _format_effects(self, effects: pd.DataFrame) -> str:
        trial, interval = self.trial, f"{100 * self.conf_level:g}% CI "
        last_visit, measure = effects.index[-1][0], get_measure(trial.fits)
        parts = [
            f"{format_effect(row, measure, interval)[:-1]}; {format_p_clause(row['p_value'])}) "
            f"for {contrast}"
            for contrast, row in effects.xs(last_visit).iterrows()
        ]
        # The estimate is on the scale of the formula's left side, such as log(y).
        formula = trial.fits.provenance["parameters"].get("formula") or str(trial.outcome)
        response = formula.partition("~")[0].replace("`", "").strip()
        return (
            f"At {trial.format_visit(last_visit)}, the difference in mean {response} is "
            f"{', and '.join(parts)}."
        )

    def _format_subjects(self) -> str:
        trial, is_observed = self.trial, self._tabulate_observed()
        missing_count = int((~is_observed[:, trial.layout.visits.index(trial.visits[-1])]).sum())
        return (
            f"Of the {format_count(len(is_observed), 'subject')}, {missing_count:,} "
            f"({format_percent(missing_count, len(is_observed))}) had no observed {trial.outcome} "
            f"at {trial.format_visit(trial.visits[-1])}."
        )

    def _add_effects(
        self, report: Report, effects: pd.DataFrame, means: pd.DataFrame, reference: Hashable
    ) -> None:
        trial, measure = self.trial, get_measure(self.trial.fits)
        interval = f"({100 * self.conf_level:g}% CI)"
        differences = {
            f"Difference {interval}": [format_effect(r, measure) for _, r in effects.iterrows()],
            "p": [format_journal_p(p) for p in effects["p_value"]],
        }
        name = format_value(reference)
        caption = f"The differences of least-squares means from the reference arm, {name}"
        report.table("effects", pd.DataFrame(differences, effects.index), caption, scroll=False)
        cells = {f"Mean {interval}": [format_effect(row, measure) for _, row in means.iterrows()]}
        caption = "The least-squares means of each arm"
        report.table("means", pd.DataFrame(cells, means.index), caption, scroll=False)
        if len(effects) > 1:
            names = [trial.format_effect_name(*key) for key in effects.index]
            lines = [EffectRow(name, "", (name,)) for name in names]
            with report.attempt("The forest plot"):
                tables = {"Treatment effect": effects.set_axis(names)}
                figure = plot_effects(lines, tables, measure, self.conf_level)
                report.figure(figure, f"Difference {interval} from the reference arm, {name}")

    def _add_characteristics(self, report: Report) -> None:
        trial, data = self.trial, self._data
        predictors = set().union(*trial.fits.results[0].columns) - {trial.group, trial.visit}
        columns = [
            label
            for label in data.columns
            if label in predictors
            and can_describe(data[label])
            and trial.layout.is_subject_level(data[label])
        ]
        if not columns:
            report.text("The model has no baseline covariate to describe.")
            return
        assert trial.fits.imputation is not None
        rows = np.isin(range(len(data)), trial.layout.first_rows[self._is_analysed])
        description = describe(
            trial.fits.imputation, trial.group, columns=columns, subset=rows, subject=False
        )
        table = description.table.rename(index={"Rows": "Subjects"}, level=0)
        # The subset only selects one row per subject, so its note would imply exclusions.
        notes = [note for note in description.notes if note.code != "subset"]
        add_description(report, replace(description, table=table, notes=notes), [])

    def _add_missing(self, report: Report) -> None:
        trial, is_observed = self.trial, self._tabulate_observed()
        arms = self._data[trial.group].iloc[trial.layout.first_rows[self._is_analysed]]
        visit_indices = np.arange(len(trial.layout.visits))
        is_after_dropout = visit_indices >= find_dropout_indices(is_observed)[:, np.newaxis]
        masks = {
            "subjects": np.ones_like(is_observed),
            "observed": is_observed,
            "intermittent": ~is_observed & ~is_after_dropout,
            "after_dropout": is_after_dropout,
        }
        counts = {
            name: pd.DataFrame(mask, columns=trial.layout.visits)
            .loc[:, is_observed.any(axis=0)]  # A change from baseline has no value at baseline.
            .groupby(arms.array, observed=True)
            .sum()
            .stack()
            for name, mask in masks.items()
        }
        table = pd.DataFrame(counts).rename_axis([trial.group, trial.visit])
        table["pct_miss"] = 100 * (1 - table["observed"] / table["subjects"])
        caption = (
            f"The subjects with an observed or missing {trial.outcome}, by arm and visit. A "
            "missing value is intermittent if a later one is observed"
        )
        report.table("missing", table, caption, decimals=1, scroll=False)


def create_report_builder(
    fits: Fits, conf_level: float
) -> AnalysisReportBuilder | TrialReportBuilder:
    """Return the builder for a trial if `fits` is the analysis of one, or else the general one."""
    if trial := TrialAnalysis.from_fits(fits):
        return TrialReportBuilder(trial, conf_level)
    return AnalysisReportBuilder.from_fits(fits, conf_level)


def build_analysis_report(fits: Fits, title: str | None, conf_level: float = 0.95) -> Report:
    """Return the tables, figures and methods section for a paper."""
    return create_report_builder(fits, conf_level).build(title)

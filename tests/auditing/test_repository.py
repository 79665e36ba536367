"""Selection of a repository's root, scripts and packages, without running R."""

import pytest

from pybridge_impute.auditing.narrative import build_repository_notes
from pybridge_impute.auditing.packages import select_installation, select_r_series
from pybridge_impute.auditing.repository import open_repository
from pybridge_impute.auditing.source import Script
from pybridge_impute.errors import DataError

FILES = {
    "study.Rproj": "",
    "data/raw.csv": "",
    "R/a_models.R": 'source("R/helpers.R")\nimp <- readRDS("imp.rds")\npool(fit_all(imp))',
    "R/b_impute.R": 'imp <- mice(read.csv("data/clean.csv"))\nsaveRDS(imp, "imp.rds")',
    "R/c_clean.R": 'library(tidyverse)\nwrite.csv(read.csv("data/raw.csv"), "data/clean.csv")',
    "R/d_session.R": "lm(y ~ x, complete(imp))",
    "R/helpers.R": "fit_all <- function(imp) with(imp, lm(y ~ x))",
    "R/map.R": 'library(absent)\nplot(read.csv("data/raw.csv")) # mice(d)',
}


@pytest.fixture
def root(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_open_repository_orders_relevant_scripts_by_their_files(root):
    repository = open_repository(root, None)
    names = [script.path.name for script in repository.scripts]
    assert names == ["c_clean.R", "b_impute.R", "a_models.R", "d_session.R"]
    assert [script.path.name for script in repository.sourced_scripts] == ["helpers.R"]


@pytest.mark.parametrize(
    ("file_name", "is_selected"),
    [
        ("d_imputed.csv", True),
        ("final.csv", True),
        ("d_complete.csv", False),
        ("simple.csv", False),
    ],
)
def test_open_repository_selects_model_of_shipped_completed_file(tmp_path, file_name, is_selected):
    (tmp_path / "a_model.R").write_text(f'lm(y ~ x, read.csv("{file_name}"))')
    (tmp_path / "impute.R").write_text('d <- complete(mice(nhanes))\n# write.csv(d, "final.csv")')
    repository = open_repository(tmp_path, tmp_path)
    names = [script.path.name for script in repository.scripts]
    assert names == ["impute.R", "a_model.R"][: 1 + is_selected]
    assert (file_name in repository.completed_files) == is_selected


def test_open_repository_keeps_order_of_imputing_scripts_with_suggestive_file(tmp_path):
    (tmp_path / "1.R").write_text('saveRDS(mice(read.csv("to_impute.csv")), "first.rds")')
    (tmp_path / "2.R").write_text('mice(complete(readRDS("first.rds")))')
    assert [s.path.name for s in open_repository(tmp_path, tmp_path).scripts] == ["1.R", "2.R"]


def test_open_repository_does_not_take_directory_for_variable(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "impute.R").write_text("imp <- mice(data)")
    (tmp_path / "main.R").write_text('data <- readRDS("data/raw.rds")')
    names = [script.path.name for script in open_repository(tmp_path, tmp_path).scripts]
    assert names == ["main.R", "impute.R"]


def test_build_repository_notes_states_no_order_for_one_script(tmp_path):
    (tmp_path / "analysis.R").write_text("imp <- mice(nhanes)")
    (note,) = build_repository_notes(open_repository(tmp_path, tmp_path), tmp_path)
    assert str(note) == "The audit ran one script, 'analysis.R'."


def test_open_repository_finds_root_of_script(root):
    repository = open_repository(root / "R/c_clean.R", None)
    assert repository.root == repository.get_working_directory(*repository.scripts) == root


def test_open_repository_rejects_directory_without_scripts(root):
    with pytest.raises(DataError, match=r"has no \.R"):
        open_repository(root / "data", None)


def test_select_installation_uses_default_r_if_it_has_every_package(root):
    installation = select_installation(open_repository(root, None), None, old_r=False)
    assert installation.environment is None
    assert "readr" in installation.packages


def test_select_installation_adds_implied_packages_and_omits_samplers(tmp_path):
    (tmp_path / "a.R").write_text(
        "library(brms); missForest(d); pool(with(imp, lme4::lmer(f)))\nlibrary(here)"
    )
    installation = select_installation(open_repository(tmp_path, tmp_path), None, old_r=False)
    assert installation.packages == ["broom.mixed", "lme4", "mice", "missForest"]


@pytest.mark.parametrize(
    ("available", "expected"),
    [({"4.1", "4.2"}, "4.2"), ({"3.6"}, "4.4"), (set(), "4.4"), ({"4.5"}, "4.5")],
)
def test_select_r_series_prefers_most_packages_and_then_closest_date(available, expected):
    builds = {"common": {"3.6", "4.1", "4.2", "4.3", "4.4", "4.5"}, "rare": available}
    assert select_r_series(builds, "4.4") == expected


def test_open_repository_runs_script_that_defines_used_table_first(tmp_path):
    (tmp_path / "impute.R").write_text('d <- merge(d, read.csv("extra.csv"))\nimp <- mice(d)')
    (tmp_path / "prepare.R").write_text('d <- read.csv("raw.csv")')
    scripts = open_repository(tmp_path, tmp_path).scripts
    assert [script.path.name for script in scripts] == ["prepare.R", "impute.R"]


def test_script_finds_packages_in_each_form(tmp_path):
    code = """
        library(aa); require("bb"); cc::f(); pacman::p_load(dd, "ee") # library(comment)
        packages <- c("ff", "gg")
        for (name in packages) library(name, character.only = TRUE)
        load_all(c("mice", "hh"))
        print("text::only"); requireNamespace(variable); p_load(variables, character.only = TRUE)
    """
    expected = {"aa", "bb", "cc", "dd", "ee", "ff", "gg", "hh", "mice", "pacman"}
    assert Script(tmp_path / "a.R", code).packages == expected

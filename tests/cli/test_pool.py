"""The pool command's models and its report."""

from pathlib import Path

import pandas as pd
import pytest

import pybridge_impute as pbi
from pybridge_impute.cli import parser
from pybridge_impute.inference.models import MODELS

FAST_OPTIONS = "--engine python --seed 1 -m 3 --set maxit=1"


def test_parser_offers_every_model_and_option():
    assert set(parser.MODELS) == set(MODELS)
    assert {option for model in MODELS.values() for option in model.options} <= set(
        parser.MODEL_OPTIONS
    )


def test_pool_writes_report_to_directory(run):
    model = "-f 'Ozone ~ Wind' --weights Temp --subset 'Day > 5' --conf-level 0.9"
    run(f"pool airquality {model} {FAST_OPTIONS} -o out")
    imp = pbi.impute(pbi.load_dataset("airquality"), m=3, maxit=1, engine="python", random_state=1)
    fits = pbi.with_(imp, "Ozone ~ Wind", weights="Temp", subset="Day > 5")
    expected = pbi.pool(fits, conf_level=0.9)["conf_low"].tolist()
    assert pd.read_csv("out/coefficients.csv")["conf_low"].tolist() == pytest.approx(expected)
    page = Path("out/report.html").read_text()
    assert "Difference (90% CI)" in page
    assert "Rows were weighted by Temp" in page


def test_pool_fits_mixed_model_for_random_effects(run):
    out = run(f"pool airquality -f 'Temp ~ Ozone + (1 | Month)' --ml {FAST_OPTIONS}").out
    assert out.startswith("lmer(")
    assert "icc" in out


def test_pool_rejects_unknown_output_suffix(run):
    assert "end the name" in run("pool airquality -f 'Ozone ~ Wind' -o t.odt", status=1).err
    assert not Path("t.docx").exists()

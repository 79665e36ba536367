"""Detection of missing-value codes from a column's distribution, in `impute` and `explore`."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pybridge_impute as pbi
from pybridge_impute.cli import main
from pybridge_impute.data.missing_codes import find_suspected_codes
from pybridge_impute.errors import DataError

ROW_COUNT = 300
GENERATORS = {
    "temperature": lambda rng: rng.normal(15, 9, ROW_COUNT).round(1),
    "concentration": lambda rng: rng.lognormal(5, 0.8, ROW_COUNT).round(),
    "five points": lambda rng: rng.integers(1, 6, ROW_COUNT),
    "seven points": lambda rng: rng.integers(1, 8, ROW_COUNT),
    "yes or no": lambda rng: rng.integers(1, 3, ROW_COUNT),
    "age": lambda rng: rng.integers(18, 66, ROW_COUNT),
    "percentage": lambda rng: np.append(rng.gamma(4, 4, ROW_COUNT).round().clip(0, 55), [98, 99]),
    "days per week": lambda rng: rng.choice([0, 1, 2, 3, 4, 5, 7], ROW_COUNT),
    "visit week": lambda rng: np.tile([0, 1, 2, 3, 4, 8], 50),
    "dose": lambda rng: rng.choice([0, 1, 2, 5, 100], ROW_COUNT),
    "censored time": lambda rng: rng.exponential(300, ROW_COUNT).round().clip(0, 1000),
    "imputed indicator": lambda rng: np.append(rng.random(ROW_COUNT) < 0.05, rng.random(20) / 25),
    "change": lambda rng: rng.normal(3, 3, ROW_COUNT).round(),
}


@pytest.mark.parametrize("kind", GENERATORS)
@given(seed=st.integers(0, 10_000))
def test_suspected_codes_is_empty_for_real_values(kind, seed):
    assert find_suspected_codes(GENERATORS[kind](np.random.default_rng(seed)).astype(float)) == []


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("temperature", [-200]),
        ("temperature", [-100]),
        ("temperature", [500]),
        ("concentration", [-200]),
        ("five points", [7, 9]),
        ("five points", [7, 8, 9]),
        ("five points", [8]),
        ("five points", [-2, -1]),
        ("seven points", [9]),
        ("yes or no", [7]),
        ("age", [98, 99]),
        ("age", [-3]),
    ],
)
@given(seed=st.integers(0, 10_000))
def test_suspected_codes_finds_separated_repeats(kind, codes, seed):
    values = np.append(GENERATORS[kind](np.random.default_rng(seed)), np.repeat(codes, 6))
    assert find_suspected_codes(values.astype(float)) == codes


@pytest.fixture
def coded_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"T (°C), mean": GENERATORS["temperature"](rng), "item": GENERATORS["five points"](rng)}
    )
    table.iloc[:10, 0], table.iloc[10:20, 1] = -200, [7, 9] * 5
    return table


def test_explore_reports_the_finding_of_impute(coded_table):
    with pytest.raises(DataError, match=r"holds -200 \(10 times\); 'item' holds 7") as raised:
        pbi.impute(coded_table, "mean")
    finding = " ".join(pbi.explore(coded_table).finding)
    assert str(raised.value).partition(" If ")[0] in finding
    assert "Nothing is missing" not in finding


@pytest.mark.parametrize(("option", "expected_count"), [("--na", 0), ("--real-values", 20)])
def test_impute_command_accepts_the_advised_option(
    tmp_path, capsys, coded_table, option, expected_count
):
    pbi.write_table(coded_table, tmp_path / "in.csv")
    command = ["impute", str(tmp_path / "in.csv"), "--method", "median"]
    command += ["-o", str(tmp_path / "out.csv")]
    assert main(command) == 1
    advice = re.search(rf"give .*?({option} .*?)(, or --|\.$)", capsys.readouterr().err)[1]
    assert main([*command, *shlex.split(advice)]) == 0
    completed = pd.read_csv(tmp_path / "out.csv")
    assert (completed.iloc[:, 0].eq(-200) | completed["item"].gt(5)).sum() == expected_count

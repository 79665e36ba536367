import pytest
from hypothesis import given
from hypothesis import strategies as st

from pybridge_impute.cli import syntax
from pybridge_impute.errors import ParameterError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("-1e-3", -0.001),
        ("TRUE", True),
        ("NULL", None),
        ("norm.nob", "norm.nob"),
        ("'3'", "3"),
        ("Smokes (packs/year)", "Smokes (packs/year)"),
        ("~ a / b^2", "~ a / b^2"),
        ("ZMs-MO", "ZMs-MO"),
        ("Solar.R, Wind", ["Solar.R", "Wind"]),
        ("{Ozone: norm, 'a b': ''}", {"Ozone": "norm", "a b": ""}),
        ("007", "007"),
        ("", ""),
    ],
)
def test_parse_settings_parses_literals(text, value):
    parsed = syntax.parse_settings([f"some-name={text}"])
    assert parsed == {"some_name": value}
    assert type(parsed["some_name"]) is type(value)


def test_parse_calls_uses_source_text_as_label():
    assert syntax.parse_calls(" Mean, vim-knn, mice(m=2, method=pmm)") == [
        ("mean", "mean", {}),
        ("vim_knn", "vim_knn", {}),
        ("mice(m=2, method=pmm)", "mice", {"m": 2, "method": "pmm"}),
    ]


@pytest.mark.parametrize("text", ["", "mean median", "vim_knn(3)", "mice(m=2", "mice(**x)"])
def test_parse_calls_shows_example_for_malformed_call(text):
    with pytest.raises(ParameterError, match=r"vim_knn\(k=3\)"):
        syntax.parse_calls(text)


def test_parse_single_call_does_not_evaluate_code(tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert syntax.parse_single_call(f"mice(m={code})").params == {"m": code}
    assert list(tmp_path.iterdir()) == []


def test_split_items_and_parse_fractions_parse_lists():
    assert syntax.split_items('a, "b, c",d ,') == ["a", "b, c", "d"]
    assert syntax.parse_fractions("0.1, 25%") == [0.1, 0.25]
    with pytest.raises(ParameterError, match="not a fraction"):
        syntax.parse_fractions("a fifth")


@given(st.text())
def test_parse_settings_accepts_any_value(text):
    assert list(syntax.parse_settings([f"name={text}"])) == ["name"]

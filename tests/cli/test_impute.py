import pandas as pd
import pytest
from support import evaluate_rscript, make_mixed_table, mask_cells, run_rscript, to_cells

import pybridge_impute as pbi

STUDY = """\
id;sex;menopause;Weight, kg;stage;died
007;male;;70,50;1;0
008;female;1;61,25;2;1
009;female;;-99;2;
010;male;;82,00;;0
011;female;0;58,75;3;1
012;female;1;65,00;3;0
"""


def test_impute_matches_r(run):
    output = run("impute airquality --method mice --seed 1 -o out.csv")
    expected = evaluate_rscript(
        "result <- mice::complete(mice::mice(airquality, seed = 1, print = FALSE))"
    )
    assert to_cells(pd.read_csv("out.csv")) == expected
    assert "filled 44 missing values in 2 columns" in output.out
    assert "first of 5 imputations" in output.out
    assert "Seed 1;" in output.out


@pytest.mark.parametrize("option", ["-m 3", "--set m=3", "--method mice(m=3)"])
def test_impute_writes_all_requested_imputations(run, option):
    run(f"impute airquality {option} --engine python -o out.csv")
    assert pd.read_csv("out.csv")[".imp"].value_counts().to_dict() == {1: 153, 2: 153, 3: 153}


def test_impute_applies_roles_and_keeps_formatting(run, tmp_path):
    (tmp_path / "study.csv").write_text(STUDY)
    run(
        "impute study.csv --method mean --na -99 --never-impute died --categorical stage,menopause "
        "--not-predictors 'Weight, kg' --not-applicable menopause sex male"
    )
    expected = STUDY.replace(";;-99;", ";1;67,5;")
    assert (tmp_path / "study_mean.csv").read_text() == expected.replace("00;;", "00;2;")


def test_impute_accepts_numeric_rule_and_column_code(run, tmp_path):
    (tmp_path / "t.csv").write_text("sex,x,y\n1,,0\n2,,4\n2,0,0\n2,6,2\n3,,1\n")
    rule = "--not-applicable x sex"
    run(f"impute t.csv --method mean {rule} 1 {rule} 3.0 --na x=0 -o out.csv")
    assert to_cells(pd.read_csv("out.csv"))["x"] == [None, 6, 6, 6, None]
    assert pd.read_csv("out.csv")["y"].tolist() == [0, 4, 0, 2, 1]
    assert "'sex' is never '9'" in run(f"impute t.csv {rule} 9", status=1).err


def test_impute_avoids_overwriting_files(run, tmp_path):
    (tmp_path / "t.csv").write_text(text := "x,y\n1,\n2,3\n")
    for _ in range(2):
        run("impute t.csv --method mean")
    assert "replace the data" in run("impute t.csv --method mean -o ./t.csv", status=1).err
    assert "two outputs" in run("impute t.csv -o a.rds --mids a.rds", status=1).err
    assert sorted(p.name for p in tmp_path.iterdir()) == ["t.csv", "t_mean.csv", "t_mean_2.csv"]
    assert (tmp_path / "t.csv").read_text() == text


def test_impute_exports_r_script_and_mids(run, tmp_path):
    pbi.write_table(mask_cells(make_mixed_table(60)), "t.parquet")
    run("impute t.parquet --seed 4 --set maxit=2 --r-script for_r --mids imp.rds")
    actual = to_cells(pbi.read_table("t_mice.parquet"))
    run_rscript(tmp_path / "for_r" / "impute.R", fresh=True)
    assert (
        to_cells(pbi.read_table("for_r/completed.csv").query("`.imp` == 1"))["sex"] == actual["sex"]
    )
    expected = evaluate_rscript(
        "result <- mice::complete(readRDS(file))", file=str(tmp_path / "imp.rds")
    )
    assert expected["weight"] == actual["weight"]


@pytest.mark.parametrize("method", ["mice -m 1", "vim_knn", "missforest --engine python"])
def test_impute_completes_cervical_file_and_keeps_observed_text(run, shared_file, method):
    path = shared_file("risk_factors_cervical_cancer.csv")
    output = run(f"impute {path} --method {method} --seed 1 -o out.csv")
    before, after = (pd.read_csv(p, dtype=str, keep_default_na=False) for p in (path, "out.csv"))
    assert after.astype(float).notna().all(axis=None)
    assert (after.eq(before) | before.eq("?")).all(axis=None)
    assert "Missing values left: 0." in output.out
    assert not method.startswith("mice") or "Only one value occurs in" in output.out


def test_impute_merges_case_variants_and_keeps_their_text(run, tmp_path):
    content = "sex,x\nmale,1\nMALE,2\nMale,3\nmale,4\nfemale,5\nfemale,6\nfemale,7\nmale,8\n"
    (tmp_path / "t.csv").write_text(content + "female,9\n,10\n")
    assert "'MALE', 'Male', read as 'male'" in run("impute t.csv --method mode").err
    assert (tmp_path / "t_mode.csv").read_text() == content + "female,9\nmale,10\n"

"""A failed write is an error that keeps the old file, and a corrupted file is rejected."""

import sys
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import psutil
import pytest

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, PybridgeError

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["a", "b", "c"])
TABLE.loc[::5, "a"] = np.nan

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")


@contextmanager
def limit_file_size(byte_count):
    """Make writes past `byte_count` fail in this process and its R workers, as on a full disk."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    original = processes[0].rlimit(psutil.RLIMIT_FSIZE)

    def set_limits(limits):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_FSIZE, limits)

    set_limits((byte_count, original[1]))
    try:
        yield
    finally:
        set_limits(original)


def assert_failed_writes_keep_old_file(write, path):
    write(path)
    size = path.stat().st_size
    path.write_text("old")
    # A zipped timestamp can make the next workbook a byte or two smaller.
    shortfall = 4 if path.suffix == ".xlsx" else 1
    for byte_count in 0, 100, size // 2, size - 12, size - 8, size - shortfall:
        with pytest.raises(PybridgeError, match="Cannot write"), limit_file_size(byte_count):
            write(path)
        assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


@linux_only
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "feather", "rds", "sav", "dta"])
def test_write_table_on_full_disk_keeps_old_file(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    assert_failed_writes_keep_old_file(lambda path: pbi.write_table(TABLE, path), path)


@linux_only
def test_to_rds_on_full_disk_keeps_old_file(tmp_path):
    imputation = pbi.impute(TABLE, "mean")
    assert_failed_writes_keep_old_file(imputation.to_rds, tmp_path / "imp.rds")


@linux_only
def test_figure_save_on_full_disk_keeps_old_file(tmp_path):
    path, figure = tmp_path / "figure.svg", pbi.plots.md_pattern(TABLE)
    path.write_text("old")
    with pytest.raises(PybridgeError, match="incomplete figure"), limit_file_size(1000):
        figure.save(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize("compression", ["gzip", "bzip2", "xz"])
@pytest.mark.parametrize("suffix", ["rds", "rda"])
def test_read_table_never_misreads_flipped_bit(tmp_path, suffix, compression):
    path = tmp_path / f"t.{suffix}"
    save = "saveRDS" if suffix == "rds" else "save"
    pbi.run_r(
        f"{save}(table, file = path, compress = method)",
        table=TABLE,
        path=str(path),
        method=compression,
    )
    content, expected = path.read_bytes(), pbi.read_table(path)
    error_count = 0
    for index in np.linspace(0, len(content) - 1, 30, dtype=int):
        corrupted = bytearray(content)
        corrupted[index] ^= 1 << index % 8
        path.write_bytes(corrupted)
        try:
            assert pbi.read_table(path).equals(expected)  # Some header bits are unused.
        except DataError:
            error_count += 1
    assert error_count >= 27


def test_read_table_rejects_corrupted_parquet_page(tmp_path):
    path = tmp_path / "t.parquet"
    pbi.write_table(TABLE, path)
    value = TABLE.loc[7, "b"].tobytes()
    path.write_bytes(path.read_bytes().replace(value, value[::-1]))
    with pytest.raises(DataError, match="checksum"):
        pbi.read_table(path)

"""The file that `Imputation.save` writes: a zip archive of JSON and arrays."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np
import pyarrow as pa

from ...errors import LimitError, ParameterError
from ...files import atomic_path
from ...files.options import FilePath
from .json_encoding import Array, from_json, to_json
from .serialization import check_version

MANIFEST = "imputation.json"
# Limits on the uncompressed size. Parsed JSON takes several times its size, so its limit is lower.
MAX_BYTES, MAX_JSON_BYTES = 16_000_000_000, 1_000_000_000
_WRITERS_BY_SUFFIX = frozendict(
    {
        ".rds": "to_rds",
        **dict.fromkeys(
            [".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".sav", ".dta"], "write_table"
        ),
    }
)


def write_archive(path: FilePath, state: Mapping[str, Any]) -> None:
    """Write the serialized `state` of an imputation to `path`, atomically."""
    if writer := _WRITERS_BY_SUFFIX.get(suffix := Path(path).suffix.lower()):
        raise ParameterError(
            f"save writes its own format, so end the name with .pbi. For {suffix}, use {writer}."
        )
    with (
        atomic_path(path) as temporary_path,
        ZipFile(temporary_path, "w", ZIP_DEFLATED, compresslevel=1) as archive,
    ):

        def write_array(array: Array) -> str:
            is_numpy = isinstance(array, np.ndarray)
            name = f"arrays/{len(archive.filelist)}.{'npy' if is_numpy else 'arrow'}"
            with archive.open(name, "w", force_zip64=True) as member:
                if is_numpy:
                    np.save(member, array, allow_pickle=False)
                else:
                    table = pa.table({"values": array})
                    with pa.ipc.new_stream(member, table.schema) as stream:
                        stream.write_table(table)
            return name

        manifest = {key: to_json(value, write_array, f"its {key}") for key, value in state.items()}
        with archive.open(MANIFEST, "w") as member:
            member.write(json.dumps(manifest, allow_nan=False).encode())
        _check_size(archive)


def is_archive(path: Path) -> bool:
    """Return whether a file is a saved imputation. Other zip files, such as workbooks, are not."""
    try:
        with ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except BadZipFile:
        return False


def read_archive(path: Path) -> dict[str, Any]:
    """Return the serialized state in the archive at `path`."""
    with ZipFile(path) as archive:
        _check_size(archive)
        manifest = json.loads(archive.read(MANIFEST))
        check_version(manifest["version"])
        # Each array is read at most once, so that the size limit also bounds memory use.
        unread = set(archive.namelist())

        def read_array(name: str) -> Array:
            unread.remove(name)
            with archive.open(name) as member:
                if name.endswith(".npy"):
                    array = np.lib.format.read_array(member, allow_pickle=False)
                    if member.read(1):  # The checksum is compared only at the end.
                        raise ValueError(f"{name} is longer than its array")
                    return array
                column = pa.ipc.open_stream(member.read()).read_all()["values"]
                column.validate(full=True)
                return column

        return {key: from_json(node, read_array) for key, node in manifest.items()}


def _check_size(archive: ZipFile) -> None:
    total_bytes, json_bytes = (
        sum(m.file_size for m in archive.filelist),
        archive.getinfo(MANIFEST).file_size,
    )
    if total_bytes > MAX_BYTES or json_bytes > MAX_JSON_BYTES:
        raise LimitError(
            f"The imputation unpacks to {total_bytes:,} bytes, {json_bytes:,} of them "
            "text; the limits are "
            f"{MAX_BYTES:,} and {MAX_JSON_BYTES:,}. Save fewer columns or imputations, and turn "
            "columns of text into categories."
        )

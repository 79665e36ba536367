"""`load`, which detects a file's format and reads the imputation in it."""

from os import PathLike
from pathlib import Path
from typing import Any

from ...common.checks import check_flags
from ...errors import DataError, ParameterError, PybridgeError
from ...files import read_table
from ...files.options import FilePath
from ..r_conversion.mids import read_mids
from ..result import Imputation
from .archive import is_archive, read_archive
from .migrations.pickles_0_1 import get_decompressor, read_pickle
from .serialization import check_consistency, deserialize_imputation

_PICKLE_SUFFIXES = {".pkl", ".pickle", ".joblib"}
_PICKLE_MAGIC_BYTES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".tab", ".psv"}


def load(path: FilePath, *, data: Any = None, trust_pickle: bool = False, **options: Any) -> Any:
    """Read an imputation from a file.

    Parameters
    ----------
    path : str or path
        A file that `Imputation.save` wrote, an rds file with a ``mids`` object, or stacked tables
        with a column ``.imp`` in any format that `read_table` reads.
    data : DataFrame or path, optional
        For stacked tables, the table before imputation. See `Imputation.from_long`.
    trust_pickle : bool, default False
        Open the file as a pickle, which can run any code. Imputations and imputers that version
        0.1.0 pickled are migrated, also inside a pipeline.
    **options
        For stacked tables, the options of `read_table`.

    Returns
    -------
    Imputation
        For a pickle, the unpickled object.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> pbi.impute(pbi.load_dataset("airquality"), "mice", random_state=1).save("air.pbi")
    >>> pbi.load("air.pbi")
    Imputation by mice: 44 cells of 153 x 6, m=5, seed 1
    """
    check_flags(trust_pickle=trust_pickle)
    file = Path(path).expanduser()
    file_format = _detect_format(file)
    if file_format == "rds" and (imputation := read_mids(Imputation, file)) is not None:
        _check_no_table_options(file, data, options)
        return imputation
    if file_format in ("rds", "table"):
        original = read_table(data, **options) if isinstance(data, str | PathLike) else data
        return Imputation.from_long(read_table(file, **options), original)
    _check_no_table_options(file, data, options)
    if file_format == "archive":
        return _load_archive(file)
    if not trust_pickle:
        raise DataError(
            f"{file.name} looks like a pickle, and opening a pickle can run any code. If you "
            "trust its author, pass trust_pickle=True."
        )
    return read_pickle(file)


def _detect_format(file: Path) -> str:
    """Detect a file's format from its suffix and magic bytes."""
    if not file.is_file():
        raise DataError(
            f"{file} is a directory. Pass the path of a file."
            if file.is_dir()
            else f"There is no file {file}."
        )
    try:
        with file.open("rb") as stream:
            magic_bytes = stream.read(8)
    except OSError as error:
        raise DataError(f"{file.name} cannot be read: {error.strerror}.") from error
    suffix, suffixes = file.suffix.lower(), set(map(str.lower, file.suffixes))
    if magic_bytes.startswith(_PICKLE_MAGIC_BYTES):
        return "pickle"
    if suffix in (".rds", ".rda", ".rdata"):
        return "rds"
    if suffix == ".pbi" or is_archive(file):
        return "archive"
    # A text file can start with a compression magic number, such as "x^" in "x^2".
    if suffixes & _PICKLE_SUFFIXES or (
        get_decompressor(magic_bytes) and not suffixes & _TEXT_SUFFIXES
    ):
        return "pickle"
    return "table"


def _check_no_table_options(file: Path, data: Any, options: dict[str, Any]) -> None:
    if option_names := [*([] if data is None else ["data"]), *options]:
        raise ParameterError(
            f"{option_names[0]} applies only to stacked tables, and {file.name} "
            "has none. Remove it."
        )


def _load_archive(file: Path) -> Imputation:
    try:
        imputation = deserialize_imputation(Imputation, read_archive(file))
        check_consistency(imputation)
    except PybridgeError as error:
        raise type(error)(f"{file.name}: {error}") from None
    except Exception as error:
        # Each library raises its own, mostly undocumented, exceptions for corrupt input.
        raise DataError(
            f"{file.name} is damaged, or is not a saved imputation ({error}). "
            "Use another copy, or save it again."
        ) from error
    return imputation

"""Conversion of polars and Arrow tables to pandas, and back to their original types."""

from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import pandas as pd
import pyarrow as pa

from ..errors import DataError

_ARROW_STRING_TYPES = (pa.string(), pa.large_string())


class Container(NamedTuple):
    """The library and schema of the user's table.

    Attributes
    ----------
    library : str
        "pandas", "numpy", or a library that supports Arrow, such as "polars" or "pyarrow".
    schema : bytes
        The serialized Arrow schema, for a library that supports Arrow.
    """

    library: str = "pandas"
    schema: bytes = b""

    @classmethod
    def from_data(cls, data: object) -> Self:
        if isinstance(data, pd.DataFrame):
            return cls()
        if (table := _to_narwhals(data)) is None:
            return cls("pandas" if hasattr(data, "to_pandas") else "numpy")
        schema = table.head(0).to_arrow().schema
        return cls(table.implementation.value, schema.serialize().to_pybytes())

    def wrap(self, frame: pd.DataFrame) -> Any:
        """Convert `frame` to this library, with the original column types where possible."""
        if self.library in ("pandas", "numpy"):
            return frame if self.library == "pandas" else frame.to_numpy(copy=True)
        original_fields = {
            field.name: field for field in pa.ipc.read_schema(pa.py_buffer(self.schema))
        }
        arrays, fields = [], []
        for name, series in frame.items():
            array = pa.array(series, from_pandas=True)
            field = original_fields.get(name)
            if field is None or not _can_field_hold(field, array, self.library):
                field = pa.field(str(name), array.type)
            arrays.append(array.cast(field.type))
            fields.append(field)
        table = pa.Table.from_arrays(arrays, schema=pa.schema(fields))
        return nw.from_arrow(table, backend=self.library).to_native()  # type: ignore[arg-type]


def convert_foreign_table(data: object) -> pd.DataFrame | None:
    """Convert a polars or Arrow table to pandas. Return None for any other value."""
    if (table := _to_narwhals(data)) is None:
        return None
    arrow = table.to_arrow()
    # An unordered dictionary lists values by first occurrence, so it is treated as text.
    columns = [
        column.cast(arrow_type.value_type)
        if pa.types.is_dictionary(arrow_type := column.type) and not arrow_type.ordered
        else column
        for column in arrow.columns
    ]
    frame: pd.DataFrame = pa.table(columns, arrow.column_names).to_pandas(
        types_mapper=_get_pandas_dtype
    )
    return frame


def to_numpy_dtypes(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` without nullable or Arrow dtypes, which many model libraries reject."""
    converted = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
            series = frame.iloc[:, position]
            numpy_dtype = float if series.hasnans else dtype.numpy_dtype
            converted.isetitem(position, series.astype(numpy_dtype))  # type: ignore[arg-type]
    return converted


def _to_narwhals(data: Any) -> nw.DataFrame[Any] | None:
    table = nw.from_native(data, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise DataError("data is a lazy table, which has no values yet. Call its collect() first.")
    return table if isinstance(table, nw.DataFrame) else None


def _can_field_hold(field: Any, array: Any, library: Any) -> bool:
    """Return whether the type of `field` can represent `array`, which may have imputed values."""
    if array.null_count == len(array):
        return True
    if pa.types.is_dictionary(field.type) and field.type.ordered:
        # An Enum's categories are fixed in the field's metadata, so it cannot take a new one.
        (dtype,) = nw.from_arrow(pa.schema([field]).empty_table(), backend=library).schema.dtypes()
        values = array.drop_null().unique().to_pylist()
        return not isinstance(dtype, nw.Enum) or set(values) <= set(dtype.categories)
    # A column with no value has no type, or has been read as text.
    if pa.types.is_null(field.type) or (
        field.type in _ARROW_STRING_TYPES and pa.types.is_primitive(array.type)
    ):
        return False
    return bool(pa.types.is_floating(field.type) or not pa.types.is_floating(array.type))


def _get_pandas_dtype(arrow_type: Any) -> Any:
    """Return the lossless pandas dtype for an Arrow type, or None if the default is lossless."""
    if pa.types.is_integer(arrow_type):
        return pd.api.types.pandas_dtype(str(arrow_type).replace("u", "U").replace("int", "Int"))
    if pa.types.is_boolean(arrow_type):
        return pd.BooleanDtype()
    default_type_tests = (pa.types.is_floating, pa.types.is_dictionary, pa.types.is_null)
    return (
        None
        if arrow_type in _ARROW_STRING_TYPES or any(test(arrow_type) for test in default_type_tests)
        else pd.ArrowDtype(arrow_type)
    )

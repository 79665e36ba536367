"""Reading and writing of table files, and loading of R's data sets."""

from .atomic import atomic_path
from .datasets import load_dataset
from .options import ReadOptions
from .reading import read_source, read_table
from .table_file import TableFile
from .writing import check_writable, write_table

__all__ = [
    "ReadOptions",
    "TableFile",
    "atomic_path",
    "check_writable",
    "load_dataset",
    "read_source",
    "read_table",
    "write_table",
]

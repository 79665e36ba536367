"""Generation of translation.py and of the data files that it reads."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pybridge_impute as pbi

SCRIPT_NAME, DATA_DIRECTORY = "translation.py", "translation_data"
_PREAMBLE = f'''"""The imputations and models of an R script, from pybridge-impute audit."""

from math import inf, nan  # noqa: F401
from pathlib import Path

import numpy as np
import pandas as pd

import pybridge_impute as pbi

DATA = Path(__file__).with_name("{DATA_DIRECTORY}")


def load_stream(name, seed):
    """Return R's random stream in the state that it had at a call."""
    restored = pbi.RStream(seed)
    restored.state[:] = np.load(DATA / name)
    return restored
'''


class Translation:
    """A Python script that is built by running statements and appending those that succeed.

    Text from the R script enters it only through ``repr``.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        (directory / DATA_DIRECTORY).mkdir(parents=True)
        self._parts = [_PREAMBLE]
        self._variables: dict[str, str] = {}
        self._namespace: dict[str, Any] = {"__file__": str(directory / SCRIPT_NAME)}
        exec(_PREAMBLE, self._namespace)

    def run(self, variable: str, expression: str, comment: str = "") -> Any:
        """Assign an expression to a variable, and keep the statement if it runs."""
        statement = f"{variable} = {expression}"
        exec(statement, self._namespace)
        self._parts.append(f"# {comment}\n{statement}" if comment else statement)
        return self._namespace[variable]

    def append_line(self, line: str, *, separate: bool = False) -> None:
        """Append a line without running it. With `separate`, a blank line precedes it."""
        self._parts.append(line if separate else f"{self._parts.pop()}\n{line}")

    def store_table(self, key: str, frame: pd.DataFrame) -> str:
        """Store a table, and return the name of the variable that loads it."""
        return self._store(key, "data", "feather", frame.to_feather, "pd.read_feather")

    def store_mids(self, path: Path) -> str:
        """Store a mids object that no recorded call created, and return its variable's name."""
        return self._store(
            path.name, "mids", "rds", lambda target: shutil.copy(path, target), "pbi.load"
        )

    def get_value(self, variable: str) -> Any:
        return self._namespace[variable]

    def format_arguments(self, options: Mapping[str, Any], call_number: int) -> list[str]:
        """Format keyword arguments. Arrays and random states are saved in separate files."""
        return [
            f"{name}={self._format_literal(v, f'{name}_{call_number}.npy')}"
            for name, v in options.items()
        ]

    def collect_files(self) -> dict[str, bytes]:
        """Return the content of the script and of each file that it reads, by relative path."""
        data = {
            f"{DATA_DIRECTORY}/{f.name}": f.read_bytes()
            for f in (self._directory / DATA_DIRECTORY).iterdir()
        }
        return {SCRIPT_NAME: ("\n\n".join(self._parts) + "\n").encode()} | data

    def _store(
        self, key: str, stem: str, suffix: str, write: Callable[[Path], object], reader: str
    ) -> str:
        if key not in self._variables:
            variable = f"{stem}_{len(self._variables) + 1}"
            write(self._directory / DATA_DIRECTORY / f"{variable}.{suffix}")
            self.run(variable, f"{reader}(DATA / '{variable}.{suffix}')")
            self._variables[key] = variable
        return self._variables[key]

    def _format_literal(self, value: object, file: str) -> str:
        if isinstance(value, np.ndarray):
            np.save(self._directory / DATA_DIRECTORY / file, value)
            return f"np.load(DATA / {file!r})"
        if not isinstance(value, pbi.RStream):
            return repr(value)
        if value.is_unused:
            return f"pbi.{value!r}"
        np.save(self._directory / DATA_DIRECTORY / file, value.state)
        return f"load_stream({file!r}, {value.seed})"

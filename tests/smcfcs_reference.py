"""R's smcfcs in Debian's R, as a live reference for tests and benchmarks."""

import json
import subprocess
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import pandas as pd

RSCRIPT = Path("/usr/bin/Rscript")

# Serves one JSON request per line, and replies with the CPU seconds that it took.
_SERVER = """
suppressMessages({library(smcfcs); library(survival)})
cat(format(packageVersion("smcfcs")), "\\n")
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  request <- jsonlite::fromJSON(line)
  seconds <- 0
  if (is.null(request$example)) {
    arguments <- c(list(read.csv("input.csv")), request$arguments)
    set.seed(request$seed)
    seconds <- system.time(
      capture.output(imputed <- suppressWarnings(do.call(smcfcs, arguments)))
    )[[1]]
    result <- do.call(rbind, imputed$impDatasets)
  } else {
    result <- get(request$example, "package:smcfcs")
  }
  write.csv(result, "output.csv", row.names = FALSE)
  cat(seconds, "\\n")
  flush(stdout())
}
"""


class SmcfcsReference(AbstractContextManager):
    """One R process. `version` is empty if Debian's R or its smcfcs is absent."""

    def __init__(self):
        self._directory = tempfile.TemporaryDirectory()
        self._path = Path(self._directory.name)
        self.version, self.seconds, self._process = "", None, None
        if RSCRIPT.exists():
            (self._path / "server.R").write_text(_SERVER)
            self._process = subprocess.Popen(
                [RSCRIPT, "--vanilla", "server.R"],
                cwd=self._path,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self.version = self._process.stdout.readline().strip()

    def __exit__(self, *exception):
        if self._process:
            self._process.communicate()
        self._directory.cleanup()

    def _send_request(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        self.seconds = float(self._process.stdout.readline())
        return pd.read_csv(self._path / "output.csv")

    def load_example(self, name):
        """Return one of the package's synthetic tables."""
        return self._send_request(example=name)

    def impute(self, table, smtype, smformula, methods, *, m=5, seed=1):
        """Return `m` completed tables. `methods` has R's method for each incomplete column."""
        table.to_csv(self._path / "input.csv", index=False)
        method = [methods.get(label, "") for label in table]
        arguments = {"smtype": smtype, "smformula": smformula, "method": method, "m": m}
        stacked = self._send_request(arguments=arguments, seed=seed % 2**31)
        return [
            stacked[start : start + len(table)].set_axis(table.index)
            for start in range(0, len(stacked), len(table))
        ]

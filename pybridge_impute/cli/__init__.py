"""The ``pybridge-impute`` command: parse arguments, call the public API, print the result."""

import os
import sys
import warnings
from collections.abc import Sequence

from ..errors import ImputationWarning, PybridgeError
from .parser import build_parser

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    try:
        # Imported after parsing, so that --help does not import pandas.
        from ..r.runtime import disable_setup_retries
        from . import commands, console

        with warnings.catch_warnings(), disable_setup_retries():
            warnings.simplefilter("ignore", ImputationWarning)  # The notes are printed instead.
            warnings.showwarning = console.show_warning
            status = getattr(commands, f"run_{arguments.command.replace('-', '_')}")(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Prevent another flush to it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILURE
    except (PybridgeError, OSError) as error:
        console.print_error(error)
        return EXIT_FAILURE
    return status or 0

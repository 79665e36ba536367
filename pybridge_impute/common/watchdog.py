"""A script that cleans up after its parent process exits or is killed. See `create_scratch`.

Its argument is a directory. The last line of its standard input is a process group, or 0. When that
input closes, it kills the group and removes the directory.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_MAX_ATTEMPTS, _RETRY_SECONDS = 50, 0.1


def kill_process_group(pid: int) -> None:
    """Kill the leader of a process group, and all processes that it started."""
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
        else:
            os.killpg(pid, signal.SIGKILL)


def main() -> None:
    """Wait until standard input closes, and clean up."""
    # A batch scheduler sends SIGTERM to all processes of a job.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    directory, pids = sys.argv[1], ["0", *sys.stdin.read().split()]
    if pid := int(pids[-1]):
        kill_process_group(pid)
    for _ in range(_MAX_ATTEMPTS):  # A process that is still exiting may hold or create a file.
        shutil.rmtree(directory, ignore_errors=True)
        if not Path(directory).exists():
            break
        time.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    main()

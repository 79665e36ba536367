"""The progress display: one line on standard error, in a terminal or notebook.

The outermost `show_progress` block owns the line, and the innermost one determines its text.
"""

import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from time import monotonic

DELAY, REFRESH = 2.0, 0.25  # Seconds before the first update, and between updates.
_BAR_WIDTH = 20

_compilation_depth = 0  # numba compiles under one lock for all threads, and callees nest.


@dataclass
class Activity:
    """An operation in progress.

    Attributes
    ----------
    expected : float
        A rough estimate of its duration in seconds, used until its rate has been measured.
    hint : str
        Advice on a faster alternative.
    poll : callable, optional
        Called before each update, to report the progress of another process.
    """

    label: str
    expected: float = 0
    hint: str = ""
    poll: Callable[[], None] | None = None
    started: float = field(default_factory=monotonic)
    _first_report: tuple[float, float] | None = None  # Its time and completed fraction.
    _fraction: float = 0
    _end_time: float | None = None
    _may_stop_early: bool = False

    def report(self, done: float, total: float, *, may_stop_early: bool = False) -> None:
        """Record that `done` of `total` units are complete, and update the estimated end time."""
        now, fraction = monotonic(), done / total
        first_report = self._first_report  # The display thread can reset it.
        if first_report is None or fraction < self._fraction:  # A decrease means a restart.
            self._first_report, self._end_time = (now, fraction), None
        elif fraction > self._fraction:
            first_time, first_fraction = first_report
            self._end_time = now + (1 - fraction) * (now - first_time) / (fraction - first_fraction)
        self._fraction, self._may_stop_early = fraction, may_stop_early

    def describe(self, now: float) -> str:
        """Return the label, the elapsed time, any estimate of the remaining time, and the hint."""
        if _compilation_depth:
            self._first_report = self._end_time = None  # Compile time would distort the rate.
            estimate = "compiling, on first use only"
        elif self._end_time is not None and self._end_time > now:
            prefix = "at most" if self._may_stop_early else f"{self._fraction:.0%}, about"
            estimate = f"{prefix} {_format_duration(self._end_time - now)} left"
        elif self._end_time is None and self.started + self.expected > now:
            estimate = f"very roughly {_format_duration(self.started + self.expected - now)} left"
        else:
            estimate = ""
        elapsed = f"{self.label}: {_format_duration(now - self.started)} so far"
        return "; ".join(filter(None, [elapsed, estimate, self.hint]))


class _StatusLine(threading.Thread):
    """A thread that redraws the innermost activity, starting after `delay` seconds."""

    def __init__(self, delay: float) -> None:
        super().__init__(daemon=True)
        self.activities: list[Activity | None] = []  # None hides the line.
        self.finished, self._lock, self._width = threading.Event(), threading.Lock(), 0
        self._delay = delay

    def run(self) -> None:
        timeout = self._delay
        while not self.finished.wait(timeout):
            timeout = REFRESH
            with self._lock:
                for activity in filter(None, self.activities[-1:]):
                    if poll := activity.poll:
                        poll()
                    self._write(activity.describe(monotonic()))

    @contextmanager
    def show(self, activity: Activity | None) -> Iterator[None]:
        self._update_stack(lambda: self.activities.append(activity))
        try:
            yield
        finally:
            self._update_stack(self.activities.pop)

    def _update_stack(self, update: Callable[[], object]) -> None:
        with self._lock:
            update()
            if self._width and not any(self.activities[-1:]):
                self._write("")

    def _write(self, text: str) -> None:
        # A carriage return cannot overwrite a line that has wrapped.
        text = text[: shutil.get_terminal_size((120, 1)).columns - 1]
        print(f"\r{text:{self._width}}", end="" if text else "\r", file=sys.stderr, flush=True)
        self._width = len(text)


_LINE: ContextVar[_StatusLine | None] = ContextVar("line", default=None)
_HIDDEN = ContextVar("hidden", default=False)


@contextmanager
def _start_line(activity: Activity, delay: float) -> Iterator[_StatusLine]:
    line = _StatusLine(delay)
    try:
        with line.show(activity):
            line.start()
            yield line
    finally:
        line.finished.set()


@contextmanager
def show_progress(label: str) -> Iterator[None]:
    """Show `label`, the elapsed time and any estimate, `DELAY` seconds into the outermost block."""
    if _HIDDEN.get() or not _is_interactive():
        yield
    elif line := _LINE.get():
        with line.show(Activity(label)):
            yield
    else:
        with _start_line(Activity(label), DELAY) as line, _LINE.set(line):
            yield


@contextmanager
def show_task_progress(
    label: str, total: int, completed: int, is_enabled: bool | None
) -> Iterator[Callable[[], None]]:
    """Show a bar for `total` tasks, and yield the function to call when one more is complete.

    The progress of the tasks themselves is hidden. By default (`is_enabled` None) the bar is shown
    only in a terminal or notebook. Any other stream gets only the final line.
    """
    if is_enabled is None:
        is_enabled = _is_interactive() and not _HIDDEN.get()
    activity, counter = Activity(label), count(completed)

    def record_completion() -> None:
        done = next(counter)
        bar = "#" * (_BAR_WIDTH * done // max(total, 1))
        activity.label = f"{label} [{bar:-<{_BAR_WIDTH}}] {done}/{total}"
        activity.report(done, max(total, 1))

    record_completion()  # The initial state, from which the rate is measured.
    is_live = is_enabled and _is_interactive()
    with hide_progress():
        with _start_line(activity, 0) if is_live else nullcontext():
            yield record_completion
        if is_enabled:
            duration = _format_duration(monotonic() - activity.started)
            print(f"{activity.label} in {duration}", file=sys.stderr, flush=True)


@contextmanager
def hide_progress() -> Iterator[None]:
    """Clear the line and show no progress within the block."""
    line = _LINE.get()
    with _HIDDEN.set(True), line.show(None) if line else nullcontext():
        yield


@contextmanager
def mute_progress() -> Iterator[None]:
    """Keep the current activity on the line, and ignore progress reports within the block."""
    with _HIDDEN.set(True), _LINE.set(None):
        yield


def get_current_activity() -> Activity | None:
    """Return the activity that is being shown, if any."""
    line = _LINE.get()
    return line.activities[-1] if line and line.activities else None


def report_progress(done: float, total: float, *, may_stop_early: bool = False) -> None:
    """Record that `done` of `total` units of the current activity are complete."""
    if activity := get_current_activity():
        activity.report(done, total, may_stop_early=may_stop_early)


def report_compilation(depth_change: int) -> None:
    """Record that a compilation has started (1) or ended (-1), in any thread."""
    global _compilation_depth
    _compilation_depth += depth_change


def _is_interactive() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or bool(sys.stderr and sys.stderr.isatty())


def _format_duration(seconds: float) -> str:
    total_minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"

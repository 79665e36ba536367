"""A time budget for the optional checks."""

from time import monotonic


class TimeBudget:
    """A time budget that expires `seconds` after its creation."""

    def __init__(self, seconds: float) -> None:
        self._end = monotonic() + seconds

    @property
    def remaining_seconds(self) -> float:
        return max(self._end - monotonic(), 0)

    def split(self, part_count: float) -> TimeBudget:
        """Return a budget of the remaining time divided by `part_count`."""
        return TimeBudget(self.remaining_seconds / part_count)

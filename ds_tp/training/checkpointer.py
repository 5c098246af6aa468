"""When a run saves by the clock."""

import math
import time

_DEFAULT_MINUTES = 30
_MOST_SHARE = 0.02  # of a run's time, for the saves that nobody asked for


class SaveClock:
    """Counts from the end of the last save. `minutes` is `train.save_minutes`."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes = minutes
        self.restart()

    def restart(self, save_seconds: float = 0) -> None:
        """`save_seconds` is how long the save took that has just ended."""
        if self._minutes is None:
            wait = max(60 * _DEFAULT_MINUTES, save_seconds / _MOST_SHARE)
        else:
            wait = 60 * self._minutes or math.inf
        self._deadline = time.monotonic() + wait

    def is_due(self) -> bool:
        return time.monotonic() >= self._deadline

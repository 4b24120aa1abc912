"""What the learning rate has done since the loss was at its best."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

_RESTART = 1.5
_RESTART_PEAK = 2.0
"""A rate has restarted if it came back up by the first factor, and stays under the second times its peak."""


@dataclass(frozen=True)
class Rates:
    """The rate in each stretch of the run, or at each save of an older history."""

    before: list[float]
    """Up to when the loss was at its best."""
    since: list[float]

    @property
    def growth(self) -> float:
        """The highest rate since, over the highest before."""
        return max(self.since) / max(self.before) if self.since and any(self.before) else 1.0

    @property
    def leap(self) -> float:
        """Like `growth`, but only what the rate gained within two stretches. A warm-up gains little."""
        peaks = list(itertools.accumulate([*self.before, *self.since], max))[max(len(self.before) - 2, 1) :]
        return max((later / peak for peak, later in zip(peaks, peaks[2:], strict=False) if peak), default=1.0)

    @property
    def has_come_back_up(self) -> bool:
        """Whether the rate has fallen and risen again, as in a warm restart."""
        if not self.since or not any(self.before) or self.growth >= _RESTART_PEAK:
            return False
        after_peak = [*self.before[self.before.index(max(self.before)) :], *self.since]
        lows = itertools.accumulate(after_peak, min)
        rates_and_lows = list(zip(after_peak, lows, strict=True))[-len(self.since) :]
        return any(rate > _RESTART * low for rate, low in rates_and_lows)

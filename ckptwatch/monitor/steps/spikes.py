"""Tell a gross spike of the loss or the gradient from the noise of a healthy run."""

from __future__ import annotations

import statistics
from collections import deque
from typing import NamedTuple

_BLOCK = 32
_BLOCKS = 8
"""The highest value is remembered for so many blocks of so many passes."""
_SETTLED = 8
"""With fewer passes than this, the highest value so far says little about the tail."""
_TINY = 0.05
_SETTLED_WHEN_TINY = 64
"""A trained model's gradient norms may stay under the first value for so many passes before a hard sample."""

_GROSS = 100.0
"""Either signal alone is a spike if it is so many times its usual limit."""
_GRADIENT_RISE = 10.0
_LOSS_RISE = 2.0
"""Smaller rises count if both signals have them. A hard batch raises the gradient norm a few times."""
_ERRATIC = 30.0
"""A gradient norm whose peaks are so many times its median is that of single hard samples among easy ones."""
_ORDINARY = 1.0
"""Until a run has shown that it is not erratic, its usual limits are taken to be at least this."""
_RECURRENCES = 3
"""Once so many single batches have spiked, such batches are part of the data, like a rare class's."""
_BEARABLE_LOSS = 100.0
_BEARABLE_GRADIENT = 1000.0
"""A spike beyond so many times the usual limits is never taken for that."""
_BEARABLE_GROWTH = 10.0
"""Its loss may also be so many times that of an earlier hard batch."""


class Spike(NamedTuple):
    """What has spiked, each with the limit of its usual values. What has not spiked is None."""

    loss_limit: float | None
    gradient_limit: float | None


class _Signal:
    """The limit of a signal's usual magnitudes: the highest recent one, or the highest typical one ever.

    The second keeps a hard batch in a converged run from counting, since the run has been through worse.
    """

    def __init__(self) -> None:
        self.count = 0
        self.limit = 0.0
        self._block: list[float] = []
        self._peaks: deque[float] = deque(maxlen=_BLOCKS)
        self._highest_typical = 0.0
        self._allowed = 0.0

    def add(self, value: float) -> None:
        magnitude = abs(value)
        self.count += 1
        self._block.append(magnitude)
        if magnitude > self.limit:
            self.limit = magnitude
        if len(self._block) == _BLOCK:
            self._peaks.append(max(self._block))
            self._highest_typical = max(self._highest_typical, statistics.median(self._block))
            self.limit = max(*self._peaks, self._highest_typical)
            self._block = []

    @property
    def is_erratic(self) -> bool:
        """Whether even its highest typical value is far below its peaks, or too little is known to tell."""
        if self.count < (_SETTLED_WHEN_TINY if self.limit < _TINY else _SETTLED):
            return True
        return self.limit > _ERRATIC * (self._highest_typical or statistics.median(self._block or [0.0]))

    def allow(self, value: float) -> None:
        """From now on, a value is measured against at least this one."""
        self._allowed = max(self._allowed, value)

    def ratio(self, value: float | None, floor: float = 0.0) -> float:
        if value is None or not self.limit:
            return 0.0
        return value / max(self.limit, self._allowed, floor)


class SpikeDetector:
    """Compares each pass with the sound passes before it."""

    def __init__(self) -> None:
        self._loss = _Signal()
        self._gradient = _Signal()
        self._hard_batches: deque[tuple[float, float]] = deque(maxlen=_RECURRENCES)
        """The loss and the gradient norm of the latest ones."""

    def restart_gradients(self) -> None:
        """Further layers have begun to train, so the earlier norms are no measure."""
        self._gradient = _Signal()

    def check(self, loss: float | None, norm: float | None, has_known_cause: bool) -> Spike | None:
        """Whether these finite values spike. After a leap in the rate, either signal's rise is enough."""
        loss_ratio = self._loss.ratio(loss)
        gradient_ratio = self._gradient.ratio(norm)
        loss_rose = loss_ratio > _LOSS_RISE
        gradient_rose = gradient_ratio > _GRADIENT_RISE
        if not loss_rose and not gradient_rose:
            return None
        is_settled = self._loss.count >= _SETTLED and not self._gradient.is_erratic
        if not is_settled:
            loss_ratio = self._loss.ratio(loss, _ORDINARY)
            gradient_ratio = self._gradient.ratio(norm, _ORDINARY)
        # A loss that begins near zero, as a critic's does, soon grows manyfold.
        is_gross = gradient_ratio > _GROSS or (loss_ratio > _GROSS and self._loss.count >= _SETTLED)
        if not (is_gross or (is_settled and (has_known_cause or (loss_rose and gradient_rose)))):
            return None
        return Spike(self._loss.limit if loss_rose else None, self._gradient.limit if gradient_rose else None)

    def add_hard_batch(self, loss: float | None, norm: float | None) -> None:
        """Take in a spike that came between sound passes, so that its batch was the cause."""
        loss = abs(loss or 0.0)
        norm = norm or 0.0
        # While such batches are skipped, the model drifts away from them and their loss grows.
        hardest_loss = max((earlier for earlier, _ in self._hard_batches), default=0.0)
        most_loss = max(_BEARABLE_LOSS * max(self._loss.limit, _ORDINARY), _BEARABLE_GROWTH * hardest_loss)
        most_norm = _BEARABLE_GRADIENT * max(self._gradient.limit, _ORDINARY)
        if loss > most_loss or norm > most_norm:
            return
        self._hard_batches.append((loss, norm))
        if len(self._hard_batches) == _RECURRENCES:
            losses, norms = zip(*self._hard_batches, strict=True)
            self._loss.allow(max(losses))
            self._gradient.allow(max(norms))

    def add(self, loss: float | None, norm: float | None) -> None:
        """Take in the values of a sound pass."""
        if loss is not None:
            self._loss.add(loss)
        if norm is not None:
            self._gradient.add(norm)

"""Writes the loss, the gradient norm and the learning rate by step, with few points even in a long run.

Each event is made on the training thread, and TensorBoard shows only 1,000 points of a curve.
So a point is a single step only near the start of a run and around an incident or a peak. Elsewhere it is the
mean of a window of steps that widens as the run goes on.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ckptwatch.outputs.tensorboard.events import EventBuilder
from ckptwatch.schema.trace import Curves

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_STEPS_PER_WINDOW_STEP = 32
"""A window spans a 32nd of the steps before it. That makes about 400 points in a million steps."""
_DETAIL_STEPS = 8
"""This many steps before and after an incident or a peak get a point each."""
_DETAILS_PER_DOUBLING = 2
"""How many such places are shown in full each time that the run doubles in length: 40 in a million steps."""
_PEAK_FACTOR = 2.0
"""A peak is this many times higher than all recent values."""
_PEAK_DECAY = 0.99
"""At this rate a peak is forgotten, so that one of the same height counts again 70 steps later."""


class _StepRow(NamedTuple):
    step: int
    logger_step: int
    loss: float
    grad_norm: float
    lr: float
    stands_out: bool
    """Whether it is a peak, or the first of a stretch with NaN or Inf."""


class StepScalars:
    """Follows a run's steps, and makes the events under `ckptwatch_steps/`.

    Args:
        add_event: Takes each event.
    """

    def __init__(self, add_event: Callable[[Event], object]) -> None:
        self._add_event = add_event
        self._delayed: deque[_StepRow] = deque()
        """The latest rows. They wait, because what comes next may make them the lead-up to a peak."""
        self._window: list[_StepRow] = []
        self._detailed_spans: deque[range] = deque()
        self._detail_count = 0
        self._recent_loss = math.nan
        self._recent_grad_norm = math.nan
        self._was_broken = False

    def add(self, curves: Curves, logger_steps: np.ndarray) -> None:
        """Take in the next rows, each with the step under which the trainer's logger files it."""
        means = (curves.step, logger_steps, curves.loss, curves.grad_norm, curves.lr)
        extremes = (curves.loss_max, curves.grad_norm_max, curves.non_finite > 0)
        rows = zip(*(column.tolist() for column in (*means, *extremes)), strict=True)
        for step, logger_step, loss, grad_norm, lr, loss_max, grad_norm_max, is_broken in rows:
            is_peak = (
                loss_max > _PEAK_FACTOR * self._recent_loss > 0
                or grad_norm_max > _PEAK_FACTOR * self._recent_grad_norm > 0
            )
            stands_out = is_peak or (is_broken and not self._was_broken)
            if stands_out:
                self.show_detail_around(step)
                loss = loss_max
                grad_norm = grad_norm_max
            self._was_broken = is_broken
            self._recent_loss = _higher(self._recent_loss * _PEAK_DECAY, loss_max)
            self._recent_grad_norm = _higher(self._recent_grad_norm * _PEAK_DECAY, grad_norm_max)
            self._delayed.append(_StepRow(step, int(logger_step), loss, grad_norm, lr, stands_out))
            if len(self._delayed) > _DETAIL_STEPS:
                self._pass_on(self._delayed.popleft())

    def show_detail_around(self, step: int) -> None:
        """Give each step near this one a point, unless it is written already or the run has had too many."""
        if any(step in span for span in self._detailed_spans):
            return
        if self._detail_count < _DETAILS_PER_DOUBLING * math.log2(step + 2):
            self._detail_count += 1
            self._detailed_spans.append(range(step - _DETAIL_STEPS, step + _DETAIL_STEPS + 1))

    def drain(self) -> None:
        """Write all that is waiting, so that the curves reach the latest step."""
        while self._delayed:
            self._pass_on(self._delayed.popleft())
        self._close_window()

    def _pass_on(self, row: _StepRow) -> None:
        spans = self._detailed_spans
        while spans and spans[0].stop <= row.step:
            spans.popleft()
        if spans and row.step in spans[0]:
            self._close_window()
            self._write(row)
            return
        self._window.append(row)
        if row.step - self._window[0].step + 1 >= row.step // _STEPS_PER_WINDOW_STEP:
            self._close_window()

    def _close_window(self) -> None:
        """Write the window's mean or, since a mean would hide it, the row that stands out most."""
        window = self._window
        self._window = []
        if not window:
            return
        outstanding = [row for row in window if row.stands_out]
        if outstanding:
            self._write(max(outstanding, key=lambda row: _higher(row.grad_norm, 0.0)))
            return
        last = window[-1]
        loss = _finite_mean([row.loss for row in window])
        grad_norm = _finite_mean([row.grad_norm for row in window])
        self._write(_StepRow(last.step, last.logger_step, loss, grad_norm, last.lr, stands_out=False))

    def _write(self, row: _StepRow) -> None:
        builder = EventBuilder(row.logger_step, None)
        # TensorBoard marks a NaN on the curve with a triangle.
        builder.scalar("ckptwatch_steps/loss", row.loss)
        builder.scalar("ckptwatch_steps/grad_norm", row.grad_norm)
        if not math.isnan(row.lr):
            builder.scalar("ckptwatch_steps/lr", row.lr)
        self._add_event(builder.event)


def _higher(first: float, second: float) -> float:
    """Return the higher of two values, or the one that isn't NaN."""
    return first if first > second or math.isnan(second) else second


def _finite_mean(values: list[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else math.nan

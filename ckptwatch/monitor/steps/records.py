"""What is noted of each batch. A measurement stays on the device until its `Window` is fetched."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from array import array

    import numpy as np

Slot = int
"""A measurement's place in its window."""
NO_GRADIENT = -1.0
"""It stands among the norms for a parameter without a gradient."""


@dataclass(slots=True)
class InputField:
    """One tensor of a batch."""

    name: str
    """How to get at it, such as `batch['image']`."""
    numel: int
    has_samples: bool
    """Whether the fingerprint has one entry for each sample."""
    fingerprint: Slot
    norm: Slot | None
    """None for integers, which are ids or labels and have no scale."""


@dataclass(slots=True)
class GradientNorms:
    """The norms of some parameters' gradients."""

    columns: np.ndarray
    """The parameters' places in `Parameters.names`."""
    norms: Slot


@dataclass(slots=True)
class Update:
    """One call of an optimizer."""

    optimizer: int
    step: int
    """It differs between two calls of one optimizer, but not between two evaluations of a closure."""
    rates: list[float]
    """The learning rate of each parameter group."""
    rate_slots: dict[int, Slot]
    """For each group whose rate is a tensor, where that is."""
    is_skipped: bool = False
    """Whether ckptwatch has dropped the gradients."""


@dataclass(slots=True)
class Pass:
    """One backward pass, with the updates that came before the next. A batch without one has an empty one."""

    step: int
    """The number of optimizer steps that were completed before it."""
    loss: Slot | None = None
    gradients: list[GradientNorms] | None = None
    has_scaler: bool = False
    """Whether a GradScaler skips the update if the gradients are not finite."""
    scale: Slot | None = None
    """That scaler's scale, if it is known. The loss and the norms have been divided by it."""
    updates: list[Update] = field(default_factory=list)
    before_edits: list[GradientNorms] | None = None
    after_edits: list[GradientNorms] | None = None
    """Now and then, the gradients are measured both before and after the user's code can change them."""
    is_inspected: bool = False
    """Whether it has been searched for an incident before its window was read, as by the guard."""


@dataclass(slots=True)
class Batch:
    """One training batch."""

    step: int
    """The number of optimizer steps that were completed before it."""
    epoch: int | None
    index: int | None
    logger_step: int
    loss_factor: int = 1
    """What the trainer has divided the loss by."""
    is_accumulating: bool = False
    """Whether it is known that this batch's gradients will wait for those of the next."""
    number: int = 0
    """How many batches the tracer had seen before it."""
    is_reused: bool = False
    """Whether its tensors are the very objects of the batch before, so that it is repeated on purpose."""
    is_bad: bool = False
    """Whether ckptwatch has discarded its gradients, so that its loss says nothing of the weights."""
    end_step: int = 0
    """The number of optimizer steps that were completed at its end."""
    fields: list[InputField] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    """Only a validation batch has none."""
    loss: Slot | None = None
    """The loss that the training step returned, or else the last one that it backpropagated."""


@dataclass(slots=True)
class PassValues:
    """A pass, as read on the host."""

    batch: Batch
    step: int
    updates: list[Update]
    loss: float | None
    norms: np.ndarray
    """Each parameter's gradient norm on this rank."""
    norm: float | None
    """The norm of all those gradients together, or None if there are none."""
    has_scaler: bool
    scale: float | None
    is_inspected: bool
    kept_share: float | None
    """The norm after the user's edits over the norm before them, if both were measured."""
    kept_norm: float | None
    """The first of those two."""

    @property
    def is_finite(self) -> bool:
        """Whether the loss and the gradients are finite, as far as there are any."""
        return math.isfinite(self.loss or 0.0) and math.isfinite(self.norm or 0.0)

    @property
    def is_applied(self) -> bool:
        """Whether an optimizer has used the gradients. A GradScaler lets it do so only if they are finite."""
        if not self.updates or self.updates[0].is_skipped:
            return False
        if self.norm is None:
            return not self.norms.size  # Without parameters to look at, an update is taken on trust.
        return not self.has_scaler or math.isfinite(self.norm)


@dataclass(slots=True)
class BatchValues:
    """A batch, as read on the host."""

    batch: Batch
    loss: float | None
    passes: list[PassValues]
    fingerprints: dict[str, np.ndarray | array[float]]
    """By field. A sample's entry is not finite if one of its values is not."""
    scales: dict[str, float]
    """The root mean square of each field that has a scale."""
    has_updates: bool = field(init=False)
    applied_updates: int = field(init=False)
    highest_rate: float | None = field(init=False)
    is_skipped: bool = field(init=False)
    """Whether ckptwatch has kept it from the weights."""

    def __post_init__(self) -> None:
        self.has_updates = False
        self.applied_updates = 0
        self.is_skipped = self.batch.is_bad
        rates = []
        for one in self.passes:
            for update in one.updates:
                self.has_updates = True
                self.applied_updates += one.is_applied
                self.is_skipped |= update.is_skipped
                rates += update.rates
        self.highest_rate = max(rates) if rates else None

    @property
    def end_step(self) -> int:
        return self.batch.end_step

    @property
    def is_dropped(self) -> bool:
        """For a batch without an applied update: whether that is not for the sake of accumulation."""
        if self.batch.is_accumulating:
            return False
        return not math.isfinite(self.loss or 0.0) or any(
            one.updates or not one.is_finite for one in self.passes
        )

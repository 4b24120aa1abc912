"""Measure each training step on its device. An adapter calls this in the order of the methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ckptwatch.checkpoint import compat
from ckptwatch.monitor.devices import moved_to
from ckptwatch.monitor.steps import host
from ckptwatch.monitor.steps.graph import leaves_of
from ckptwatch.monitor.steps.guard import Guard
from ckptwatch.monitor.steps.inputs import InputMeter
from ckptwatch.monitor.steps.reader import StepReader
from ckptwatch.monitor.steps.records import Batch, GradientNorms, Pass, Update
from ckptwatch.monitor.steps.window import Window

if TYPE_CHECKING:
    from torch.amp import GradScaler
    from torch.optim import Optimizer

_SAMPLE_EVERY = 32
"""The batches between two second measurements of the gradients."""
_SAMPLED = 8
"""Which of those batches has one."""
_GRAPH_EVERY = 1024
"""The batches between two walks over the autograd graph, unless parameters are added."""
_VALIDATION_BATCHES = 4
"""How many batches of each validation are measured."""

OnLoss = Callable[[torch.Tensor | float, int], object]


class _Walk(NamedTuple):
    """The latest walk over the graph."""

    number: int
    """That of the batch."""
    trained: int
    """How many parameters were trained then."""


class Tracer:
    """Nothing here waits for the device or changes training, unless there is a guard.

    Args:
        reader: Gets the measurements.
        guard: It is given if bad steps must not reach the weights.
        on_loss: Gets a copy of each batch's loss, and what the trainer has divided it by.
    """

    def __init__(self, reader: StepReader, guard: Guard | None, on_loss: OnLoss) -> None:
        self.reader = reader
        self.guard = guard
        self.scaler: GradScaler | None = None
        """The adapter sets it, if training has one."""
        self.wants_gradients = False
        """Unless this is set, `after_backward` has nothing to do where the update is next."""
        self.step = 0
        self.epoch: int | None = None
        """Both are as of the end of the latest batch."""
        self._parameters = reader.parameters
        self._on_loss = on_loss
        self._inputs = InputMeter()
        self._optimizers: Sequence[Optimizer] = ()
        self._count = 0
        self._batch: Batch | None = None
        self._pass: Pass | None = None
        self._loss: torch.Tensor | float | None = None
        self._root: torch.Tensor | None = None
        """The loss itself, with its graph, while it is being backpropagated and if that is to be walked."""
        self._rerun: Callable[[], object] | None = None
        self._walked: _Walk | None = None

    def begin_batch(
        self,
        batch: Batch,
        data: object,
        optimizers: Sequence[Optimizer],
        rerun: Callable[[], object] | None = None,
    ) -> None:
        """`rerun` runs the forward pass on `data` again. It is called only if that went wrong."""
        if self._batch:  # An exception or a hook has cut the one before it short.
            self.end_batch(batch.step)
        batch.number = self._count
        self._count += 1
        self._batch = batch
        self._pass = None
        self._loss = None
        self._optimizers = optimizers
        self._rerun = rerun
        if self.guard:
            self.guard.follow(optimizers)
        self.reader.begin_batch(batch, data)
        self._inputs.measure(data, batch, self.reader.window)

    def before_backward(self, loss: torch.Tensor, step: int, is_scaled: bool) -> None:
        """Begin a pass. Of a closure's several evaluations within one step, only the first is one."""
        batch = self._batch
        if batch is None or (self._pass and self._pass.updates and self._pass.updates[-1].step == step):
            return
        one = self._begin_pass(batch, step)
        scale = compat.gradient_scale(self.scaler) if self.scaler else None
        if loss.numel() == 1:
            self._loss = _copy_of(loss, scale if is_scaled else None)
            one.loss = self.reader.window.put(self._loss)
        if scale is not None:
            one.has_scaler = True
            one.scale = self.reader.window.put(scale.clone())
        walked = self._walked
        # Each pass of the batch that was walked is walked too, since it may use other parameters.
        is_recent = walked is not None and 0 < batch.number - walked.number < _GRAPH_EVERY
        has_same_parameters = walked is not None and walked.trained == len(self._parameters.trained)
        if not (is_recent and has_same_parameters):
            self._root = loss
        self.wants_gradients = self._root is not None or batch.number % _SAMPLE_EVERY == _SAMPLED

    def after_backward(self, is_update_next: bool) -> None:
        """`is_update_next` promises that `before_update` will come before the gradients are clipped."""
        one = self._pass
        root = self._root
        self._root = None
        if self._batch is None or one is None or one.updates:
            return
        if root is not None:
            self._walk_graph(self._batch, root)
        if not is_update_next:
            one.gradients = self._measure(None)
            if self.guard:
                self.guard.inspect(self._batch, one, self._rerun)
        if self._batch.number % _SAMPLE_EVERY == _SAMPLED:
            one.before_edits = self._measure(None) if is_update_next else one.gradients

    def before_update(self, number: int, step: int) -> None:
        """The optimizer of that number is about to use the gradients. Without optimizers, the number is 0."""
        batch = self._batch
        if batch is None:
            return
        one = self._pass or self._begin_pass(batch, step)
        if one.updates and one.updates[-1].optimizer == number and one.updates[-1].step == step:
            return
        optimizer = self._optimizers[number] if self._optimizers else None
        update = _update_of(number, step, optimizer, self.reader.window)
        one.updates.append(update)
        one.has_scaler |= hasattr(optimizer, "found_inf")  # A GradScaler leaves the skipping to a fused one.
        if not one.gradients:
            one.gradients = self._measure(optimizer)
            one.after_edits = one.gradients
        elif one.before_edits and len(self._optimizers) == 1:
            one.after_edits = self._measure(optimizer)
        if self.guard and optimizer:
            self.guard.inspect(batch, one, self._rerun)
            update.is_skipped = self.guard.skip_if_bad(one, optimizer)

    def end_batch(self, step: int, returned_loss: torch.Tensor | None = None) -> None:
        """`returned_loss` stands for the batch, in place of the last one that was backpropagated."""
        batch = self._batch
        if batch is None:
            return
        self._batch = None
        self._rerun = None
        batch.end_step = step
        self.step = step
        self.epoch = batch.epoch
        one = self._pass or self._begin_pass(batch, batch.step)
        batch.loss = one.loss
        if returned_loss is not None:
            self._loss = _copy_of(returned_loss, None)
            batch.loss = self.reader.window.put(self._loss)
            if one.loss is None:
                one.loss = batch.loss
        if self._loss is not None and not batch.is_bad:
            self._on_loss(self._loss, batch.loss_factor)
        self.reader.end_batch(batch)

    def catch_up(self, step: int, with_ranks: bool) -> None:
        """Read all steps so far, which waits for the device. With `with_ranks`, every rank should be here."""
        self.reader.drain(step, with_ranks, None if self.guard else self._batch)

    def go_back_to(self, step: int) -> None:
        """The save at that step has been restored. The steps since are no measure for the next ones."""
        if self._batch:
            self._batch.is_bad = True
        self.reader.finder.go_back_to(step)
        if self.reader.log:
            self.reader.log.go_back()
        if self.guard:
            self.guard.go_back()

    def note_validation(self, data: object, index: int) -> None:
        """Measure a validation batch, whose scale should be that of the training batches."""
        if index < _VALIDATION_BATCHES and self._batch is None and self._count:
            batch = Batch(step=0, epoch=None, index=index, logger_step=0, number=self._count - 1)
            self._inputs.measure(data, batch, self.reader.window)
            self.reader.window.batches.append(batch)

    def _begin_pass(self, batch: Batch, step: int) -> Pass:
        self._pass = Pass(step)
        batch.passes.append(self._pass)
        return self._pass

    def _measure(self, optimizer: Optimizer | None) -> list[GradientNorms]:
        self._parameters.follow(self._optimizers)
        scale = compat.gradient_scale(self.scaler) if self.scaler else None
        if self.scaler and scale is not None:
            candidates = self._optimizers if optimizer is None else [optimizer]
            if any(compat.has_unscaled(self.scaler, each) for each in candidates):
                scale = None
        return self._parameters.measure(self.reader.window, scale)

    def _walk_graph(self, batch: Batch, loss: torch.Tensor) -> None:
        """Learn in which order the parameters are used, which tells where a NaN gradient begins."""
        if self._walked and self._walked.number != batch.number:
            self.reader.first_uses.clear()  # The orders of two batches cannot be compared.
        self._parameters.follow(self._optimizers)
        self._walked = _Walk(batch.number, len(self._parameters.trained))
        for leaf in leaves_of(loss):
            column = self._parameters.column_of.get(id(leaf.tensor))
            if column is not None:
                self.reader.first_uses[column] = leaf.first_use


def _copy_of(loss: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | float:
    """A captured graph writes every batch's loss to the same memory, so a reference would not do."""
    if scale is None and (number := host.number_in(loss)) is not None:
        return number
    loss = loss.detach()
    if type(loss) is not torch.Tensor and hasattr(loss, "to_local"):
        loss = loss.to_local()
    if loss.ndim:
        loss = loss.reshape(())
    return loss.clone() if scale is None else loss / moved_to(scale, loss.device)


def _update_of(number: int, step: int, optimizer: Optimizer | None, window: Window) -> Update:
    update = Update(number, step, [], {})
    for index, group in enumerate(optimizer.param_groups if optimizer else ()):
        rate = group.get("lr")
        if isinstance(rate, torch.Tensor):
            update.rate_slots[index] = window.put(_copy_of(rate, None))
            rate = None
        update.rates.append(float(rate or 0.0))
    return update

"""Tell the monitor of a plain loop's backward passes and optimizer steps, as a trainer's hooks would."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ckptwatch.activations.origin import call_on_batch
from ckptwatch.checkpoint import compat
from ckptwatch.monitor.request import LiveModel
from ckptwatch.monitor.steps.records import Batch
from ckptwatch.monitor.training import Training

if TYPE_CHECKING:
    from torch.amp import GradScaler


class LoopSteps:
    """The loop calls `take_batch`. The optimizers' steps and the backward passes are seen through hooks.

    Args:
        training: Gives what is to be told. It is first called at the first step.
        scaler: The loop's GradScaler, if that is known.
    """

    def __init__(self, training: Callable[[], Training], scaler: GradScaler | None) -> None:
        self.model: LiveModel | None = None
        self.epoch: int | None = None
        """That of the latest batch."""
        self.batches = 0
        """How many it has taken."""
        self._training = training
        self._scaler = scaler
        self._first_step = 0
        self._updates: Counter[int] = Counter()
        """How often each optimizer has stepped since `_first_step`."""
        self._step_hooks: list[RemovableHandle] = []
        self._followed: dict[int, torch.Tensor | None] = {}
        self._gradient_hooks: dict[int, RemovableHandle] = {}

    @property
    def step(self) -> int:
        """The number of optimizer steps so far. Of several optimizers, the busiest counts."""
        return self._first_step + max(self._updates.values(), default=0)

    @staticmethod
    @torch.compiler.disable
    def run_uncompiled(function: Callable[..., None], *arguments: object) -> None:
        """A loop may compile its whole step, and must not compile ckptwatch with it."""
        function(*arguments)

    def count_from(self, step: int) -> None:
        """Take the loop's own count of its steps, as a save or a resume gives it."""
        self._first_step = step
        self._updates.clear()

    def attach(self, model: LiveModel) -> None:
        """Hook into the model's optimizers, in place of any earlier ones."""
        if self.model and list(map(id, self.model.optimizers)) == list(map(id, model.optimizers)):
            return
        for hook in (*self._step_hooks, *self._gradient_hooks.values()):
            hook.remove()
        self._followed = {}
        self._gradient_hooks = {}
        self.model = model
        self._step_hooks = []
        for number, optimizer in enumerate(model.optimizers):
            if not compat.takes_step_hooks(optimizer):
                continue
            # A compiled optimizer must not compile the hook too.
            before_step = torch.compiler.disable(functools.partial(self._before_step, number))
            self._step_hooks.append(optimizer.register_step_pre_hook(before_step))

    def take_batch(
        self, loss: torch.Tensor | float, data: object, epoch: int | None, index: int | None
    ) -> None:
        """A backward pass is done. Call `end_batch` for the one before it first."""
        training = self._training()
        model = self.model
        self.epoch = epoch
        self.batches += 1
        with training:
            loss = torch.as_tensor(loss)
            if not training.is_following:
                training.follow(model, may_hide_scaler=self._scaler is None)
            tracer = training.tracer
            if tracer:
                tracer.scaler = self._scaler
                rerun = None
                if tracer.guard and model and data is not None:
                    rerun = functools.partial(call_on_batch, model.module, data)
                batch = Batch(self.step, epoch, index, logger_step=self.step)
                tracer.begin_batch(batch, data, model.optimizers if model else (), rerun)
                tracer.before_backward(loss, self.step, is_scaled=False)
                tracer.after_backward(is_update_next=False)
                if tracer.guard:  # The next forward pass comes before the next call.
                    tracer.guard.buffers.remember()
            else:
                training.tracker.add_loss(loss.detach().clone())
            if training.setup:
                training.setup.see_loss(loss)
            if not self._step_hooks:  # With no optimizer to watch, each batch is taken for a step.
                self._count_update(training, 0)

    def end_batch(self, training: Training) -> None:
        """Any optimizer step that belongs to the latest batch has been taken."""
        with training:
            if training.tracer:
                training.tracer.end_batch(self.step)

    def _count_update(self, training: Training, number: int) -> None:
        step = self.step
        self._updates[number] += 1
        if training.tracer:
            training.tracer.before_update(number, step)

    def _before_step(self, number: int, *hook_arguments: object) -> None:
        assert self.model is not None
        training = self._training()
        with training:
            training.tracker.before_step(self.model.module, self.model.optimizers, number)
            parameter = training.tracker.followed_parameter(number)
            if parameter is not self._followed.get(number):
                self._follow(number, parameter)
            step = self.step
            self._count_update(training, number)
            if training.setup:
                training.setup.before_step(self.model.optimizers, number, step)

    def _follow(self, number: int, parameter: torch.Tensor | None) -> None:
        """A tensor's hook runs before the new gradient is added, so it sees if the old one is still there."""
        self._followed[number] = parameter
        if number in self._gradient_hooks:
            self._gradient_hooks.pop(number).remove()
        if parameter is not None and parameter.requires_grad:
            hook = unserializable_hook(functools.partial(self._before_backward, number))
            self._gradient_hooks[number] = parameter.register_hook(hook)

    def _before_backward(self, number: int, gradient: torch.Tensor) -> None:
        training = self._training()
        with training:
            training.tracker.before_backward(number)

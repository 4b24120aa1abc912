"""Tell the monitor of Lightning's batches, backward passes and optimizer steps."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ckptwatch.integrations.lightning import compat
from ckptwatch.integrations.lightning import trainer as facts
from ckptwatch.integrations.lightning.rehearsal import run_forward
from ckptwatch.monitor.steps.records import Batch
from ckptwatch.monitor.training import Training

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from torch.optim import Optimizer


class StepRelay:
    """Each method is for the hook of the same name, and none raises."""

    def __init__(self, trainer: Trainer, training: Training) -> None:
        self.first_attributes: frozenset[str] = frozenset()
        """For `LiveModel`. The sanity check has run the module by the time of the first batch."""
        self._trainer = trainer
        self._training = training
        self._is_automatic = True
        self._is_first_backward = False
        self._first_step = trainer.global_step
        """The step at which the current batch began. Only a manual batch can change it midway."""
        self._is_update_next = False
        """Whether Lightning will call the optimizer straight after this batch's backward pass."""

    def on_train_batch_start(
        self, module: LightningModule, data: object, index: int, logger_step: int
    ) -> None:
        trainer = self._trainer
        training = self._training
        with training:
            if not training.is_following:
                training.follow(replace(facts.live_model(trainer), first_attributes=self.first_attributes))
            self._is_automatic = module.automatic_optimization
            self._is_first_backward = True
            self._first_step = trainer.global_step
            if training.setup and index == 0:
                training.setup.randomness.before_first_batch()
            tracer = training.tracer
            if tracer is None:
                return
            batch = Batch(self._first_step, trainer.current_epoch, index, logger_step)
            if self._is_automatic and trainer.accumulate_grad_batches > 1:
                batch.loss_factor = trainer.accumulate_grad_batches
                batch.is_accumulating = compat.is_accumulating(trainer)
            self._is_update_next = self._is_automatic and not batch.is_accumulating
            tracer.scaler = facts.scaler_of(trainer)
            rerun = None
            if tracer.guard:
                tracer.guard.buffers.remember()
                rerun = functools.partial(run_forward, trainer, data, index)
            tracer.begin_batch(batch, data, trainer.optimizers, rerun)

    def on_before_backward(self, loss: torch.Tensor) -> None:
        training = self._training
        with training:
            training.tracker.begin_pass(loss, self._trainer.optimizers, self._is_first_backward)
            self._is_first_backward = False
            step = self._first_step if self._is_automatic else self._trainer.global_step
            training.before_backward(loss, step, is_scaled=True)

    def on_after_backward(self) -> None:
        training = self._training
        if self._is_update_next and training.tracer and not training.tracer.wants_gradients:
            return
        with training:
            training.tracker.end_pass()
            if training.tracer:
                training.tracer.after_backward(self._is_update_next)

    def on_before_optimizer_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        trainer = self._trainer
        training = self._training
        with training:
            optimizers = trainer.optimizers
            if optimizer not in optimizers:
                return
            number = optimizers.index(optimizer)
            step = self._first_step if self._is_automatic else trainer.global_step
            training.before_update(module, optimizers, number, step)

    def on_train_batch_end(self, outputs: object) -> None:
        trainer = self._trainer
        training = self._training
        with training:
            if training.tracer:
                # What an automatic step returns is what was backpropagated, and that is known already.
                training.tracer.end_batch(
                    trainer.global_step, None if self._is_automatic else _loss_in(outputs)
                )
            elif (loss := _loss_in(outputs)) is not None:
                factor = trainer.accumulate_grad_batches if self._is_automatic else 1
                training.tracker.add_loss(loss.detach().clone(), factor)

    def on_validation_batch_start(self, data: object, index: int) -> None:
        training = self._training
        with training:
            if training.tracer:
                training.tracer.note_validation(data, index)
            if training.setup and index < 2:
                training.setup.validation.before_batch()

    def on_validation_batch_end(self) -> None:
        training = self._training
        with training:
            if training.setup:
                training.setup.validation.after_batch()


def _loss_in(outputs: object) -> torch.Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, dict) else None
    return loss if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None

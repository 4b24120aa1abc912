"""One run of one Trainer, on one rank: Lightning's events, translated for the monitor."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptwatch.history import History
from ckptwatch.integrations.lightning import compat, destinations, loggers, versions
from ckptwatch.integrations.lightning import trainer as facts
from ckptwatch.integrations.lightning.steps import StepRelay
from ckptwatch.integrations.lightning.trainee import LightningTrainee
from ckptwatch.monitor.options import Options
from ckptwatch.monitor.outbox import Output
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.request import Occasion, SaveRequest
from ckptwatch.monitor.resume import Resume
from ckptwatch.monitor.stale import stale_file
from ckptwatch.monitor.writers import Destination, WriteStyle
from ckptwatch.outputs.dashboards.output import add_dashboards
from ckptwatch.util.log import Failures, say

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Session:
    """It begins with a `fit`, and goes on through later saves and fits of the same model and Trainer."""

    def __init__(
        self,
        trainer: Trainer,
        history: History,
        options: Options,
        ranks: Ranks,
        failures: Failures,
        resume: Resume | None,
    ) -> None:
        self.trainer = trainer
        self.module = weakref.ref(trainer.lightning_module)
        self.logger_step = max(compat.logger_step(trainer) - 1, 0)
        """That of the latest batch. Lightning's own counter has moved on by the end of an epoch."""
        self.last_saved_step: int | None = None
        self.has_ended = False
        """`on_fit_end` has been called, though the Trainer may still call itself running."""
        self.has_trained_to_end = False
        """The last batch is done. Hooks may now load other weights, and save those."""
        self.has_validated = False
        """A validation has ended, and no batch has begun since."""
        self._failures = failures
        self._has_said_stopping = False
        outputs: list[Output] = []
        with failures.guard("write to a logger"):
            if ranks.is_leader:
                outputs = loggers.outputs_for(trainer, history, options, resume and resume.state.get("board"))
        self.monitor = options.monitor(history, ranks, outputs, failures)
        self._trainee = LightningTrainee(trainer)
        self.monitor.autopilot.trainee = self._trainee
        self.steps = StepRelay(trainer, self.monitor.training)
        self._async_saves = destinations.AsyncSaves(self.monitor, self._announce_if_idle)
        if resume:
            self.monitor.check_and_resume(resume, facts.live_model(trainer))
        add_dashboards(self.monitor, loggers.dashboards_of(trainer), options.policy, failures)
        if self.is_training() and ranks.is_leader and (remedy := facts.why_no_saves(trainer)):
            say(f"this Trainer saves no checkpoint, so there will be no file to resume from. {remedy}")

    def state(self) -> dict[str, object]:
        state = {**self.monitor.state(), "logger_step": self.logger_step}
        with self._failures.guard("store its state in the checkpoint"):
            if self.monitor.ranks.is_leader:
                state["board"] = loggers.board_folder(self.trainer, self.monitor.history)
        return state

    def is_continued_by_fit(self) -> bool:
        """Whether the `fit` that is starting trains the same model on from where it was."""
        is_same_model = self.module() is self.trainer.lightning_module
        return is_same_model and self.trainer.global_step >= (self.last_saved_step or 0)

    def reading(self) -> contextlib.AbstractContextManager[History]:
        """While training, this does not wait for an async save."""
        if not self.is_training():
            self._wait_for_async_saves()
        return self.monitor.reading()

    def save(
        self, checkpoint: dict[str, object], path: str | None, write: Callable[[object, str | None], object]
    ) -> None:
        """`write` takes what to write, and a path if it is to go elsewhere than to `path`."""
        request = self._request(checkpoint, path)
        self.last_saved_step = request.step
        self.monitor.prepare(request)
        plugin = None if request.live.is_sharded else destinations.async_plugin(self.trainer)
        if plugin and self.monitor.ranks.is_leader:
            if not versions.clones_async_saves(self.trainer):
                with self._failures.guard("copy the tensors before an async save", request.not_checked):
                    checkpoint = destinations.copied_to_host(checkpoint)
            self._async_saves.hand_over(request, plugin, lambda: write(checkpoint, None))
        elif plugin and self._async_saves.check_replicas(request):
            write(checkpoint, None)
        else:
            style = destinations.strategy_style(self.trainer)
            if style is WriteStyle.COLLECTIVE and (plugin or request.occasion is Occasion.EMERGENCY):
                style = WriteStyle.FIXED  # Rank 0 cannot be waited for.
            self.monitor.saves.save(request, Destination(path, style, functools.partial(write, checkpoint)))
        self._announce_if_idle()
        # Set at once, `should_stop` takes effect before the next batch and not after it.
        if request.occasion is Occasion.TRAINING and self.monitor.is_stop_due(request.step):
            self.trainer.should_stop = True

    def remove(self, path: str, delete: Callable[[], object]) -> None:
        self.monitor.saves.remove(path, delete)
        self._announce_if_idle()

    def after_batch(self) -> None:
        """Act at once on what the steps have shown, so that no further batch is trained."""
        try:
            self.monitor.after_batch(self._live_request)
        except Exception as error:  # `Failures.guard` would do the same, but is too slow for every batch.
            self._failures.note("check the weights in memory", error)
        self.at_boundary()

    def check_if_overdue(self) -> None:
        """After an epoch or a validation, when the Trainer has had its chance to save."""
        self.has_validated = False
        self.monitor.check_if_overdue(self.trainer.global_step, self._live_request)

    def check_final_weights(self, is_together: bool) -> None:
        """When training ends. After an exception, the ranks may be anywhere."""

        def describe() -> SaveRequest:
            request = self._live_request()
            request.reloaded |= is_together and facts.swaps_weights_at_end(self.trainer)
            return request

        self.has_trained_to_end = is_together
        self._wait_for_async_saves()
        self.monitor.autopilot.stand_down()
        self.monitor.check_at_end(self.trainer.global_step, describe, is_together)

    def at_boundary(self) -> None:
        """Between batches. By now Lightning has removed what the last save displaced."""
        if self.monitor.is_idle:
            return
        reason = self.monitor.at_boundary(self.trainer.global_step)
        if reason is None:
            return
        self.trainer.should_stop = True
        if self.monitor.ranks.is_leader and not self._has_said_stopping:
            self._has_said_stopping = True
            when = "" if compat.may_stop_now(self.trainer) else " once min_epochs and min_steps allow"
            say(f"stopping{when}, as {reason}")

    def finish(self) -> None:
        """At the end of `fit`."""
        self.has_ended = True
        self._wait_for_async_saves()
        with self._failures.guard("check last.ckpt"), self.monitor.reading() as history:
            lasts = facts.last_checkpoint_paths(self.trainer)
            stale = [stale_file(history, path, self.trainer.global_step) for path in lasts]
            self.monitor.flag_stale_files([file for file in stale if file])
        self.monitor.finish_outputs()
        self.at_boundary()
        self.end_training()
        if (
            self.last_saved_step is None
            and self.monitor.ranks.is_leader
            and not facts.why_no_saves(self.trainer)
        ):
            say("this run saved no checkpoint. Look at ModelCheckpoint's interval, monitor and save_top_k.")

    def end_training(self) -> None:
        """At the end of `fit`, also if an exception has ended it."""
        self._wait_for_async_saves()
        self.monitor.end_training()
        self._has_said_stopping = False

    def is_in_fit(self) -> bool:
        """Whether a `fit` has not come to its regular end. It may have been interrupted."""
        return not self.has_ended and self.trainer.state.fn == "fit"

    def is_training(self) -> bool:
        state = self.trainer.state
        return not self.has_ended and state.status == "running" and state.fn == "fit"

    def _announce_if_idle(self) -> None:
        """Outside of `fit`, no batch boundary will come. In a `test`, Lightning's `teardown` will."""
        is_testing = self.trainer.state.status == "running" and self.trainer.state.fn != "fit"
        if not self.is_training() and not is_testing:
            self.monitor.announce(is_final=True)

    def _wait_for_async_saves(self) -> None:
        self._async_saves.wait(destinations.async_plugin(self.trainer))

    def _request(self, checkpoint: dict[str, object], path: str | None) -> SaveRequest:
        trainer = self.trainer
        step = checkpoint.get("global_step")
        epoch = checkpoint.get("epoch")
        request = SaveRequest(
            path,
            step if isinstance(step, int) else trainer.global_step,
            checkpoint,
            epoch=epoch if isinstance(epoch, int) else trainer.current_epoch,
            logger_step=self.logger_step,
            occasion=self._occasion(path),
            has_all_metrics=True,
            averaged=facts.averages_weights(trainer),
            needs_optimizer=True,
        )
        return self._with_model(request)

    def _live_request(self) -> SaveRequest:
        request = SaveRequest(
            None,
            self.trainer.global_step,
            None,
            epoch=self.trainer.current_epoch,
            logger_step=self.logger_step,
            occasion=Occasion.LIVE_CHECK,
            has_all_metrics=True,
        )
        return self._with_model(request)

    def _with_model(self, request: SaveRequest) -> SaveRequest:
        with self._failures.guard("read the state of training", request.not_checked):
            request.model = facts.live_model(self.trainer)
            if self.monitor.ranks.is_leader:
                self._add_facts(request)
        return request

    def _add_facts(self, request: SaveRequest) -> None:
        trainer = self.trainer
        if trainer.state.fn != "fit":  # As after `test(ckpt_path="best")`.
            request.reloaded = bool(trainer.ckpt_path) or trainer.lightning_module is not self.module()
        request.reloaded |= facts.holds_swa_average(trainer)
        if facts.partitions_optimizer(trainer):
            request.not_checked.append(
                "Only rank 0's part of the optimizer's state was scanned, because ZeRO partitions it. "
                "Run 'ckptwatch check' on the folder of the saves to scan all of it."
            )
        request.progress = facts.progress(trainer)
        request.is_final = self.has_trained_to_end
        request.metrics = facts.metrics(trainer)
        for name in self._trainee.abandoned_metrics():
            request.metrics.pop(name, None)
        own_step = request.metrics.get("step")  # Logging this name changes the loggers' axis.
        if own_step and own_step.value is not None:
            request.logger_step = int(own_step.value)

    def _occasion(self, path: str | None) -> Occasion:
        if self.trainer.interrupted or (path and facts.is_requeue_save(path)):
            return Occasion.EMERGENCY
        return Occasion.TRAINING if self.is_training() else Occasion.AFTER_TRAINING

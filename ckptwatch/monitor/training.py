"""All that the monitor knows of the training between its saves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING

from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.history import History
from ckptwatch.monitor import replicas
from ckptwatch.monitor.outbox import Outbox
from ckptwatch.monitor.parts import ModelParts
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.request import LiveModel, Occasion, Role, SaveRequest
from ckptwatch.monitor.tracker import Tracker
from ckptwatch.monitor.training_state import TrainingState
from ckptwatch.policy import Policy
from ckptwatch.schema.incidents import Incident
from ckptwatch.schema.parameters import GradientColumns
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.steps import StepSummary
from ckptwatch.schema.trace import Trace
from ckptwatch.util.garbage import collector_paused
from ckptwatch.util.log import Failures

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.optim import Optimizer

    from ckptwatch.monitor.setup.reader import SetupReader
    from ckptwatch.monitor.steps.log import StepLog
    from ckptwatch.monitor.steps.tracer import Tracer


class Training:
    """Holds the tracker, the tracer and the reader of the set-up, which an adapter tells of each step.

    It does so inside `with training:`, which is `Failures.guard` for calls that come at every step. That is
    quicker, and it makes the reports say that the trace has a gap.

    Args:
        history: Has the steps from before a resume.
        policy: Says whether steps are traced, and what to do about a bad one.
        ranks: This process's place in the run.
        outbox: Gets the steps.
        failures: Gets ckptwatch's own failures.
        on_incident: Gets each incident, on the leader.
    """

    def __init__(
        self,
        history: History,
        policy: Policy,
        ranks: Ranks,
        outbox: Outbox,
        failures: Failures,
        on_incident: Callable[[Incident], object],
    ) -> None:
        self.tracker = Tracker()
        self.tracer: Tracer | None = None
        self.setup: SetupReader | None = None
        """Only the leader has one."""
        self.resumed_save: Snapshot | None = None
        """The save that training has resumed from, until the first batch."""
        self._history = history
        self._policy = policy
        self._ranks = ranks
        self._outbox = outbox
        self._failures = failures
        self._on_incident = on_incident
        self.is_following = False
        self._gap: str | None = None
        self._expected: str | None = None
        self._resumed: tuple[int, StepSummary | None] | None = None
        self._stored_batches = 0

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception):
            self._gap = self._failures.note("follow training", error)
        return isinstance(error, Exception)

    def follow(self, model: LiveModel | None, may_hide_scaler: bool = False) -> None:
        """Begin to trace the steps, unless the policy says not to. Every rank calls this before its first."""
        self.is_following = True
        if model and self._ranks.is_leader:
            from ckptwatch.monitor.setup.reader import SetupReader  # This imports torch.

            with self:
                self.setup = SetupReader(model, self.resumed_save)
        self.resumed_save = None
        if not self._policy.steps.enabled:
            return
        from ckptwatch.monitor.steps.build import build_tracer  # This imports torch.

        with self:
            self.tracer = build_tracer(
                model,
                self._policy,
                self._ranks,
                self._failures,
                folder=self._history.store.folder if self._history.store else None,
                may_hide_scaler=may_hide_scaler,
                on_loss=self.tracker.add_loss,
                on_incident=self._on_incident,
                on_steps=self._outbox.put_steps,
            )
            if self.tracer.guard:
                self.tracer.guard.on_skip = self.tracker.take_back_step
                self.tracer.guard.doubts_first_step = self._policy.on_bad_step == "skip"
            self.tracer.reader.finder.is_change_planned = self._expected is not None
            self._outbox.trace = self._trace
            self._continue_steps()

    def before_backward(self, loss: torch.Tensor, step: int, is_scaled: bool) -> None:
        """A trainer is about to backpropagate `loss`. `is_scaled` says that a GradScaler has scaled it."""
        self.tracker.before_backward()
        if self.tracer:
            self.tracer.before_backward(loss, step, is_scaled)
        if self.setup:
            self.setup.see_loss(loss)

    def before_update(
        self, module: nn.Module, optimizers: Sequence[Optimizer], number: int, step: int
    ) -> None:
        """A trainer is about to call the optimizer of that number."""
        self.tracker.before_step(module, optimizers, number)
        if self.tracer:
            self.tracer.before_update(number, step)
        if self.setup:
            self.setup.before_step(optimizers, number, step)

    def go_on_from(self, step: int, saved: Snapshot | None) -> None:
        """On the leader: the steps that follow continue those up to the history's latest save."""
        self._resumed = (step, saved.steps if saved else None)
        with self:
            self._continue_steps()

    def note_save(self, request: SaveRequest) -> None:
        """On every rank: a recovery may come back to this save."""
        if self.tracer and self._policy.recovers and request.occasion is Occasion.TRAINING:
            with self:
                self.tracer.reader.finder.remember(request.step)

    def expect(self, reason: str) -> None:
        """A change is planned. Until the next save, surprises are notes, and a spike is no incident."""
        self._expected = reason
        if self.tracer:
            self.tracer.reader.finder.is_change_planned = True

    def end_expectation(self, step: int) -> None:
        """A save has taken in the planned change, if there was one."""
        if self._expected is not None and self.tracer:
            self.tracer.reader.finder.restart()
            if log := self._summed_log():
                log.summariser.mark_change(step)
        self._expected = None

    def catch_up(self, step: int, with_ranks: bool) -> None:
        """Read the steps so far, which waits for the device. With `with_ranks`, every rank should be here."""
        if self.tracer:
            with self:
                self.tracer.catch_up(step, with_ranks)

    @collector_paused()
    def read(self, request: SaveRequest) -> None:
        """On the leader: fill in what the request's `live` says of training."""
        live = request.live
        live.expected = self._expected
        model = request.model
        parts = ModelParts(model.module) if model else None
        with self._failures.guard("read the state of training", request.not_checked):
            live.loss = self.tracker.loss()
            live.training = self.state_of(model, parts)
            if request.occasion is not Occasion.LIVE_CHECK:
                self.tracker.note_save()
            if request.content and model and model.replicas:
                checkpoint = open_checkpoint(request.content, packs_state=True)
                live.replica_names = replicas.saved_names(model.replicas, checkpoint)
        if self.setup and model:
            is_save = request.occasion is not Occasion.LIVE_CHECK and request.role is Role.SAVE
            with self._failures.guard("read how the run is put together", request.not_checked):
                live.setup = self.setup.read(model, request.content if is_save else None, parts)
        if log := self._summed_log():
            with self:
                live.steps = log.summariser.summary()
        if self._gap:
            request.not_checked.append(self._gap)

    def new_trace(self) -> tuple[str, Trace] | None:
        """On the leader: the steps so far and their name, unless they have been handed out before."""
        with self:
            log = self._summed_log()
            if self.tracer and log and self.tracer.reader.settled != self._stored_batches:
                self._stored_batches = self.tracer.reader.settled
                if trace := self._trace():
                    self._history.trace_name = log.trace.name
                    return log.trace.name, trace
        return None

    def state_of(self, model: LiveModel | None, parts: ModelParts | None = None) -> TrainingState | None:
        if model is None or model.hides_parameters or not model.optimizers:
            return None
        parts = parts or ModelParts(model.module)
        gradients = GradientColumns.blank(len(parts.parameters))
        if self.tracer and (log := self._summed_log()):
            gradients = log.gradients.columns(self.tracer.reader.parameters.numbers_of(parts.own_names))
        return self.tracker.training_state(parts, model.optimizers, gradients)

    def _summed_log(self) -> StepLog | None:
        """The leader's log, with all settled steps summed up."""
        log = self.tracer.reader.log if self.tracer else None
        if log:
            with self:
                log.sum_up()
        return log

    def _trace(self) -> Trace | None:
        log = self._summed_log()
        return log.trace.trace() if log else None

    def _continue_steps(self) -> None:
        log = self._summed_log()
        if log is None or self._resumed is None:
            return
        step, summary = self._resumed
        self._resumed = None
        log.summariser.continue_from(summary or StepSummary())
        if self._trace() is None and (trace := self._history.trace()):
            log.trace.continue_from(trace, step)

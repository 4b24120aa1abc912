"""Decide when a run goes back to a save, and take every rank there together."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptwatch.checkpoint import compat
from ckptwatch.monitor.outbox import Outbox
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.recorder import Recorder
from ckptwatch.monitor.recovery import cause as causes
from ckptwatch.monitor.recovery.cause import Cause
from ckptwatch.monitor.recovery.ledger import Ledger
from ckptwatch.monitor.recovery.rewind import rewind
from ckptwatch.monitor.recovery.trainee import Trainee
from ckptwatch.monitor.recovery.verify import require_as_recorded
from ckptwatch.monitor.training import Training
from ckptwatch.monitor.turns import Turns
from ckptwatch.schema.findings import Report, SavedFile
from ckptwatch.schema.incidents import Incident
from ckptwatch.util import paths
from ckptwatch.util.errors import CkptWatchError
from ckptwatch.util.log import Failures, say
from ckptwatch.util.text import printable

if TYPE_CHECKING:
    from ckptwatch.monitor.recovery.rates import RunRates
    from ckptwatch.monitor.recovery.restore import Restoration

_REMEMBERED_INCIDENTS = 256


@dataclass(frozen=True)
class RestoreOrder:
    """What the leader tells every rank to restore."""

    save: str
    file: SavedFile
    failed_attempts: int
    scale: float | None
    """The GradScaler's scale at that save. Damage has often driven it down since."""


@dataclass
class Outcome:
    """What became of a call for a recovery."""

    obstacles: list[str] = field(default_factory=list)
    """Why the run could not go back, or not to a later save, as sentences."""
    is_mixed: bool = False
    """Whether a file failed while it was being copied, so that the weights are neither old nor new."""


class Autopilot:
    """Keeps count of the skipped steps, and recovers where the policy says so. Every rank has one.

    Args:
        recorder: Has the policy, the history and the rules' past.
        training: Knows of the steps.
        ranks: This process's place in the run.
        outbox: Gets the incidents.
        turns: Guards the history.
        failures: Gets ckptwatch's own failures.
        on_recovery: Called on every rank with the step, once the run has gone back.
    """

    def __init__(
        self,
        recorder: Recorder,
        training: Training,
        ranks: Ranks,
        outbox: Outbox,
        turns: Turns,
        failures: Failures,
        on_recovery: Callable[[int], object],
    ) -> None:
        self.trainee: Trainee | None = None
        """The adapter sets it. Without one, nothing is restored."""
        self._recorder = recorder
        self._history = recorder.judge.history
        self._policy = recorder.judge.policy
        self._training = training
        self._ranks = ranks
        self._outbox = outbox
        self._turns = turns
        self._failures = failures
        self._on_recovery = on_recovery
        self._demands: dict[str, str] = {}
        self._ledger = Ledger(self._policy.recovery)
        self._rates: RunRates | None = None
        self._cause: Cause | None = None
        self._incidents: deque[Incident] = deque(maxlen=_REMEMBERED_INCIDENTS)
        self._is_over = False
        self._has_told_of_pile = False
        self._step = 0

    @property
    def is_called_for(self) -> bool:
        """On the leader: whether something is waiting for a recovery."""
        return self._cause is not None and self.trainee is not None and not self._is_over

    def is_ready(self, step: int) -> bool:
        """On the leader: whether the time is right. A spike in the rate gets a while to pass."""
        return not (self._rates and self._rates.is_spiking(step))

    def take_demands(self) -> dict[str, str]:
        """On the leader: `stop` or `raise` if the run must end, each with its reason as a clause."""
        demands = self._demands
        self._demands = {}
        return demands

    def follow(self, step: int) -> None:
        """Every rank calls this between batches."""
        self._step = step
        if self.trainee is None or not self._policy.recovers:
            return
        with self._training:
            if self._rates is None:
                from ckptwatch.monitor.recovery.rates import RunRates  # This imports torch.

                self._rates = RunRates(self._training.tracker.step_factors)
            self._rates.follow(self.trainee.optimizers(), step)

    def note(self, report: Report) -> None:
        """On the leader: take in a verdict."""
        self._cause = self._cause or causes.damage_in(report, self._history, self._policy)

    def note_incident(self, incident: Incident) -> None:
        """On the leader: take in a bad step."""
        guard = self._training.tracer and self._training.tracer.guard
        if incident.action != "skip" or not guard:
            return
        self._incidents.append(incident)
        self._ledger.add_skip(guard.latest_bad_step)
        if incident.applied and self._policy.on_error == "recover":  # The rate leapt before it showed.
            self._cause = self._cause or causes.harm_of(incident)
        if steps := self._ledger.take_pile():
            self._act_on_pile(causes.pile_of(steps, self._incidents))

    def recover(self, step: int) -> None:
        """Every rank calls this between batches. If it fails, the leader demands the end of the run."""
        outcome = Outcome()
        self._training.catch_up(step, with_ranks=True)
        cause = self._cause
        self._cause = None
        with self._turns.inside(), self._ranks.at_work():
            order = self._restore_any(cause, step, outcome)
            remarks = self._carry_on(order, step) if order else []
            if cause and order:
                self._record_recovery(cause, order, step, [*remarks, *outcome.obstacles])
            elif cause:
                self._give_up(cause, step, outcome)
        if order:
            self._on_recovery(step)

    def end_training(self) -> None:
        """Say what has been done, and forget it."""
        if summary := self._ledger.summary(self._step):
            say(summary)
        self._ledger = Ledger(self._policy.recovery)
        self._cause = None
        self._is_over = False

    def stand_down(self) -> None:
        """No step is left in which to make up for a recovery, so damage that shows from now on stays."""
        self._is_over = True

    def _act_on_pile(self, cause: Cause) -> None:
        """Skips that pile up count as an error."""
        action = self._policy.on_error
        if action == "recover":
            self._cause = self._cause or cause
        elif action in ("stop", "raise"):
            self._demands.setdefault(action, cause.clause)
        elif action == "warn" and not self._has_told_of_pile:
            self._has_told_of_pile = True
            say(f"{cause.clause}\n  Skipping cures no lasting fault. With on_error: stop, the run ends.")

    def _restore_any(self, cause: Cause | None, step: int, outcome: Outcome) -> RestoreOrder | None:
        """Try one file after another, until every rank has restored the same one."""
        orders = iter(self._orders_for(cause, outcome) if cause else ())
        while order := self._ranks.broadcast(("restore", step), next(orders, None), is_required=True):
            restoration, obstacle = self._prepare(order)
            obstacle = self._on_any_rank(obstacle, step)
            if restoration and not obstacle:
                outcome.is_mixed = True
                obstacle = self._on_any_rank(_obstacle_to(restoration.apply), step)
            if not obstacle:
                outcome.is_mixed = False
                return order
            outcome.obstacles.append(f"{paths.shown(order.file.path)} could not be restored. {obstacle}")
        return None

    def _orders_for(self, cause: Cause, outcome: Outcome) -> list[RestoreOrder]:
        orders = []
        with self._failures.guard("look for the save to go back to"), self._turns.exclusive():
            if self._rates and (leapt_at := self._rates.leapt_at) is not None:
                cause = causes.beginning_by(cause, leapt_at)
            for report, file in causes.files_for(cause, self._history):
                failed = self._ledger.failed_attempts(report.step, cause.began)
                if failed >= self._policy.recovery.max_attempts:
                    noun = "recovery has" if failed == 1 else "recoveries in a row have"
                    outcome.obstacles.append(f"The fault is lasting: {failed:,} {noun} not got past it.")
                    break
                steps = self._history.snapshot(report.id, arrays=False).steps
                orders.append(RestoreOrder(report.id, file, failed, steps.scale if steps else None))
        if not orders and not outcome.obstacles:
            outcome.obstacles.append("There is no sound save to go back to.")
        return orders

    def _prepare(self, order: RestoreOrder) -> tuple[Restoration | None, str | None]:
        """This rank's part of the restore, or why it cannot be done."""
        from ckptwatch.monitor.recovery.restore import Restoration  # This imports torch.

        assert self.trainee is not None
        try:
            checkpoint = self.trainee.open_save(order.file.path)
            if self._ranks.is_leader:
                require_as_recorded(checkpoint, self._history.snapshot(order.save, arrays=False))
            return Restoration(checkpoint, self.trainee.model(), self.trainee.averages()), None
        except Exception as error:
            return None, _sentence(error)

    def _on_any_rank(self, obstacle: str | None, step: int) -> str | None:
        """The first obstacle that any rank has met. All get the same answer."""
        others = self._ranks.gather(("restored", step), obstacle, is_required=True)
        if self._ranks.is_leader and not obstacle:
            found = [f"On rank {rank}: {text}" for rank, text in enumerate(others or (), 1) if text]
            obstacle = "A rank did not answer." if others is None else next(iter(found), None)
        return self._ranks.broadcast(("restored", step), obstacle, is_required=True)

    def _carry_on(self, order: RestoreOrder, step: int) -> list[str]:
        """On every rank: set up the steps that follow. Returns a sentence for each change to the rates."""
        assert self.trainee is not None
        remarks = []
        with self._failures.guard("go on after a recovery"):
            if self._rates and self._rates.undo_leaps():
                remarks.append("The learning rate is back at what it was before it leapt.")
            factor = self._policy.recovery.lr_factor
            if self._rates and order.failed_attempts and factor != 1:
                self._rates.multiply(factor, [each.scheduler for each in self.trainee.model().schedulers])
                remarks.append(f"It had failed again, so the learning rate is multiplied by {factor:g}.")
            self.trainee.note_recovery()
            if tracer := self._training.tracer:
                tracer.go_back_to(order.file.step)
                scale = compat.gradient_scale(tracer.scaler) if tracer.scaler else None
                if scale is not None and order.scale:
                    scale.fill_(order.scale)
        return remarks

    def _record_recovery(self, cause: Cause, order: RestoreOrder, step: int, remarks: list[str]) -> None:
        self._ledger.add_recovery(order.file.step, step, order.failed_attempts)
        self._incidents.clear()
        deed = f"Training went back to the save at step {order.file.step:,}, as {cause.sentence}"
        advice = (
            f"The step count, the schedule and the data go on. The save is {paths.shown(order.file.path)}"
        )
        incident = self._incident(step, "recover", " ".join([deed, *remarks]), advice)
        with self._failures.guard("record a recovery"), self._turns.exclusive():
            rewind(self._recorder, self._training, self._history.reports[order.save], incident)
        self._outbox.put_incident(incident)

    def _give_up(self, cause: Cause, step: int, outcome: Outcome) -> None:
        self._is_over = True
        reason = " ".join([cause.sentence, *outcome.obstacles])
        action = "raise" if outcome.is_mixed else "stop"  # A stop would save the mixture once more.
        advice = "Remove the cause, or announce a planned change with expect(). Then resume."
        incident = self._incident(step, action, f"Training was stopped, as {reason}", advice)
        with self._turns.exclusive():
            self._history.add_incident(incident)
        self._outbox.put_incident(incident)
        self._demands[action] = reason

    def _incident(self, step: int, action: str, message: str, advice: str) -> Incident:
        tracer = self._training.tracer
        return Incident(
            step=step,
            epoch=tracer.epoch if tracer else None,
            batch=None,
            rank=None,
            phase=None,
            layer=None,
            action=action,
            message=message,
            advice=advice,
            kind="recovery",
            applied=None,
        )


def _obstacle_to(action: Callable[[], object]) -> str | None:
    try:
        action()
    except Exception as error:
        return _sentence(error)
    return None


def _sentence(error: Exception) -> str:
    return printable(str(error) if isinstance(error, CkptWatchError) else f"It failed with {error!r}.")

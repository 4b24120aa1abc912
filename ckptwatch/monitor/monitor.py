"""The life of one run on one rank: its steps, saves, removals and resumes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptwatch.history import History
from ckptwatch.history.files import Copy
from ckptwatch.monitor import messages, replicas
from ckptwatch.monitor.actions import Actions
from ckptwatch.monitor.exports import Exports
from ckptwatch.monitor.judge import Judgement
from ckptwatch.monitor.keeper import Keeper
from ckptwatch.monitor.live import LiveChecker
from ckptwatch.monitor.outbox import Outbox, Output
from ckptwatch.monitor.pipeline import SavePipeline
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.recorder import Recorder
from ckptwatch.monitor.recovery.autopilot import Autopilot
from ckptwatch.monitor.request import LiveModel, Occasion, SaveRequest
from ckptwatch.monitor.restored import scan_live
from ckptwatch.monitor.resume import Resume, Resumer
from ckptwatch.monitor.space import DiskSpace
from ckptwatch.monitor.training import Training
from ckptwatch.monitor.turns import Turns
from ckptwatch.policy import Policy
from ckptwatch.schema.findings import ResumeChoice
from ckptwatch.schema.incidents import Incident
from ckptwatch.schema.snapshot import Snapshot, StaleFile
from ckptwatch.util import paths
from ckptwatch.util.log import Failures, say

if TYPE_CHECKING:
    from ckptwatch.activations.probe import Probe

STATE_FORMAT = 1


class Monitor:
    """Judges a run's saves, keeps the last good one, and acts on the verdicts. It knows no trainer.

    An adapter makes the same calls on every rank. Only the leader judges, records and reports. No failure of
    ckptwatch's own leaves a method: it is logged once, and the save is still written.

    Args:
        history: The run's saves so far.
        policy: The rules, and what to do about their findings.
        ranks: This process's place in the run.
        outputs: Where the verdicts go.
        failures: Gets ckptwatch's own failures.
        weights: Name patterns of the tensors to export at each save.
        probe: Captures activations at each save.
    """

    def __init__(
        self,
        history: History,
        policy: Policy,
        *,
        ranks: Ranks | None = None,
        outputs: Sequence[Output] = (),
        failures: Failures | None = None,
        weights: Sequence[str] = (),
        probe: Probe | None = None,
    ) -> None:
        self.history = history
        self.ranks = ranks or Ranks()
        self._policy = policy
        self._recovers = policy.recovers
        self._may_intervene = policy.recovers or policy.on_bad_step == "skip"
        """Whether autopilot has to follow every step."""
        self._failures = failures = failures or Failures()
        self._turns = Turns()
        space = DiskSpace()
        self._outbox = Outbox(history, outputs, self._turns, space, failures)
        self._recorder = Recorder(history, policy, space, failures)
        self.judge = self._recorder.judge
        keeper = Keeper(history, policy, space, failures, self._outbox.put_kept)
        self._exports = Exports(history, policy, list(weights), probe, self.ranks, space, failures)
        self._resumer = Resumer(self._recorder, failures)
        self.training = Training(history, policy, self.ranks, self._outbox, failures, self._take_incident)
        """The adapter tells it of each step."""
        self.autopilot = Autopilot(
            self._recorder,
            self.training,
            self.ranks,
            self._outbox,
            self._turns,
            failures,
            self._note_recovery,
        )
        """The adapter gives it the trainee."""
        self._actions = Actions(policy, self.ranks, self._choose_file, self.autopilot)
        self._live = LiveChecker(self._recorder, policy, self.ranks, self._turns, failures)
        self.judged_step = 0
        """The step of this job's latest save or live check, or else the one at which it began."""
        self._bad_passes = 0
        self.saves = SavePipeline(
            self._recorder,
            keeper,
            self._exports,
            self.ranks,
            self._turns,
            failures,
            on_judged=self._take_judgement,
            on_new_save=self._live.schedule.note_check,
        )
        """The adapter has it write and remove the checkpoints."""

    # Saves

    def prepare(self, request: SaveRequest) -> None:
        """Read what the verdict needs of the live model. Call this on the training thread before a save."""
        if request.occasion is Occasion.TRAINING:
            self._actions.expect_verdict()
        is_interrupting = self._turns.is_inside
        self.judged_step = request.step
        self.training.note_save(request)
        with self._turns.inside():
            request.live.is_sharded = replicas.holds_shards(request.content)
            if request.occasion in (Occasion.TRAINING, Occasion.AFTER_TRAINING) and not is_interrupting:
                self.training.catch_up(request.step, with_ranks=True)
            if request.occasion is not Occasion.EMERGENCY:
                self._exports.read_model(request, may_run=not is_interrupting)
            if self.ranks.is_leader:
                self._resumer.hand_findings_to(request)
                self.training.read(request)
                request.live.trace = self.training.new_trace()
            # In a run that never saves, a live check takes the place of the save.
            if request.occasion is not Occasion.LIVE_CHECK or (
                self.ranks.is_leader and not self.history.reports
            ):
                self.training.end_expectation(request.step)

    def add(
        self,
        snapshot: Snapshot,
        path: str,
        copy: Copy | None,
        step: int,
        logger_step: int | None,
        time: float | None,
    ) -> Judgement:
        """Judge and record a file that the caller has scanned. `step` stands in if the snapshot has none."""
        with self._turns.exclusive():
            judgement = self._recorder.assess(snapshot, path, logger_step, step)
            if time is not None and judgement.earlier is None:
                judgement = replace(judgement, report=replace(judgement.report, time=time))
            judgement = self._recorder.record(judgement, copy)
        self._outbox.put(judgement)
        return judgement

    def flag_stale_files(self, stale: list[StaleFile]) -> Judgement | None:
        """Judge the latest save again, knowing that those files have been left behind."""
        with self._turns.exclusive():
            if not stale or self.judge.head is None or not self.judge.head.tensors:
                return None
            judgement = self.judge.reassess(replace(self.judge.head, stale_last=stale))
            judgement = self._recorder.record(judgement, None)
        self._outbox.put(judgement)
        return judgement

    # Resumes

    def state(self) -> dict[str, object]:
        """Plain Python values for the checkpoint, which a later `resume` takes."""
        state: dict[str, object] = {
            "format": STATE_FORMAT,
            "run": self.history.run,
            "history": self.history.root,
            "resumes": self._resumer.lineage,
        }
        with self._failures.guard("store its state in the checkpoint"):
            state.update(self.training.tracker.state())
        return state

    def check_and_resume(self, resume: Resume, model: LiveModel) -> None:
        """Scan the weights that a trainer has just restored, and go on from their checkpoint."""
        restored = None
        with self._failures.guard("check the resume"):
            if not model.hides_parameters:
                parameters = dict(model.module.named_parameters(remove_duplicate=False))
                tensors = {**parameters, **dict(model.module.named_buffers())}
                restored = scan_live(tensors, self.ranks, resume.step)
        self.resume(resume, model, restored)

    def resume(self, resume: Resume, model: LiveModel, restored: Snapshot | None) -> None:
        """Go on from a checkpoint. `restored` describes the live weights, and is from `scan_live`."""
        with self._failures.guard("read its state in the checkpoint"):
            self.training.tracker.load(resume.state)
        self._actions.expect_verdict()
        self.judged_step = resume.step
        if self.ranks.is_leader:
            with self.ranks.at_work(), self._turns.exclusive():
                report = self._resumer.rejoin(
                    resume, functools.partial(self.training.state_of, model), restored
                )
            self.training.go_on_from(resume.step, self.judge.head)
            self.training.resumed_save = self.judge.head if report else None
            self._outbox.resume()
            if report and report.verdict == "error" and self._policy.on_error != "ignore":
                verdict = messages.verdict_sentence(report)
                advice = messages.resume_advice(self._choose_file())
                say(f"training resumed from {paths.shown(resume.path)}, but {verdict}\n{advice}")
                self._actions.note(report)
        self._exports.resume()

    def go_back_to(self, step: float) -> None:
        """Go on from the last save at or before `step`, where the trainer tells of no resume."""
        with self._turns.exclusive(), self._failures.guard("continue the history"):
            self.judge.go_back_to(step)
            self._resumer.forget_findings()
            self.training.go_on_from(int(step), self.judge.head)
            self.training.tracker.forget_earlier_losses()
        self._outbox.resume()

    # Between batches

    def after_batch(self, describe: Callable[[], SaveRequest]) -> None:
        """Make a live check if a bad step or the set-up calls for one. `describe` gives its request."""
        tracer = self.training.tracer
        if tracer is None:
            return
        schedule = self._live.schedule
        if self.ranks.is_leader and schedule.is_screening_due(tracer.reader.settled):
            request = describe()
            self._resumer.hand_findings_to(request)
            self.training.read(request)
            self._live.screen(request)
        # A run that can recover doesn't wait for the epoch's end. It lets a save at the due step go first.
        if self._recovers and self._is_check_overdue(tracer.step - 1):
            schedule.call_for_check(is_urgent=True)
        is_due = schedule.is_check_due(tracer.reader.ticks)
        if tracer.guard and tracer.guard.bad_passes != self._bad_passes:
            self._bad_passes = tracer.guard.bad_passes
            self._actions.expect_verdict()
            is_due |= self._policy.on_bad_step != "skip"  # Every rank knows, and the run is about to end.
        if is_due:
            self.check_live(describe())

    def catch_up(self, step: int) -> None:
        """In a run of one process: read the steps so far, and announce their incidents."""
        if not self._turns.is_inside:
            self.training.catch_up(step, with_ranks=False)
            self.announce()

    def check_if_overdue(self, step: int, describe: Callable[[], SaveRequest]) -> None:
        """Make a live check if nothing has been judged for a while. All ranks call this together."""
        if self.ranks.size > 1:
            # If only rank 0 saves, the ranks differ on what is due. All must ask for its verdict even so.
            self._actions.expect_verdict()
        if self._is_check_overdue(step):
            with self._failures.guard("check the weights in memory"):
                self.check_live(describe())

    def check_at_end(self, step: int, describe: Callable[[], SaveRequest], is_together: bool = True) -> None:
        """Read the last steps. Make a live check if anything has happened since the last verdict."""
        self.training.catch_up(step, with_ranks=is_together)
        self._actions.expect_verdict()
        if step != self.judged_step or self.history.pending_incidents:
            with self._failures.guard("check the weights in memory"):
                self.check_live(describe(), is_together)

    def check_live(self, request: SaveRequest, is_together: bool = True) -> None:
        """Judge the weights in memory. `is_together` says that every rank makes this call."""
        self._actions.expect_verdict()
        if self._turns.is_inside:
            return
        self.training.catch_up(request.step, with_ranks=is_together)
        if self.saves.is_busy:  # It would be recorded before that save, which is older.
            self._live.schedule.call_for_check()
            return
        self.judged_step = request.step
        if judgement := self._live.check(request, self.prepare, is_together):
            self._outbox.put(judgement)
            self._actions.note(judgement.report)

    @property
    def is_idle(self) -> bool:
        """Whether `at_boundary` would have nothing to do, as after nearly every batch."""
        has_news = any(self._outbox.queues) or self.saves.unjudged
        return not (has_news or self._actions.is_undecided or self._may_intervene)

    def at_boundary(self, step: int) -> str | None:
        """Announce the new verdicts and act on them. Returns why training should stop, if it should.

        Raises:
            BadCheckpointError: A verdict has come for which the policy says `raise`.
        """
        is_judging = self.saves.is_busy
        self.announce()
        return self._actions.decide(step, is_judging)

    def expect_verdict(self) -> None:
        """Make this rank ask the leader at the next boundary, as saves and resumes do."""
        self._actions.expect_verdict()

    def is_stop_due(self, step: int) -> bool:
        """Whether the next boundary will stop the run. This may be asked straight after a save."""
        return self._actions.is_stop_due(step)

    def announce(self, is_final: bool = False) -> None:
        """Hand the new verdicts to the outputs. `is_final` says that no training follows to flush them."""
        if not self._turns.is_inside:
            self.saves.judge_interruptions()
            self._outbox.deliver(is_final)

    def add_output(self, output: Output) -> None:
        """Send the verdicts from now on to this output too. Call this after any resume."""
        self._outbox.add(output)

    def finish_outputs(self) -> None:
        """Announce what is left, and let the outputs sum up the run. This may wait for an upload."""
        self.announce(is_final=True)
        self._outbox.finish()

    def end_training(self) -> None:
        """Announce what is left. Verdicts so far will not stop any later training."""
        self.announce(is_final=True)
        self._actions.reset()
        self.autopilot.end_training()

    @contextlib.contextmanager
    def reading(self) -> Iterator[History]:
        """The history, while no other thread changes it."""
        with self._turns.exclusive():
            yield self.history

    def _is_check_overdue(self, step: int) -> bool:
        return 0 < self._policy.live_checks.every_n_steps <= step - self.judged_step

    def _take_judgement(self, request: SaveRequest, judgement: Judgement) -> None:
        self._outbox.put(judgement)
        if request.occasion is Occasion.TRAINING:
            self._actions.note(judgement.report)

    def _take_incident(self, incident: Incident) -> None:
        with self._turns.exclusive():
            self.history.add_incident(incident)
        self._outbox.put_incident(incident)
        self._actions.note_incident(incident)
        self._live.schedule.call_for_check()

    def _note_recovery(self, step: int) -> None:
        self.judged_step = step
        self._resumer.forget_findings()
        self._live.schedule.note_check()
        self.announce()

    def _choose_file(self) -> ResumeChoice | None:
        with self._failures.guard("look for the save to resume from"), self.reading() as history:
            return history.resume_choice()
        return None

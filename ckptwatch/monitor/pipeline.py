"""The way of a save, from its write to its record, and the removal of old saves."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from ckptwatch.monitor.exports import Exports
from ckptwatch.monitor.judge import Judgement
from ckptwatch.monitor.keeper import Keeper, Risk
from ckptwatch.monitor.landing import Landing
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.recorder import Recorder
from ckptwatch.monitor.request import Occasion, SaveRequest
from ckptwatch.monitor.scanner import SaveScan
from ckptwatch.monitor.turns import Turns
from ckptwatch.monitor.writers import Destination, Overwrite, WriteStyle, choose_writer
from ckptwatch.schema.findings import Report
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.garbage import collector_paused
from ckptwatch.util.log import Failures


class SavePipeline:
    """An adapter calls `Monitor.prepare` with a request, and then `save`.

    Args:
        recorder: Judges and records the saves.
        keeper: Keeps what a write or a removal would destroy.
        exports: Writes a save's arrays.
        ranks: This process's place in the run.
        turns: Guards the history.
        failures: Gets ckptwatch's own failures.
        on_judged: Gets each judgement, once its paths are final.
        on_new_save: Is called when the newest weights that the trainer has saved have been judged.
    """

    def __init__(
        self,
        recorder: Recorder,
        keeper: Keeper,
        exports: Exports,
        ranks: Ranks,
        turns: Turns,
        failures: Failures,
        on_judged: Callable[[SaveRequest, Judgement], object],
        on_new_save: Callable[[], object],
    ) -> None:
        self._recorder = recorder
        self._history = recorder.judge.history
        self._policy = recorder.judge.policy
        self._keeper = keeper
        self._exports = exports
        self._ranks = ranks
        self._turns = turns
        self._failures = failures
        self._on_judged = on_judged
        self._on_new_save = on_new_save
        self._in_background: dict[SaveRequest, list[Callable[[], None]]] = {}
        """The saves that another thread has yet to finish, each with the removals that wait for it."""
        self.unjudged: deque[SaveRequest] = deque()
        """The saves that a signal handler wrote in the middle of other work."""
        self._landed_paths: dict[str, str] = {}
        """Where a file really is, if the writer changed the name that the trainer goes on using."""

    @property
    def is_busy(self) -> bool:
        """Whether another thread has yet to finish a save."""
        return bool(self._in_background)

    @collector_paused()
    def save(self, request: SaveRequest, destination: Destination) -> Report | None:
        """Write one save, judge it, and keep what it would destroy.

        Returns the report. There is none on other ranks than the leader, nor from a signal handler that has
        interrupted the monitor. Only an error of the write itself is raised.
        """
        if self._turns.is_inside:
            self._write_unjudged(request, destination)
            return None
        with self._turn_of(request) as judgements:
            risk = self._risk_of(request, destination)
            landing = self._landing_of(request, destination)
            with choose_writer(destination, bool(risk), self._ranks, request.step) as writer:
                with SaveScan(
                    request, self._ranks, writer.writes_while_scanning, self._recorder.known_layers
                ) as scan:
                    writer.stage()
                snapshot = scan.snapshot(self._policy.spectra, self._failures)  # The ranks meet here.
                if not self._ranks.is_leader:
                    writer.commit(lambda overwrite: True)
                    return None
                with self._turns.exclusive():
                    judgement = self._recorder.assess_request(snapshot, request, destination.path)
                is_written = writer.commit(functools.partial(self._protect, risk, judgement.report))
            landing.confirm(is_written, scan.has_optimizer, request.needs_optimizer, self._failures)
            with self._turns.exclusive():
                judgement = self._recorder.record_landed(judgement, landing)
                self._keeper.after_save(landing.path)
                self._recorder.write_trace(request.live.trace)
            if request.path and landing.path and landing.path != request.path:
                self._landed_paths[request.path] = landing.path
            self._exports.write(request, scan.checkpoint, landing.path, judgement.is_new_save)
            judgements.append(judgement)
            if judgement.is_new_save and not self._in_background:
                self._on_new_save()
        self.judge_interruptions()
        return judgement.report

    def expect_in_background(self, request: SaveRequest) -> None:
        """Another thread will call `save` or `give_up` with this request. Removals wait until then."""
        with self._turns.exclusive():
            self._in_background[request] = []

    def replica_check(self, request: SaveRequest) -> Callable[[], None] | None:
        """On another rank than the leader, in place of `save` where the leader saves in the background.

        Returns a job for another thread, which scans a copy of the replicas and sends their digests. The
        copy is smaller than the leader's of the whole save. It is None if there is no need or room for one.
        """
        model = request.model
        if model is None or not model.replicas or request.occasion is Occasion.EMERGENCY:
            return None
        try:
            copies = {name: parameter.detach().clone() for name, parameter in model.replicas.items()}
        except RuntimeError:  # The memory has run out, so training has to wait for the scan.
            return None
        request = replace(request, model=replace(model, replicas=copies), content={})
        scan = SaveScan(request, self._ranks, is_beside_write=True, known=self._recorder.known_layers)

        def check() -> None:
            with scan:
                pass
            scan.snapshot(self._policy.spectra, self._failures)

        return check

    def give_up(self, request: SaveRequest, reason: str) -> None:
        """Record an expected save as unchecked, if `save` has not been called with it."""
        if request not in self._in_background:
            return
        with self._turn_of(request) as judgements, self._turns.exclusive():
            snapshot = Snapshot(request.step, request.epoch, not_checked=[reason])
            judgement = self._recorder.assess(snapshot, request.path, request.logger_step)
            judgements.append(self._recorder.record(judgement, None))

    def remove(self, path: str, delete: Callable[[], object]) -> None:
        """Call `delete` to remove `path`, after keeping the save in it if that is still needed."""
        with self._turns.exclusive():
            if self._in_background:  # Whether the old save is needed depends on the new one's verdict.
                newest = next(reversed(self._in_background))
                self._in_background[newest].append(functools.partial(self._remove_now, path, delete))
                return
        self._remove_now(path, delete)

    def judge_interruptions(self) -> None:
        """Judge the saves that a signal handler has written in the meantime."""
        while self.unjudged:
            request = self.unjudged.popleft()
            self.save(request, Destination(request.path))

    @contextlib.contextmanager
    def _turn_of(self, request: SaveRequest) -> Iterator[list[Judgement]]:
        """Afterwards, do the removals that waited. Only then queue the verdict, so its paths are final."""
        judgements: list[Judgement] = []
        with self._turns.inside(), self._ranks.at_work():
            try:
                yield judgements
            finally:
                with self._turns.exclusive():
                    for removal in self._in_background.get(request, ()):
                        with self._failures.guard("remove an old checkpoint for the trainer"):
                            removal()
                    for judgement in judgements:
                        self._on_judged(request, judgement)
                    self._in_background.pop(request, None)

    def _target_of(self, request: SaveRequest, destination: Destination) -> str | None:
        if destination.path == request.path and request.path:
            return self._landed_paths.get(request.path, request.path)
        return destination.path

    def _risk_of(self, request: SaveRequest, destination: Destination) -> Risk | None:
        target = self._target_of(request, destination)
        if not self._ranks.is_leader or target is None or destination.style is WriteStyle.DONE:
            return None
        with self._turns.exclusive():
            self._recorder.make_room()
            return self._keeper.risk_at(target)

    def _landing_of(self, request: SaveRequest, destination: Destination) -> Landing:
        latest = self._history.latest
        # Where the clock is coarse, a second write at the same step can look like the first.
        is_rewrite = latest is not None and latest.step == request.step
        target = self._target_of(request, destination) if self._ranks.is_leader else None
        return Landing(target, destination.style, must_change=not is_rewrite)

    def _protect(self, risk: Risk | None, incoming: Report, overwrite: Overwrite) -> bool:
        with self._turns.exclusive():
            return not risk or self._keeper.before_overwrite(risk, incoming, overwrite)

    def _remove_now(self, path: str, delete: Callable[[], object]) -> None:
        with self._turns.exclusive():
            may_remove = not self._ranks.is_leader or self._keeper.before_removal(
                self._landed_paths.pop(path, path), delete
            )
        if may_remove:
            delete()

    def _write_unjudged(self, request: SaveRequest, destination: Destination) -> None:
        """For a signal handler that has interrupted the monitor: write, take no lock, and judge it later."""
        target = self._target_of(request, destination)
        if self._ranks.is_leader and target:
            self._keeper.keep_blindly(target)
        with choose_writer(destination, False, self._ranks, request.step) as writer:
            writer.stage()
            writer.commit(lambda overwrite: True)
        if self._ranks.is_leader and target:
            self.unjudged.append(replace(request, content=None, path=target))

"""Judge the files of a folder as the saves of one run."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from ckptwatch import paths
from ckptwatch.checking.listing import Candidate, Listing
from ckptwatch.errors import CancelledError, CheckpointError, UsageError
from ckptwatch.examine import examine
from ckptwatch.examine.facts import callback_states
from ckptwatch.findings import Report
from ckptwatch.history import History
from ckptwatch.history.files import Copy, signature
from ckptwatch.judging import Judge, Judgement
from ckptwatch.policy import Policy
from ckptwatch.progress import Meter
from ckptwatch.rules.resume import is_stale
from ckptwatch.snapshot import Snapshot, StaleFile


class FileRun:
    def __init__(
        self,
        history: History,
        policy: Policy,
        key: str | None,
        on_save: Callable[[Report, Snapshot], object] | None,
    ) -> None:
        self.history, self.judge = history, Judge(history, policy)
        self._key, self._on_save = key, on_save
        self._by_content: dict[int, str] = {}

    def add_all(self, listing: Listing, meter: Meter) -> None:
        self.history.other_runs = listing.other_runs
        meter.start(len(listing.saves))
        for candidate in listing.saves:
            self.add(candidate, *self.read(candidate, meter.silent()))
            meter.advance(1)
        self._check_last(listing.saves)

    def read(self, candidate: Candidate, meter: Meter | None = None) -> tuple[Snapshot, int | None]:
        """The snapshot, and the logger's step if the file tells. One unreadable file doesn't stop the rest."""
        logger_step = None
        try:
            checkpoint, snapshot = examine(candidate.path, self.judge.policy, key=self._key, meter=meter)
            logger_step = (
                callback_states(checkpoint).get("CkptWatch", {}).get("logger_step") if checkpoint else None
            )
        except (CancelledError, UsageError):
            raise
        except CheckpointError as error:
            snapshot = Snapshot(not_checked=[str(error)])
        snapshot = replace(snapshot, step=candidate.step, epoch=candidate.epoch)
        return snapshot, logger_step if isinstance(logger_step, int) else None

    def add(self, candidate: Candidate, snapshot: Snapshot, logger_step: int | None) -> None:
        found = None if snapshot.damage else signature(candidate.path)
        copy = Copy(candidate.path, found, snapshot.optimizer_state is not None) if found else None
        content = hash(tuple(snapshot.digests.items()))
        latest = self.history.branch[-1] if self.history.branch else None
        is_unnumbered = snapshot.step is None and snapshot.epoch is None
        if is_unnumbered and latest and copy and (twin := self._by_content.get(content)):  # `best.pt`, say.
            self.history.add(self.history.reports[twin], None, copy)
            self.history.switch_to(latest.id)
            return
        judgement = self.judge.assess(snapshot, candidate.path, self._stand_in(snapshot, latest), logger_step)
        if not self.history.store and judgement.earlier is None:
            judgement = replace(judgement, report=replace(judgement.report, time=candidate.modified))
        self._record(judgement, copy)
        if snapshot.scanned:
            self._by_content[content] = judgement.report.id

    def _stand_in(self, snapshot: Snapshot, latest: Report | None) -> int:
        """A number for a save whose step is unknown."""
        after = latest.step if latest else -1
        has_steps = self.judge.head is not None and self.judge.head.step is not None
        if has_steps:
            return after
        return after + 1 if snapshot.epoch is None else snapshot.epoch

    def _check_last(self, saves: list[Candidate]) -> None:
        steps = [save.step for save in saves if save.step is not None]
        lasts = [s for s in saves if os.path.splitext(paths.name(s.path))[0].partition("-v")[0] == "last"]
        last = max(lasts, key=lambda save: save.step or 0, default=None)
        if last and last.step is not None and self.judge.head and is_stale(last.step, max(steps), steps):
            stale = [StaleFile(paths.name(last.path), last.step, max(steps))]
            self._record(self.judge.reassess(replace(self.judge.head, stale_last=stale)), None)

    def _record(self, judgement: Judgement, copy: Copy | None) -> None:
        self.judge.record(judgement, copy)
        if self._on_save and judgement.is_revised:
            self._on_save(judgement.report, judgement.snapshot)

"""Hold verdicts until it is safe to hand them to the outputs."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np

from ckptwatch.history import History
from ckptwatch.monitor.judge import Judgement
from ckptwatch.monitor.space import PLOT_MARGIN, DiskSpace
from ckptwatch.monitor.turns import Turns
from ckptwatch.schema.findings import Report, ResumeChoice, SavedFile
from ckptwatch.schema.incidents import Incident
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.trace import Curves, Trace
from ckptwatch.util import paths
from ckptwatch.util.log import Failures


@dataclass(frozen=True)
class Announcement:
    """A new or revised verdict, with all that an output needs to show it."""

    report: Report
    snapshot: Snapshot
    last_good: SavedFile | None = None
    last_clean: SavedFile | None = None
    resume: ResumeChoice | None = None
    """The files to go back to. They are looked up only once a verdict is not `ok` or a file is gone."""
    trace: Callable[[], Trace | None] = lambda: None
    """Gives the steps so far."""


class Output:
    """One destination for verdicts. Every method may be left out."""

    purpose = "report a verdict"
    """Completes "ckptwatch could not ...", should a method fail."""
    folder: str | None = None
    """Where it writes, if its files can fill a disk."""

    def resume(self, history: History) -> None:
        """The run goes on from the latest save of `history`."""

    def write(self, announcement: Announcement) -> None:
        """Show a verdict."""

    def write_briefly(self, announcement: Announcement) -> None:
        """Called in place of `write` while the disk of `folder` is nearly full."""

    def write_incident(self, incident: Incident) -> None:
        """Show a step that went wrong."""

    def write_steps(self, curves: Curves, logger_steps: np.ndarray) -> None:
        """Show the steps since the last call. `logger_steps` has the logger's step for each row."""

    def note_kept(self, file: SavedFile) -> None:
        """A save has been kept under a new name."""

    def flush(self, is_final: bool) -> None:
        """Called after an error, and with `is_final` when no training follows that would flush anything."""

    def finish(self) -> None:
        """Training has ended, and all its verdicts have been written."""


class Outbox:
    """A save only queues its verdict, because it may run on a background thread or in a signal handler.

    Most loggers are not thread-safe, and a handler may have interrupted one that holds its own lock. Also,
    the file that a save displaces has its final name only once the trainer has removed it.
    """

    def __init__(
        self, history: History, outputs: Sequence[Output], turns: Turns, space: DiskSpace, failures: Failures
    ) -> None:
        self.trace: Callable[[], Trace | None] = history.trace
        """Gives the outputs the steps so far."""
        self._history = history
        self._outputs = list(outputs)
        self._turns = turns
        self._space = space
        self._failures = failures
        self._judgements: deque[Judgement] = deque()
        self._kept: deque[SavedFile] = deque()
        self._incidents: deque[Incident] = deque()
        self._steps: deque[tuple[Curves, np.ndarray]] = deque()
        self.queues: tuple[Sized, ...] = (self._judgements, self._kept, self._incidents, self._steps)
        """While all of these are empty, there is nothing to deliver."""
        self._deliverers: dict[str, int] = {}

    def add(self, output: Output) -> None:
        """Take on a further output, which goes on from the history's latest save."""
        self._outputs.append(output)
        with self._failures.guard(output.purpose):
            output.resume(self._history)

    def put(self, judgement: Judgement) -> None:
        if judgement.is_news and self._outputs:
            self._judgements.append(judgement)

    def put_kept(self, file: SavedFile) -> None:
        self._kept.append(file)

    def put_incident(self, incident: Incident) -> None:
        self._incidents.append(incident)

    def put_steps(self, curves: Curves, logger_steps: np.ndarray) -> None:
        self._steps.append((curves, logger_steps))

    def resume(self) -> None:
        for output in self._outputs:
            with self._failures.guard(output.purpose):
                if self._has_room_for(output):
                    output.resume(self._history)

    def deliver(self, is_final: bool = False) -> None:
        """Hand on all that is queued. If that is under way already, the running call does it."""
        thread = threading.get_ident()
        while any(self.queues) and not self._deliverers:
            if self._deliverers.setdefault("thread", thread) != thread:
                return
            try:
                self._deliver_queued(is_final)
            finally:
                self._deliverers.clear()

    def finish(self) -> None:
        for output in self._outputs:
            with self._failures.guard(output.purpose):
                output.finish()

    def _deliver_queued(self, is_final: bool) -> None:
        has_error = bool(self._incidents)
        while self._incidents:
            incident = self._incidents.popleft()
            for output in self._outputs:
                with self._failures.guard(output.purpose):
                    if self._has_room_for(output):
                        output.write_incident(incident)
        while self._steps:
            steps = self._steps.popleft()
            for output in self._outputs:
                with self._failures.guard(output.purpose):
                    if self._has_room_for(output):
                        output.write_steps(*steps)
        while self._judgements:
            announcement = self._announcement(self._judgements.popleft())
            has_error |= announcement.report.verdict == "error"
            for output in self._outputs:
                with self._failures.guard(output.purpose):
                    if self._has_room_for(output):
                        output.write(announcement)
                    else:
                        output.write_briefly(announcement)
        while self._kept:
            file = self._kept.popleft()
            for output in self._outputs:
                with self._failures.guard(output.purpose):
                    output.note_kept(file)
        if has_error or is_final:
            for output in self._outputs:
                with self._failures.guard(output.purpose):
                    output.flush(is_final)

    def _announcement(self, judgement: Judgement) -> Announcement:
        history = self._history
        announcement = Announcement(judgement.report, judgement.snapshot, trace=self.trace)
        with self._failures.guard("look for the last good save"), self._turns.exclusive():
            if any(report.verdict != "ok" for report in history.timeline) or _is_gone(history.latest):
                return replace(
                    announcement,
                    last_good=history.last_good(),
                    last_clean=history.last_clean(),
                    resume=history.resume_choice(),
                )
        return announcement

    def _has_room_for(self, output: Output) -> bool:
        return output.folder is None or self._space.spare(output.folder) >= PLOT_MARGIN


def _is_gone(save: Report | None) -> bool:
    """Whether a local file has been removed since its save. On a store, each look would be a request."""
    path = save.path if save else None
    return path is not None and not paths.is_url(path) and not os.path.exists(path)

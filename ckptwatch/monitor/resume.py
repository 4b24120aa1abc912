"""Continue a run's history from the save that training resumed from."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ckptwatch.checkpoint import Checkpoint, open_checkpoint
from ckptwatch.history import FOLDER_NAME, History, is_run_id
from ckptwatch.history.files import Copy, kept_path, signature
from ckptwatch.history.store import Store
from ckptwatch.monitor.recorder import Recorder
from ckptwatch.monitor.request import Occasion, SaveRequest
from ckptwatch.monitor.restored import mismatched
from ckptwatch.monitor.training_state import TrainingState
from ckptwatch.scan.snapshots import measure, snapshot_of
from ckptwatch.scan.training_facts import resumes
from ckptwatch.schema.findings import Report
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util import paths
from ckptwatch.util.log import Failures

_SEARCH_LEVELS = 4
"""How many folders up a moved history is looked for, and how many parts of its old path are tried."""
_RELOCATED_SAVES = 8


@dataclass(frozen=True)
class Resume:
    """The checkpoint that training has been restored from."""

    path: str
    step: int
    state: Mapping[str, object]
    """What `Monitor.state` gave when it was saved. It is empty for a file written without ckptwatch."""
    open_folder: Callable[[str], Checkpoint] | None = None
    """Opens it, if it is a folder that the leader can scan by itself."""

    @property
    def run(self) -> str | None:
        run = self.state.get("run")
        return str(run) if is_run_id(run) else None

    def lineage(self) -> list[list[float]]:
        """The time and the step of every resume up to this one. By these, bare files show their branch."""
        return [*map(list, resumes(dict(self.state))), [time.time(), self.step]]


class Resumer:
    """Finds the resumed save's place in the history, and holds what it found until the next save."""

    def __init__(self, recorder: Recorder, failures: Failures) -> None:
        self.lineage: list[list[float]] = []
        """The time and the step of every resume so far."""
        self._recorder = recorder
        self._judge = recorder.judge
        self._history = recorder.judge.history
        self._failures = failures
        self._mismatch: list[str] | None = None
        self._remarks: list[str] = []

    def rejoin(
        self, resume: Resume, read_training: Callable[[], TrainingState | None], restored: Snapshot | None
    ) -> Report | None:
        """Make the resumed save the latest, and compare it with the `restored` weights.

        Returns its report, or None if it is neither on record nor could be judged now.
        """
        self.lineage = resume.lineage()
        report = None
        with self._failures.guard("continue the history", self._remarks):
            _fetch_records(resume, self._history)
        with self._failures.guard("continue the history", self._remarks):
            report = self._go_on_from(resume, read_training())
        self._recorder.note_file(resume.path)
        self._recorder.look_for_good_save(paths.parent(resume.path))
        with self._failures.guard("check the resume"):
            saved = self._judge.head
            if report and saved and not saved.scanned and _can_scan(resume):
                saved = _scan_file(resume, None, spectra=False)  # Its snapshot has been thinned out.
            training = read_training()
            if report and saved and saved.scanned and restored and training:
                self._mismatch = mismatched(restored, saved, training)
        if self._mismatch is None:
            self._remarks.append("ckptwatch could not tell whether the resume restored every weight.")
        return report

    def hand_findings_to(self, request: SaveRequest) -> None:
        """The first save after a resume reports on it, and so does any live check before that."""
        request.live.resume_mismatch = self._mismatch
        request.not_checked[:0] = self._remarks
        if request.occasion is not Occasion.LIVE_CHECK:
            self.forget_findings()

    def forget_findings(self) -> None:
        self._mismatch = None
        self._remarks = []

    def _go_on_from(self, resume: Resume, training: TrainingState | None) -> Report | None:
        history = self._history
        report = _find_resumed_save(resume, history)
        if report and report.verdict != "unchecked":
            self._judge.resume(report.id)
            _relocate_files(history, paths.parent(resume.path))
            return report

        # Of the saves at the latest step that is not past the resumed one, prefer the current branch's.
        earlier = [r for r in (*history.reports.values(), *history.branch) if r.step <= resume.step]
        parent = max(reversed(earlier), key=lambda report: report.step, default=None)
        self._judge.resume(parent.id if parent else None)
        _relocate_files(history, paths.parent(resume.path))
        found = signature(resume.path)
        if found is None or not _can_scan(resume):
            return None
        snapshot = _scan_file(resume, training, self._judge.policy.spectra)
        judgement = self._recorder.assess(snapshot, resume.path, None)
        return self._recorder.record(judgement, Copy(resume.path, found)).report


def _can_scan(resume: Resume) -> bool:
    """Most folders are sharded, and the other ranks would wait long for their scan."""
    entry = paths.stat(resume.path)
    return entry is not None and (not entry.is_dir or resume.open_folder is not None)


def _scan_file(resume: Resume, training: TrainingState | None, spectra: bool) -> Snapshot:
    checkpoint = (resume.open_folder or open_checkpoint)(resume.path)
    if training:
        training.name_state(checkpoint)
    snapshot = snapshot_of(measure(checkpoint), spectra=spectra)
    if training:
        snapshot = training.added_to(snapshot)
    return replace(snapshot, step=resume.step)


def _fetch_records(resume: Resume, history: History) -> None:
    """Copy the run's past into its history folder, since a resumed job often logs to a new one."""
    if history.store and history.root and resume.run:
        for root in _earlier_roots(resume, history.root):
            earlier = Store(root, history.run)
            if root == history.root:
                if earlier.stems():
                    break
            elif earlier.stems():
                history.store.adopt(earlier)
                break
    history.refresh()


def _earlier_roots(resume: Resume, new_root: str) -> Iterator[str]:
    """Where the history may be. If the run has been moved or copied, its own history comes first."""
    near_checkpoint = _folders_above(resume.path)
    stated = resume.state.get("history")
    if isinstance(stated, str):
        parts = [part for part in stated.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        folders = list(dict.fromkeys([*_folders_above(new_root), *near_checkpoint]))
        for length in range(min(len(parts), _SEARCH_LEVELS), 1, -1):
            for folder in folders:
                yield paths.join(folder, *parts[-length:])
        # A checkpoint from elsewhere must not make this process fetch from a server of its choice.
        if not paths.is_url(stated) or stated.split("/")[:3] == resume.path.split("/")[:3]:
            yield paths.normal(stated)
    for folder in near_checkpoint[:2]:
        yield paths.join(folder, FOLDER_NAME)


def _folders_above(path: str) -> list[str]:
    """The nearest first. On a store, the bucket is the last."""
    folders = []
    for _ in range(_SEARCH_LEVELS):
        above = paths.parent(path)
        if above == path or paths.is_url(above) != paths.is_url(path):
            break
        folders.append(above)
        path = above
    return folders


def _find_resumed_save(resume: Resume, history: History) -> Report | None:
    """The recorded save that the resumed file holds. The file is noted as one of its copies."""
    found = signature(resume.path)
    candidates = history.saves_with(found)
    if found is None or not candidates:
        return None
    for report in reversed(candidates):
        if any(paths.real(path) == paths.real(resume.path) for path, _ in history.files_of(report)):
            return report
    report = candidates[-1]  # The user has moved, renamed or copied the file.
    is_full = any(copy.full for copy in history.copies[report.id] if copy.signature == found)
    history.add_copy(report.id, Copy(resume.path, found, is_full))
    return report


def _relocate_files(history: History, folder: str) -> None:
    """Find the files of the latest good saves in `folder`, which the run may have been moved or copied to."""
    reports = [*list(history.good())[:_RELOCATED_SAVES], *list(history.clean())[:1]]
    for report in reports:
        known = {paths.real(path) for path, _ in history.files_of(report)}
        for copy in list(history.copies.get(report.id, ())):
            moved = paths.join(folder, paths.name(copy.path))
            for path in (moved, kept_path(report, moved)):
                if paths.real(path) not in known and signature(path) == copy.signature:
                    history.add_copy(report.id, replace(copy, path=path, relative=None))
                    known.add(paths.real(path))

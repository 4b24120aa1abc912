"""Watch a folder that another process is writing to."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator

from ckptwatch import paths
from ckptwatch.checking import is_history
from ckptwatch.checking.files import FileRun
from ckptwatch.checking.listing import Candidate, Listing, version_of
from ckptwatch.errors import UsageError
from ckptwatch.findings import Report
from ckptwatch.history import FOLLOWER_FOLDER_NAME, History, open_history
from ckptwatch.history.files import signature
from ckptwatch.policy import Policy, load_policy
from ckptwatch.snapshot import Snapshot

OnSave = Callable[[Report, Snapshot], object]

_QUIET = 1.0
"""Seconds for which a save must have been unchanged before it is read."""
_OVERTAKEN = 10.0
"""The same before it counts as damaged, once a later save is complete."""


def follow(
    folder: str, policy: Policy | None, on_save: OnSave, *, run: str | None, key: str | None, settle: float
) -> Iterator[tuple[History | None, bool]]:
    """After each look at the folder: the history, once there is one, and whether a save is being waited for."""
    while True:
        if (
            paths.stat(folder)
            and is_history(folder)
            and not paths.stat(paths.join(folder, FOLLOWER_FOLDER_NAME))
        ):
            if policy is not None:
                raise UsageError(
                    "--follow shows a history's recorded verdicts. For a policy, name the checkpoints' folder."
                )
            yield from _follow_history(open_history(folder, run), on_save)
        listing = Listing(folder, run, key)
        if listing.saves:
            follower = _Follower(listing, load_policy(policy), key, on_save, settle)
            while True:
                yield follower.look()
        yield None, False


def _follow_history(history: History, on_save: OnSave) -> Iterator[tuple[History, bool]]:
    told: dict[str, Report] = {}
    while True:
        for report in list(history.refresh().reports.values()):
            if told.get(report.id) != report:
                told[report.id] = report
                on_save(report, history.snapshot(report.id))
        yield history, False


class _Follower:
    """Keeps a history beside the saves, so that a restart scans nothing twice."""

    def __init__(
        self, listing: Listing, policy: Policy, key: str | None, on_save: OnSave, settle: float
    ) -> None:
        self._listing, self._settle = listing, settle
        name = hashlib.sha256(f"{listing.name if listing.other_runs else ''}/{key}".encode()).hexdigest()[:6]
        history = History(_state_folder(listing.folder), f"follow-{name}").refresh()
        self._run = FileRun(history, policy, key, on_save)
        if history.branch:
            self._run.judge.resume(history.branch[-1].id)
        self._since: dict[str, tuple[str, float]] = {}
        self._done: dict[str, str] = {}
        self._doubted: dict[str, str] = {}

    def look(self) -> tuple[History, bool]:
        self._listing.refresh()
        self._run.history.other_runs = self._listing.other_runs
        saves, now = self._listing.saves, time.monotonic()
        self._since = {
            save.path: known
            if (known := self._since.get(save.path)) and known[0] == save.version
            else (save.version, now)
            for save in saves
        }
        for index, save in enumerate(saves):
            if self._done.get(save.path) == save.version:
                continue
            quiet = now - self._since[save.path][1]
            is_overtaken = any(later.modified > save.modified for later in saves[index + 1 :])
            patience = min(self._settle, _OVERTAKEN) if is_overtaken else self._settle
            if not self._take(save, quiet, patience):
                return self._run.history, True  # Later saves wait their turn, so that the order holds.
            self._done[save.path] = save.version
        return self._run.history, False

    def _take(self, save: Candidate, quiet: float, patience: float) -> bool:
        """False if the save may still be being written."""
        history = self._run.history
        found = signature(save.path)
        if any(
            copy.signature == found and paths.name(copy.path) == paths.name(save.path)
            for copies in history.copies.values()
            for copy in copies
        ):
            return True
        is_early = quiet < patience
        if quiet < _QUIET or (
            is_early and (self._doubted.get(save.path) == save.version or _lacks_state(save.path))
        ):
            return False
        snapshot, logger_step = self._run.read(save)
        entry = paths.stat(save.path)
        if entry is None:
            return True
        if version_of(entry, is_top=save.path == self._listing.folder)[0] != save.version:
            return False
        if snapshot.damage or not snapshot.scanned:
            self._doubted[save.path] = save.version
            if is_early:
                return False
            if any(r.path == save.path and (r.time or 0) > save.modified for r in history.reports.values()):
                return True  # Flagged before a restart.
        if save.step is not None and history.branch and save.step < history.branch[-1].step:
            # The trainer has resumed from an earlier save.
            earlier = (report.id for report in reversed(history.branch) if report.step < save.step)
            self._run.judge.resume(next(earlier, None))
        self._run.add(save, snapshot, logger_step)
        return True


def _lacks_state(path: str) -> bool:
    """A Hugging Face Trainer writes the weights first and `trainer_state.json` last."""
    entries = paths.children(path)
    return (
        paths.name(path).startswith("checkpoint-")
        and "training_args.bin" in entries
        and "trainer_state.json" not in entries
    )


def _state_folder(folder: str) -> str:
    """In the user's cache, where the folder is read-only or remote."""
    if not paths.is_url(folder) and os.path.isdir(folder) and os.access(folder, os.W_OK):
        return paths.join(folder, FOLLOWER_FOLDER_NAME)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache, "ckptwatch", hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])

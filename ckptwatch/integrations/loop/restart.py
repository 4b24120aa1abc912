"""Recognise a resume by the weights. A plain loop loads them itself, and its files hold no state of ours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ckptwatch.history import History, find_runs
from ckptwatch.monitor.parts import ModelParts
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.replicas import is_shard
from ckptwatch.monitor.request import LiveModel
from ckptwatch.monitor.restored import scan_live
from ckptwatch.monitor.resume import Resume
from ckptwatch.monitor.tracker import state_from
from ckptwatch.monitor.training_state import name_finder
from ckptwatch.schema.findings import Report, SavedFile
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.errors import HistoryError

_RUNS = 4
_SAVES = 16
"""How many of the newest runs are searched, and how many of each one's newest saves on disk."""
_NEAREST_SAVES = 4
"""Of the older saves, so many are searched whose norm is nearest to that of the live weights."""


class Restart(NamedTuple):
    run: str
    resume: Resume
    restored: Snapshot
    """The snapshot of the live parameters."""
    may_be_fine_tuning: bool
    """A part of a save's weights without its optimizer is also how fine-tuning begins."""

    def is_confirmed_by(self, first_step: int) -> bool:
        """Whether a loop that believes that it began at that step has counted on from the save.

        Its count is not exact, as a GradScaler skips steps. So it need only be nearer to the save than to 0.
        """
        return 2 * first_step > self.resume.step


def find_restart(model: LiveModel, root: str, run: str | None, ranks: Ranks) -> Restart | None:
    """On the leader: the save that the live weights were loaded from, wholly or in part.

    Every rank must call this.

    Args:
        model: The model, before its first optimizer step.
        root: The history folder to search.
        run: The only run to search, if the user has named one.
        ranks: The processes that hold the model.
    """
    # The first forward pass may have run, so what it changes is left out: buffers and renormed weights.
    renormed = ModelParts(model.module).renormed
    named = model.module.named_parameters(remove_duplicate=False)
    parameters = {name: parameter for name, parameter in named if id(parameter) not in renormed}
    runs = []
    if ranks.is_leader:
        runs = [
            found for found in find_runs(root).values() if found.root == root and run in (None, found.run)
        ]
    if not runs and not any(map(is_shard, parameters.values())):
        return None
    live = scan_live(parameters, ranks, step=0)
    if live is None:
        return None

    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    is_fresh = run is None and not any(optimizer.state for optimizer in model.optimizers)
    best = None
    most_matches = 0
    for found in runs[:_RUNS]:
        for file, saved in _candidates(found.open(), live):
            matches = _count_matches(live, saved, trained)
            if matches > most_matches:
                most_matches = matches
                may_be_fine_tuning = is_fresh and matches < len(trained) and _has_moments(saved)
                resume = Resume(file.path, file.step, state_from(saved))
                best = Restart(found.run, resume, live, may_be_fine_tuning)
    return best


def _candidates(history: History, live: Snapshot) -> Iterator[tuple[SavedFile, Snapshot]]:
    """Newest first. A save from before training is left out, as every run with that seed would match it."""
    reports = [report for report in reversed(history.reports.values()) if report.step > 0]
    yield from itertools.islice(_on_disk(history, reports), _SAVES)
    norm = math.hypot(*live.weights.columns.norm.tolist())
    older = [report for report in reports[_SAVES:] if report.global_norm is not None]
    older.sort(key=lambda report: abs((report.global_norm or 0.0) - norm))
    yield from itertools.islice(_on_disk(history, older), _NEAREST_SAVES)


def _on_disk(history: History, reports: list[Report]) -> Iterator[tuple[SavedFile, Snapshot]]:
    for report, file in history.files_on_disk(reports):
        try:
            yield file, history.snapshot(report.id, arrays=False)
        except HistoryError:
            continue


def _has_moments(saved: Snapshot) -> bool:
    return saved.optimizer_state is not None and len(saved.optimizer_state.slots) > 0


def _count_matches(live: Snapshot, saved: Snapshot, trained: set[str]) -> int:
    """How many trained weights are as in the save. It is 0 if a fresh start could explain them."""
    saved_name = name_finder(saved.tensors)
    matches = []
    for name in trained:
        twin = saved_name(name)
        if twin and live.tensors[name].scanned and live.tensors[name].digest == saved.tensors[twin].digest:
            matches.append(twin)
    # A weight that never moved is still as every run with that seed begins.
    has_moved = any(saved.changes.get(name) for name in matches)
    is_all = len(matches) == len(trained)
    is_most_of_first_save = saved.baseline is None and 2 * len(matches) > len(trained)
    return len(matches) if has_moved or is_all or is_most_of_first_save else 0

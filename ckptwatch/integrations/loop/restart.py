"""Recognise a resume by the weights. A plain loop loads them itself, and its files hold no state of ours."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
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
_COUNTING_ERROR = 1
"""Loops count their steps from 0 or from 1."""


class Restart(NamedTuple):
    run: str
    resume: Resume
    restored: Snapshot
    """The snapshot of the live parameters."""


class FirstWeights:
    """The model's weights before its first optimizer step. Every rank makes one, and the leader searches.

    Args:
        model: The model.
        root: The history folder to search.
        run: The only run to search, if the user has named one.
        ranks: The processes that hold the model.
    """

    def __init__(self, model: LiveModel, root: str, run: str | None, ranks: Ranks) -> None:
        # The first forward pass may have run, so what it changes is left out: buffers and renormed weights.
        renormed = ModelParts(model.module).renormed
        named = model.module.named_parameters(remove_duplicate=False)
        parameters = {name: parameter for name, parameter in named if id(parameter) not in renormed}
        self._trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        self._may_be_fine_tuning = run is None and not any(each.state for each in model.optimizers)
        found = find_runs(root).values() if ranks.is_leader else ()
        self._runs = [each for each in found if each.root == root and run in (None, each.run)][:_RUNS]
        self._live = Snapshot()
        if self._runs or any(map(is_shard, parameters.values())):
            self._live = scan_live(parameters, ranks, step=0) or self._live

    def find_restart(self) -> Restart | None:
        """The save that the weights were loaded from, wholly or in part.

        A part of a save's weights without its optimizer is how fine-tuning begins, and that is a new run.
        """
        best = None
        most_matches = 0
        for found in self._runs if self._live.tensors else ():
            for file, saved in self._candidates(found.open()):
                matches = self._matches(saved)
                is_all = len(matches) == len(self._trained)
                if not is_all and self._may_be_fine_tuning and _has_moments(saved):
                    continue
                if len(matches) > most_matches and (is_all or not self._could_be_fresh(matches, saved)):
                    most_matches = len(matches)
                    best = Restart(found.run, Resume(file.path, file.step, state_from(saved)), self._live)
        return best

    def find_failed_restart(self, step: int, steps_taken: int) -> Restart | None:
        """This model's newest save that the loop's count goes on from, although it has not been loaded.

        Args:
            step: The loop's count at its first save.
            steps_taken: The optimizer steps that this job has taken by then.
        """
        first_step = step - steps_taken
        if first_step <= 2 * _COUNTING_ERROR or not self._live.tensors:
            return None
        for found in self._runs:
            history = found.open()
            earlier = [each for each in history.reports.values() if each.step < step]
            reports = [each for each in earlier if abs(each.step - first_step) <= _COUNTING_ERROR]
            for file, saved in _on_disk(history, reversed(reports)):
                if any(map(name_finder(saved.tensors), self._trained)):
                    return Restart(found.run, Resume(file.path, file.step, {}), self._live)
        return None

    def _candidates(self, history: History) -> Iterator[tuple[SavedFile, Snapshot]]:
        """A save from before training is left out, as every run with that seed would match it."""
        reports = [report for report in reversed(history.reports.values()) if report.step > 0]
        yield from itertools.islice(_on_disk(history, reports), _SAVES)
        norm = math.hypot(*self._live.weights.columns.norm.tolist())
        older = [report for report in reports[_SAVES:] if report.global_norm is not None]
        older.sort(key=lambda report: abs((report.global_norm or 0.0) - norm))
        yield from itertools.islice(_on_disk(history, older), _NEAREST_SAVES)

    def _matches(self, saved: Snapshot) -> dict[str, str]:
        """The trained weights that are as in the save, each with its name there."""
        saved_name = name_finder(saved.tensors)
        matches = {}
        for name in self._trained:
            twin = saved_name(name)
            stats = self._live.tensors[name]
            if twin and stats.scanned and stats.digest == saved.tensors[twin].digest:
                matches[name] = twin
        return matches

    def _could_be_fresh(self, matches: dict[str, str], saved: Snapshot) -> bool:
        """A weight that never moved is still as every run with that seed begins."""
        has_moved = any(map(saved.changes.get, matches.values()))
        is_most_of_first_save = saved.baseline is None and 2 * len(matches) > len(self._trained)
        return not (has_moved or is_most_of_first_save)


def _on_disk(history: History, reports: Iterable[Report]) -> Iterator[tuple[SavedFile, Snapshot]]:
    for report, file in history.files_on_disk(reports):
        with contextlib.suppress(HistoryError):
            yield file, history.snapshot(report.id, arrays=False)


def _has_moments(saved: Snapshot) -> bool:
    return saved.optimizer_state is not None and len(saved.optimizer_state.slots) > 0

"""The data of the heat map: how far each part of the model moved at each save, in a grid of bounded size."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ckptwatch.outputs.layers import Norms, group_by_module, relative, shared_modules
from ckptwatch.schema.findings import RANK, Report
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.names import plain_name, plain_names

# As many rows and columns as can be read on one of TensorBoard's cards.
ROWS = 16
COLUMNS = 40


@dataclass(frozen=True)
class HeatColumn:
    """One save, or the worst values of several consecutive saves."""

    first_step: int
    last_step: int
    saves: int
    """The number of saves that the column stands for."""
    change: np.ndarray
    """Each row's relative change, or NaN where that is unknown."""
    severity: np.ndarray
    """The `RANK` of each row's worst finding. One further entry at the end holds the verdict's rank."""

    def merged_with(self, later: HeatColumn) -> HeatColumn:
        """Return one column that stands for this one and the next."""
        return HeatColumn(
            first_step=self.first_step,
            last_step=later.last_step,
            saves=self.saves + later.saves,
            change=np.fmax(self.change, later.change),
            severity=np.maximum(self.severity, later.severity),
        )


class HeatMap:
    """A row for each group of layers and a column for each save. As the run grows, columns are merged.

    Args:
        snapshot: The save whose weights decide the rows.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        names = dict.fromkeys(plain_name(name) for name in snapshot.weights)
        groups = group_by_module(names, ROWS)
        self.labels = shortened(list(groups))
        self.columns: list[HeatColumn] = []
        self._row_of_tensor: dict[str, int] = {}
        self._row_of_module: dict[str, int] = {}
        """For findings on activations, which name a module."""
        for row, members in enumerate(groups.values()):
            for name in members:
                self._row_of_tensor[name] = row
                module = name.rpartition(".")[0]
                self._row_of_module.setdefault(module, row)

    def fits(self, snapshot: Snapshot) -> bool:
        """Tell whether any of a save's weights has a row here."""
        return any(plain_name(name) in self._row_of_tensor for name in snapshot.weights)

    def add(self, report: Report, parent: Report | None, snapshot: Snapshot, baseline: Norms) -> None:
        """Add a column for a save, after that of its parent. Columns that a resume left behind are dropped.

        Args:
            report: The verdict on the save.
            parent: The verdict on the save or live check that it follows, if there is one.
            snapshot: The save's statistics.
            baseline: The norms of the save from which its changes are measured.
        """
        while self.columns and (parent is None or self.columns[-1].first_step > parent.step):
            self.columns.pop()
        column = HeatColumn(
            first_step=report.step,
            last_step=report.step,
            saves=1,
            change=self._change_by_row(snapshot, baseline),
            severity=self._severity_by_row(report),
        )
        self.columns.append(column)
        if len(self.columns) > COLUMNS:
            self._merge_two_columns()

    def revise(self, report: Report) -> None:
        """Take in a new verdict on the latest save."""
        if self.columns:
            self.columns[-1].severity[:] = self._severity_by_row(report)

    def _merge_two_columns(self) -> None:
        """Merge the neighbours with the fewest saves. The latest column stays apart, as it may be revised."""
        pair_sizes = [left.saves + right.saves for left, right in itertools.pairwise(self.columns[:-1])]
        index = pair_sizes.index(min(pair_sizes))
        later = self.columns.pop(index + 1)
        self.columns[index] = self.columns[index].merged_with(later)

    def _change_by_row(self, snapshot: Snapshot, baseline: Norms) -> np.ndarray:
        """Return each row's change, with the row's tensors taken together as one vector."""
        names = plain_names(snapshot.changes)
        rows = np.array([self._row_of_tensor.get(name, -1) for name in names])
        norms = np.array(list(map(baseline.get, names)), float)  # None becomes NaN.
        distances = np.array(list(snapshot.changes.values()))
        changes: list[float | None] = [None] * len(self.labels)
        for row in range(len(self.labels)):
            is_in_row = (rows == row) & ~np.isnan(norms)
            if is_in_row.any():
                distance = math.hypot(*distances[is_in_row].tolist())
                changes[row] = relative(distance, math.hypot(*norms[is_in_row].tolist()))
        return np.array(changes, float)

    def _severity_by_row(self, report: Report) -> np.ndarray:
        severity = [0] * len(self.labels)
        for finding in report.findings:
            for name in map(plain_name, finding.tensors):
                row = self._row_of_tensor.get(name, self._row_of_module.get(name))
                if row is not None:
                    severity[row] = max(severity[row], RANK[finding.severity])
        return np.array([*severity, RANK[report.verdict]], np.int8)


def shortened(labels: list[str]) -> list[str]:
    """Drop the modules that all labels start with. The last stays if a label would start with a number."""
    prefix = shared_modules(labels)
    if any(label.removeprefix(prefix)[:1].isdigit() for label in labels):
        outer_modules, dot, _ = prefix.removesuffix(".").rpartition(".")
        prefix = outer_modules + dot
    return [label.removeprefix(prefix) for label in labels]

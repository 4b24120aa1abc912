"""What the live model tells of a save's tensors, and how its names map to the saved ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from ckptwatch.checkpoint import Checkpoint
from ckptwatch.schema.parameters import ParameterTable
from ckptwatch.schema.snapshot import Group, Snapshot
from ckptwatch.schema.tables import ABSENT
from ckptwatch.util.names import module_of, plain_name


@dataclass(frozen=True)
class TrainingState:
    """The state of training at one save, by the live model's names."""

    parameters: ParameterTable
    buffers: frozenset[str] = frozenset()
    ties: dict[str, str] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    members: list[list[list[str | None]]] = field(default_factory=list)
    """For each optimizer and each of its groups, the names of the parameters."""

    def name_state(self, checkpoint: Checkpoint) -> None:
        """Put the parameters' names into the opened copy of each optimizer's state, which has none."""
        saved_name = name_finder(checkpoint.tensors)
        unmatched = list(self.members)
        for optimizer in checkpoint.optimizers:
            sizes = [len(group.get("params") or ()) for group in optimizer.groups]
            members = next((groups for groups in unmatched if list(map(len, groups)) == sizes), None)
            if members is None:
                continue
            unmatched.remove(members)
            for group, names in zip(optimizer.groups, members, strict=True):
                group["param_names"] = [name and (saved_name(name) or name) for name in names]

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with this state, under the saved names."""
        saved_name = name_finder(snapshot.tensors.keys())
        parameters = self._saved_parameters(snapshot)
        ties = dict(snapshot.ties)
        for name, first_name in self.ties.items():
            saved = saved_name(name)
            saved_first = saved_name(first_name)
            if saved and saved_first:
                ties[saved] = saved_first
        buffers = frozenset(filter(None, map(saved_name, self.buffers)))
        groups = self.groups or snapshot.groups
        rows = snapshot.tensors.rows_of(self.parameters.names)
        has_all = ABSENT not in rows and len(snapshot.tensors) == len(parameters) + len(buffers)
        mirrors_model = has_all and np.array_equal(
            snapshot.tensors.columns["dtype"][rows], self.parameters.columns.dtype
        )
        return replace(
            snapshot,
            parameters=parameters,
            buffers=buffers,
            ties=ties,
            groups=groups,
            mirrors_model=mirrors_model,
        )

    def _saved_parameters(self, snapshot: Snapshot) -> ParameterTable:
        live = self.parameters
        if ABSENT not in snapshot.tensors.rows_of(live.names):
            return live
        saved_name = name_finder(snapshot.tensors.keys())
        rows = {saved: row for row, saved in enumerate(map(saved_name, live)) if saved}
        for row, name in enumerate(live) if snapshot.quantized else ():
            if live.columns.requires_grad[row] and not saved_name(name):
                # Where a quantized layer's scale is trained, the layer moves although its codes are frozen.
                layer = saved_name(f"{module_of(name)}.weight")
                if layer in snapshot.quantized:
                    rows[layer] = row
        return live.take(np.array(list(rows.values()), np.intp), list(rows))


def name_finder(saved_names: Collection[str]) -> Callable[[str], str | None]:
    """A function from a live name to the saved one. Wrappers and hooks may have changed it on the way."""

    @functools.cache
    def by_plain_name() -> dict[str, str]:
        return {plain_name(name): name for name in saved_names}

    def find(name: str) -> str | None:
        if name in saved_names:
            return name
        plain = plain_name(name)
        return by_plain_name().get(plain) or by_plain_name().get(f"module.{plain}")  # DDP's prefix.

    return find

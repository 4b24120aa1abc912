"""What the live model tells of a save's tensors, and how its names map to the saved ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from ckptwatch.checkpoint import Checkpoint
from ckptwatch.schema.snapshot import Group, Parameter, Snapshot
from ckptwatch.util.names import module_of, plain_name


@dataclass(frozen=True)
class TrainingState:
    """The state of training at one save, by the live model's names."""

    parameters: dict[str, Parameter] = field(default_factory=dict)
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
        saved_names = zip(map(saved_name, self.parameters), self.parameters.values(), strict=True)
        parameters = {saved: parameter for saved, parameter in saved_names if saved}
        for name, parameter in self.parameters.items() if snapshot.quantized else ():
            if parameter.requires_grad and not saved_name(name):
                # Where a quantized layer's scale is trained, the layer moves although its codes are frozen.
                layer = saved_name(f"{module_of(name)}.weight")
                if layer in snapshot.quantized:
                    parameters[layer] = parameter
        ties = dict(snapshot.ties)
        for name, first_name in self.ties.items():
            saved = saved_name(name)
            saved_first = saved_name(first_name)
            if saved and saved_first:
                ties[saved] = saved_first
        buffers = frozenset(filter(None, map(saved_name, self.buffers)))
        groups = self.groups or snapshot.groups
        saved_dtypes = dict(zip(snapshot.tensors, snapshot.tensors.columns["dtype"].tolist(), strict=True))
        is_as_live = [saved_dtypes.get(name) == each.dtype for name, each in self.parameters.items()]
        mirrors_model = all(is_as_live) and len(snapshot.tensors) == len(parameters) + len(buffers)
        return replace(
            snapshot,
            parameters=parameters,
            buffers=buffers,
            ties=ties,
            groups=groups,
            mirrors_model=mirrors_model,
        )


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

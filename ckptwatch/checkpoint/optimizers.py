"""Find the optimizers in a checkpoint's tree, and flatten each parameter's state into named slots."""

from __future__ import annotations

import math

from ckptwatch.checkpoint import limits
from ckptwatch.checkpoint.base import Optimizer
from ckptwatch.checkpoint.flat import BRANCHES, Node, members_of, unique_name
from ckptwatch.checkpoint.host_state import HostState
from ckptwatch.checkpoint.pickles.unpickle import Global, Instance
from ckptwatch.checkpoint.tensors.base import ArrayTensor, Tensor
from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.util.lazy import np

_SEARCH_DEPTH = 6
"""Trainers put an optimizer within a few levels of the top."""
_SCALARS = (type(None), int, float, complex, str, Global)


def is_optimizer(node: Node) -> bool:
    """Whether `node` is an optimizer's `state_dict`."""
    return (
        isinstance(node, dict)
        and "param_groups" in node
        and isinstance(node.get("state", {}), dict | HostState)
    )


def find_optimizers(root: Node) -> list[Optimizer]:
    """The optimizers under `root`, in the order in which they were saved."""
    found: list[Optimizer] = []
    seen: set[int] = set()
    flattener = _StateFlattener()

    def visit(node: Node, depth: int) -> None:
        if id(node) in seen or depth > _SEARCH_DEPTH:
            return
        seen.add(id(node))
        if is_optimizer(node):
            found.append(_read_optimizer(node, flattener))
            return
        for member in members_of(node):
            if isinstance(member, BRANCHES):
                visit(member, depth + 1)

    visit(root, 0)
    return found


def _read_optimizer(saved: dict[Node, Node], flattener: _StateFlattener) -> Optimizer:
    groups = [group for group in members_of(saved["param_groups"]) if isinstance(group, dict)]
    if isinstance(saved.get("state"), HostState):
        return Optimizer(groups, saved["state"], saved)
    state = {}
    for key, value in saved.get("state", {}).items():
        slots = flattener.slots_of(value)
        if isinstance(value, dict) or _has_tensors(slots):
            state[key] = slots
    # Some optimizers keep more beside `state`, such as slow weights. Each such entry counts as a parameter's.
    for key, value in saved.items():
        if key not in ("state", "param_groups") and not _is_scalar(value):
            slots = flattener.slots_of(value)
            if _has_tensors(slots):
                state[unique_name(str(key), state)] = slots
    return Optimizer(groups, state, saved)


def _has_tensors(slots: dict[str, Node]) -> bool:
    return any(isinstance(slot, Tensor) for slot in slots.values())


class _StateFlattener:
    """Gives each tensor in a parameter's state a slot, however deeply it is nested.

    Each container is entered only once, so that references cannot make a small pickle cost much.
    """

    def __init__(self) -> None:
        self._slots: dict[int, dict[str, Node]] = {}
        self._entered: set[int] = set()

    def slots_of(self, state: Node) -> dict[str, Node]:
        """The tensors in `state` by dotted name, and the scalars at its top level."""
        if id(state) not in self._slots:
            slots: dict[str, Node] = {}
            members = state if isinstance(state, dict) else {"state": state}
            for name, member in members.items():
                self._add(slots, str(name), member, 0)
            self._slots[id(state)] = slots
        return self._slots[id(state)]

    def _add(self, slots: dict[str, Node], name: str, node: Node, depth: int) -> None:
        if isinstance(node, Tensor):
            slot = node
        elif isinstance(node, BRANCHES):
            if depth < limits.NESTING and len(name) < limits.NAME_LENGTH:
                self._add_members(slots, name, node, depth)
                return
            slot = _unread_slot("it is nested too deeply in the optimizer's state")
        elif isinstance(node, float) and math.isnan(node):
            slot = ArrayTensor(np.array(node))
        elif not _is_scalar(node):
            slot = _unread_slot("the optimizer keeps it in an object that ckptwatch cannot look into")
        elif depth == 0:
            slot = node
        else:
            return
        slots[unique_name(name, slots)] = slot

    def _add_members(self, slots: dict[str, Node], name: str, node: Node, depth: int) -> None:
        if id(node) in self._entered:
            return
        self._entered.add(id(node))
        members = node.items() if isinstance(node, dict) else enumerate(node)
        for key, member in members:
            self._add(slots, f"{name}.{key}", member, depth + 1)


def _is_scalar(node: Node) -> bool:
    """Whether `node` is sure to hold no further values."""
    if isinstance(node, Instance):  # One without content is a device, an enum's member or the like.
        return node.state is None and not node.entries and not node.items
    return isinstance(node, _SCALARS)


def _unread_slot(reason: str) -> Tensor:
    """A slot that stands for values of unknown number, so that the report lists it as not checked."""
    return Tensor((0,), dtype_named("object"), reason)

"""The tree of components that tensor names spell out, with repeated layers folded into one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ckptwatch.records import Record

_DEPTH = 16
_NUMBERED = re.compile(r"(?<![0-9])([0-9]{1,9})([^0-9]*)\Z")


@dataclass(frozen=True)
class Component(Record):
    """Counts cover all repeats. A tied tensor adds no parameters."""

    name: str
    """Below its parent. `h.{0..5}` stands for six layers of one structure."""
    tensor_count: int
    parameters: int
    children: list[Component] = field(default_factory=list, repr=False)


@dataclass(slots=True)
class _Node:
    tensors: int = 0
    parameters: int = 0
    children: dict[str, _Node] = field(default_factory=dict)


_Run = tuple[str, _Node, int]
"""Equal, consecutively numbered siblings: their joint name, the first of them, and their count."""


def components(sizes: Iterable[tuple[str, int]]) -> list[Component]:
    """The top level of the tree, from each tensor's name and parameter count."""
    root = _Node()
    for name, size in sizes:
        node = root
        for part in name.split(".", _DEPTH):
            node = node.children.get(part) or node.children.setdefault(part, _Node())
            node.tensors += 1
            node.parameters += size
    return _built(_folded(root.children), 1)


def _built(runs: Iterable[_Run], repeats: int) -> list[Component]:
    found = []
    for name, node, count in runs:
        while len(inner := _branches(node)) == 1:
            name, node, count = f"{name}.{inner[0][0]}", inner[0][1], count * inner[0][2]
        times = repeats * count
        found.append(Component(name, node.tensors * times, node.parameters * times, _built(inner, times)))
    return found


def _branches(node: _Node) -> list[_Run]:
    """A module that holds nothing but tensors is a leaf."""
    inner = node.children.values()
    if not any(child.children for child in inner):
        return []
    own = _Node(
        node.tensors - sum(c.tensors for c in inner), node.parameters - sum(c.parameters for c in inner)
    )
    return [*_folded(node.children), *[("(itself)", own, 1)] * own.tensors]


def _folded(nodes: dict[str, _Node]) -> Iterator[_Run]:
    families: dict[tuple[str, ...], list[str]] = {}
    for name in nodes:
        match = _NUMBERED.search(name)
        families.setdefault((name[: match.start()], match[2]) if match else (name,), []).append(name)
    for affixes, names in families.items():
        if len(names) == 1:
            yield names[0], nodes[names[0]], 1
        else:
            yield from _runs({name: nodes[name] for name in names}, *affixes)


def _runs(nodes: dict[str, _Node], before: str, after: str) -> Iterator[_Run]:
    digits = {name: name[len(before) : len(name) - len(after)] for name in nodes}
    ordered = sorted(nodes, key=lambda name: int(digits[name]))
    runs = itertools.groupby(enumerate(ordered), lambda at: (int(digits[at[1]]) - at[0], nodes[at[1]]))
    for (_, node), members in runs:
        names = [name for _, name in members]
        if len(names) > 1:
            yield f"{before}{{{digits[names[0]]}..{digits[names[-1]]}}}{after}", node, len(names)
        else:
            yield names[0], node, 1

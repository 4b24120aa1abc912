"""Chooses and groups layers for displays that have no room for all of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.names import natural_key, plain_names

Item = TypeVar("Item")

Norms = dict[str, float]
"""Each tensor's L2 norm, by its plain name."""

Groups = dict[str, list[str]]
"""Tensors' names, by the label of their group."""

_LARGEST_GROUP_SHARE = 0.25
"""A group with more than this share of a model's tensors would hide too much."""


def norms_of(snapshot: Snapshot) -> Norms:
    """Return the norms that a later save's changes are relative to."""
    return dict(zip(plain_names(snapshot.tensors), snapshot.tensors.columns.norm.tolist(), strict=True))


def relative(distance: float | None, norm: float | None) -> float | None:
    """Return `distance / norm`, or None where that is undefined, as it is for a move away from all zeros."""
    if distance is None or norm is None:
        return None
    if distance == 0:
        return 0.0
    if 0 < norm < math.inf:
        return distance / norm
    return None


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` of the items, in order. The last is chosen first, and then the first."""
    if len(items) <= count:
        return list(items)
    last = len(items) - 1
    gaps = max(count - 1, 1)
    return [items[last - index * last // gaps] for index in reversed(range(count))]


def representatives(snapshot: Snapshot, count: int) -> list[str]:
    """Choose at most `count` tensors from all depths of a model.

    Trained tensors are preferred to frozen ones, matrices to vectors, and all of those to buffers.
    """
    parameters = snapshot.parameters
    frozen = set(parameters.where(~parameters.columns.requires_grad) if parameters else ())
    trained_matrices: list[str] = []
    trained_vectors: list[str] = []
    frozen_matrices: list[str] = []
    frozen_vectors: list[str] = []
    buffers: list[str] = []
    for name, stats in snapshot.tensors.items():
        if name not in snapshot.weights:
            if stats.scanned and stats.numel and stats.is_float and name not in snapshot.ties:
                buffers.append(name)
        elif name in frozen:
            tier = frozen_matrices if stats.is_matrix else frozen_vectors
            tier.append(name)
        else:
            tier = trained_matrices if stats.is_matrix else trained_vectors
            tier.append(name)
    chosen: list[str] = []
    for tier in (trained_matrices, trained_vectors, frozen_matrices, frozen_vectors, buffers):
        chosen += evenly_spaced(tier, count - len(chosen))
    return sorted(chosen, key=natural_key)


def group_by_module(names: Iterable[str], limit: int) -> Groups:
    """Sort tensors' names naturally, and divide them into at most `limit` groups along the model's modules.

    This goes down the tree of modules for as long as a level has few enough of them. If the last such level
    is lopsided, as when one module holds all the blocks, neighbours from the next level are merged instead.
    """
    ordered = sorted(names, key=natural_key)
    deepest = max((name.count(".") + 1 for name in ordered), default=0)
    groups: Groups = {}
    for depth in range(1, deepest + 1):
        finer = _groups_at_depth(ordered, depth)
        if len(finer) <= limit:
            groups = finer
            continue
        if groups and max(map(len, groups.values())) <= len(ordered) * _LARGEST_GROUP_SHARE:
            return groups
        return _merge_neighbours(finer, limit)
    return groups


def _groups_at_depth(names: list[str], depth: int) -> Groups:
    groups: Groups = {}
    for name in names:
        module = ".".join(name.split(".")[:depth])
        groups.setdefault(module, []).append(name)
    return groups


def _merge_neighbours(groups: Groups, limit: int) -> Groups:
    labels = list(groups)
    size = math.ceil(len(labels) / limit)
    merged: Groups = {}
    for start in range(0, len(labels), size):
        neighbours = labels[start : start + size]
        names = []
        for label in neighbours:
            names += groups[label]
        merged[range_label(neighbours[0], neighbours[-1])] = names
    return merged


def range_label(first: str, last: str) -> str:
    """Return a label such as `blocks.0 to 3`."""
    if first == last:
        return first
    return f"{first} to {last.removeprefix(shared_modules([first, last]))}"


def shared_modules(labels: Sequence[str]) -> str:
    """Return the modules that all the labels start with, such as `model.blocks.`, with the final dot."""
    module_paths = []
    for label in labels:
        first_name = label.split(" ")[0]  # The label may be a range.
        module_paths.append(first_name.split(".")[:-1])
    shared = ""
    for level in zip(*module_paths, strict=False):
        if len(set(level)) > 1:
            break
        shared += f"{level[0]}."
    return shared

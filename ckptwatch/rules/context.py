"""Facts about single tensors that explain what would otherwise be a surprise. No name is such a fact."""

from __future__ import annotations

import enum
import functools
import math
from collections import defaultdict

import numpy as np

from ckptwatch.rules.past import Interval, Past
from ckptwatch.rules.signals.pruning import looks_pruned, may_be_pruned
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.names import leaf_of, module_of

_TWIN_CANDIDATES = 4
"""A follower is held against so many trained tensors of its shape, those with the most alike paths."""
_HEADING = 0.5
"""A tensor follows another if the cosine between its move and the way to the other is above this."""
_NEAR = 0.5
"""It also does if it lies within this share of its norm from the other. Unrelated tensors lie at 1.4."""
_RESTARTED = 0.7
"""An adapter's matrix has been started afresh if its cosine with its earlier values is under this."""


class Fact(enum.Enum):
    """The values are what a report shows."""

    PRUNED = "pruned"
    FOLLOWS = "follows another tensor"
    MERGED = "merged with its adapter, which started afresh"
    UNUSED = "unused since training began"
    SWITCHED_OFF = "part of a fake quantizer that is switched off"


class Context:
    """Works out each fact once, for the tensors of one save."""

    def __init__(self, snapshot: Snapshot, past: Past, interval: Interval | None) -> None:
        self._snapshot = snapshot
        self._past = past
        self._interval = interval

    def by_fact(self) -> dict[str, list[str]]:
        """For a report: each fact that holds for any tensor, with those tensors."""
        facts = {
            Fact.PRUNED: self.masked | self.just_pruned,
            Fact.FOLLOWS: self.followers,
            Fact.MERGED: self.merged,
            Fact.UNUSED: self.unused,
            Fact.SWITCHED_OFF: self.switched_off,
        }
        tensors = self._snapshot.tensors
        return {
            fact.value: [name for name in tensors if name in names] for fact, names in facts.items() if names
        }

    @functools.cached_property
    def rewritten_by_design(self) -> frozenset[str]:
        """The tensors whose movement the optimizer need not explain."""
        parameters = self._snapshot.parameters
        renormed = set(parameters.where(parameters.columns.renormed) if parameters else ())
        return self.masked | self.just_pruned | self.followers | self.merged | renormed

    @functools.cached_property
    def masked(self) -> frozenset[str]:
        """The weights that `torch.nn.utils.prune` manages, which each have a mask beside them."""
        tensors = self._snapshot.tensors
        originals = tensors.ending_with("_orig")
        return frozenset(name for name in originals if f"{name.removesuffix('_orig')}_mask" in tensors)

    @functools.cached_property
    def just_pruned(self) -> frozenset[str]:
        """The weights that have been pruned since the baseline, through a mask or by zeroing small values."""
        if self._interval is None:
            return frozenset()
        changes = self._snapshot.changes
        pruned = {name for name in self.masked if changes.get(f"{name.removesuffix('_orig')}_mask") != 0}
        columns = self._interval.columns
        is_suspect = columns.new.is_matrix & (columns.new.norm < columns.old.norm)
        is_suspect[is_suspect] = may_be_pruned(columns.old.take(is_suspect), columns.new.take(is_suspect))
        for name, old, new in self._interval.pairs_where(is_suspect):
            if looks_pruned(old, new, changes.get(name, math.inf)):
                pruned.add(name)
        return frozenset(pruned)

    @functools.cached_property
    def followers(self) -> frozenset[str]:
        """The weights that no gradient trains, and that move towards a trained twin, as a teacher's do."""
        snapshot = self._snapshot
        if self._interval is None or not snapshot.parameters:
            return frozenset()
        parameters = snapshot.parameters
        # The samples behind `has_grad` miss a layer that runs for few inputs, as an expert does.
        gradients = parameters.gradients
        was_active = (gradients.active > 0) & (gradients.idle < (self._interval.steps or 0))
        has_gradient = parameters.columns.has_grad.astype(bool) | was_active
        untrained = parameters.where(~(has_gradient & parameters.columns.group.astype(bool)))
        if not any(map(snapshot.changes.get, untrained)):
            return frozenset()
        trained: dict[tuple[object, ...], list[str]] = defaultdict(list)
        moved = []
        for name, old, new in self._interval.pairs:
            if name in untrained and snapshot.changes.get(name):
                moved.append((name, old, new))
            elif name in parameters and name not in untrained:
                trained[new.shape, leaf_of(name)].append(name)
        found = set()
        for name, old, new in moved:
            twins = sorted(trained[new.shape, leaf_of(name)], key=lambda twin: -_common_ending(name, twin))
            if any(self._follows(old, new, twin) for twin in twins[:_TWIN_CANDIDATES]):
                found.add(name)
        # A few values say little, so a layer's vectors go with its matrix.
        layers = set(map(module_of, found))
        return frozenset(
            found | {name for name, _, new in moved if module_of(name) in layers and not new.is_matrix}
        )

    @functools.cached_property
    def merged(self) -> frozenset[str]:
        """The frozen matrices that changed while their low-rank adapters restarted, with those adapters."""
        snapshot = self._snapshot
        if self._interval is None or not snapshot.parameters:
            return frozenset()
        fixed = snapshot.parameters.where(~snapshot.parameters.columns.requires_grad)
        if not any(map(snapshot.changes.get, fixed)):
            return frozenset()
        frozen = []
        trained: dict[str, list[tuple[TensorStats, TensorStats]]] = defaultdict(list)
        for name, old, new in self._interval.pairs:
            parameter = snapshot.parameters.get(name)
            if parameter is None or len(new.shape) != 2 or not snapshot.changes.get(name):
                continue
            if not parameter.requires_grad:
                frozen.append(new)
                continue
            for holder in _modules_above(name):
                trained[holder].append((old, new))
        found: set[str] = set()
        for base in frozen:
            holder = next((module for module in _modules_above(base.name) if trained[module]), "")
            adapter = trained[holder]
            if _is_adapter_of(base, [new for _, new in adapter]) and any(map(self._has_restarted, adapter)):
                found.update([base.name, *(new.name for _, new in adapter)])
        return frozenset(found)

    @functools.cached_property
    def unused(self) -> frozenset[str]:
        """The trainable parameters that have never had a gradient other than zero."""
        parameters = self._snapshot.parameters
        if parameters is None:
            return frozenset()
        found = set()
        inactive = parameters.where(parameters.columns.requires_grad & (parameters.gradients.active == 0))
        for name, parameter in inactive.items():
            has_moved = any(save.changes.get(name) for save in self._past.saves)
            if parameter.gradient or (parameter.has_grad is False and not has_moved):
                found.add(name)
        return frozenset(found - self.followers)

    @functools.cached_property
    def switched_off(self) -> frozenset[str]:
        """Until a fake quantizer is first used, its scale holds whatever was in that memory."""
        found: set[str] = set()
        for name, stats in self._snapshot.tensors.ending_with(".fake_quant_enabled").items():
            if stats.scanned and not stats.abs_max:
                found.update(f"{module_of(name)}.{leaf}" for leaf in ("scale", "zero_point"))
        return frozenset(found)

    def _follows(self, old: TensorStats, new: TensorStats, twin: str) -> bool:
        assert self._interval is not None
        twin_now = self._snapshot.tensors[twin]
        distance = twin_now.distance(new)
        if distance is not None and distance < _NEAR * new.norm:
            return True
        start, end, goal_before, goal = map(_values_of, (old, new, self._interval.before(twin), twin_now))
        if start is None or end is None or goal_before is None or goal is None:
            return False
        return _heads_for(start, end, (goal_before + goal) / 2)

    def _has_restarted(self, pair: tuple[TensorStats, TensorStats]) -> bool:
        old, new = pair
        cosine = new.cosine(old, self._snapshot.changes[new.name])
        return not new.rms or (cosine is not None and cosine < _RESTARTED)


def _heads_for(start: np.ndarray, end: np.ndarray, goal: np.ndarray) -> bool:
    """Whether a move takes on the goal's values, and doesn't merely lose the start's.

    Half of the way to any unrelated tensor is to forget the start, as zeroing or a new initialisation does.
    So the move must also gain its share of what the goal has and the start has not.
    """
    move = end - start
    way = goal - start
    least_share = _HEADING * np.linalg.norm(move) / (np.linalg.norm(way) or 1.0)
    news = goal - start * (goal @ start) / ((start @ start) or 1.0)
    # A single value has no direction other than its own.
    directions = [way, news] if len(start) > 1 else [way]
    return all(move @ each > least_share * (each @ each) for each in directions)


def _values_of(stats: TensorStats | None) -> np.ndarray | None:
    """The fingerprint, in which distances and angles are about as in the tensor."""
    if stats is None or stats.sketch is None:
        return None
    return np.multiply(stats.sketch, stats.sketch_unit, dtype=np.float64)


def _common_ending(one: str, other: str) -> int:
    """How many parts the two names have in common at their ends."""
    pairs = zip(reversed(one.split(".")), reversed(other.split(".")), strict=False)
    return next((count for count, (part, twin) in enumerate(pairs) if part != twin), one.count(".") + 1)


def _modules_above(name: str) -> list[str]:
    """The nearest three, which is as deep as an adapter's matrices lie in the layer that they adapt."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, max(len(parts) - 4, 0), -1)]


def _is_adapter_of(base: TensorStats, matrices: list[TensorStats]) -> bool:
    """Whether they are two thin matrices whose product has the base's shape."""
    if len(matrices) != 2:
        return False
    sizes = sorted(matrices[0].shape + matrices[1].shape)
    return sizes[0] == sizes[1] and sizes[2:] == sorted(base.shape)

"""Facts about single tensors that explain what would otherwise be a surprise. No name is such a fact."""

from __future__ import annotations

import enum
import functools
import math
from collections import defaultdict

from ckptwatch.rules.past import Interval, Past
from ckptwatch.rules.signals import following
from ckptwatch.rules.signals.pruning import looks_pruned, may_be_pruned, new_zeros
from ckptwatch.schema.fingerprints import cosine, sketch_of
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import is_among
from ckptwatch.util.names import module_of

_REMAINS = 0.15
"""Pruning, a merge and `max_norm` all leave more than this cosine with the old values. Chance leaves 0.03."""
_LEFT_BY_MERGE = 0.8
_LEFT_BY_PRUNING = 0.2
_LEFT_BY_MAX_NORM = 0.02
"""Each leaves more than this share of a tensor's norm. A merge only adds, and pruning keeps the largest."""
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
        # With a new mask, the search for a lottery ticket may also draw new values.
        just_pruned = [name for name in self.just_pruned if self._keeps_size(name, _LEFT_BY_PRUNING)]
        masked = [name for name in self.masked if self._survives(name, _LEFT_BY_PRUNING)]
        return frozenset([*just_pruned, *masked, *self._renormed, *self.followers, *self.merged])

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
        if self._interval is None or not self._snapshot.parameters:
            return frozenset()
        return following.followers(self._interval, self._snapshot.parameters)

    @functools.cached_property
    def former_followers(self) -> frozenset[str]:
        """The weights that followed a twin until the save before, and whose latest move no twin explains."""
        previous = self._past.previous
        return frozenset(previous.context.get(Fact.FOLLOWS.value, ()) if previous else ()) - self.followers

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
                found.update(new.name for _, new in adapter)
                if self._survives(base.name, _LEFT_BY_MERGE):
                    found.add(base.name)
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

    @functools.cached_property
    def _renormed(self) -> list[str]:
        """The embeddings whose change can be that of `max_norm`, which shortens rows and zeroes none."""
        parameters = self._snapshot.parameters
        if self._interval is None or not parameters:
            return []
        has_max_norm = is_among(self._interval.columns.names, parameters.where(parameters.columns.renormed))
        return [
            name
            for name, old, new in self._interval.pairs_where(has_max_norm)
            if new_zeros(old, new) <= 0 and self._survives(name, _LEFT_BY_MAX_NORM)
        ]

    def _survives(self, name: str, least_share: float) -> bool:
        """False if the tensor has been zeroed or replaced, which is more than any design does to it."""
        old = sketch_of(self._interval.before(name)) if self._interval else None
        new = sketch_of(self._snapshot.tensors[name])
        if old is None or new is None or old.shape != new.shape or not old.any():
            return True
        return self._keeps_size(name, least_share) and cosine(old, new) > _REMAINS

    def _keeps_size(self, name: str, least_share: float) -> bool:
        old = self._interval.before(name) if self._interval else None
        return old is None or self._snapshot.tensors[name].norm >= least_share * old.norm

    def _has_restarted(self, pair: tuple[TensorStats, TensorStats]) -> bool:
        old, new = pair
        kept = new.cosine(old, self._snapshot.changes[new.name])
        return not new.rms or (kept is not None and kept < _RESTARTED)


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

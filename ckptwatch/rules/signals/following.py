"""Find the weights that follow a trained twin, as those of a teacher or a target network do.

Such a weight is excused from the rules on damage. So it is not enough that it resembles a twin: its move must
be one that averaging or copying the twin can have made.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ckptwatch.rules.past import Interval
from ckptwatch.schema.fingerprints import cosine, sketch_of
from ckptwatch.schema.parameters import ParameterTable
from ckptwatch.util.names import leaf_of, module_of

_TWIN_CANDIDATES = 4
"""A weight is held against so many trained ones of its shape, those with the most alike paths."""
_HEADING = 0.5
"""A weight heads for its twin if the cosine between its move and the way there is above this."""
_DETOUR = 1.5
"""Between two saves, a twin may have been this many times as far from its end as it was at its start."""
_NEAR = 0.5
"""A weight that has caught up with its twin lies within this share of its norm. Unrelated ones lie at 1.4."""
_ROUNDING = 0.01
"""A copy in 16 bits differs from its twin by less than this share of the norm."""
_UNRELATED = 0.2
"""Two matrices with a cosine under this have not begun as copies."""


class Approach(enum.IntEnum):
    """How a weight has moved with respect to a twin, in the order of how well the twin explains that."""

    BEYOND_REACH = enum.auto()
    """It has gone further than following would have taken it."""
    WITHIN_REACH = enum.auto()
    """Its move is short enough, but has another direction."""
    TAKEN_OVER = enum.auto()
    """It was unrelated to the twin, and now has its values."""
    FOLLOWING = enum.auto()


def followers(interval: Interval, parameters: ParameterTable) -> frozenset[str]:
    """The weights that no gradient trains, and whose moves a trained twin explains."""
    untrained = _untrained(interval, parameters)
    if not any(map(interval.end.changes.get, untrained)):
        return frozenset()
    tensors = interval.end.tensors
    approaches = {}
    for name, twins in _with_twins(interval, parameters, untrained):
        approaches[name] = max(_approach(interval, name, twin) for twin in twins)

    # At its first update, a whole target network takes over. One layer that does so has been overwritten.
    found = [name for name in approaches if approaches[name] >= Approach.TAKEN_OVER]
    if sum(tensors[name].is_matrix for name in found) < 2:
        found = [name for name in found if approaches[name] is Approach.FOLLOWING]

    # The direction of a few values says little, so a layer's vectors go with its matrix.
    layers = set(map(module_of, found))
    vectors = [name for name in approaches if module_of(name) in layers and not tensors[name].is_matrix]
    return frozenset([*found, *(name for name in vectors if approaches[name] > Approach.BEYOND_REACH)])


def heads_for(start: np.ndarray, end: np.ndarray, goal: np.ndarray) -> bool:
    """Whether a move takes on the goal's values, and doesn't merely lose the start's.

    Half of the way to any unrelated tensor is to forget the start, as zeroing or a new initialisation does.
    So the move must also gain its share of what the goal has and the start has not.
    """
    move = end - start
    way = goal - start
    unlike_start = goal - start * (goal @ start) / ((start @ start) or 1.0)
    # A move straight to the goal covers the same share of both, which is its length over that of the way.
    least_share = _HEADING * np.linalg.norm(move) / (np.linalg.norm(way) or 1.0)
    # For a single value, nothing is unlike the start.
    directions = [way, unlike_start] if len(start) > 1 else [way]
    return all(move @ each > least_share * (each @ each) for each in directions)


def _untrained(interval: Interval, parameters: ParameterTable) -> ParameterTable:
    # The samples behind `has_grad` miss a layer that runs for few inputs, as an expert does.
    gradients = parameters.gradients
    was_active = (gradients.active > 0) & (gradients.idle < (interval.steps or 0))
    has_gradient = parameters.columns.has_grad.astype(bool) | was_active
    return parameters.where(~(has_gradient & parameters.columns.group.astype(bool)))


def _with_twins(
    interval: Interval, parameters: ParameterTable, untrained: ParameterTable
) -> Iterator[tuple[str, list[str]]]:
    """Each untrained weight that has moved, with the likeliest twins among the trained ones of its shape."""
    trained_by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
    untrained_by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, _, new in interval.pairs:
        if name in parameters:
            by_shape = untrained_by_shape if name in untrained else trained_by_shape
            by_shape[new.shape].append(name)
    for shape, names in untrained_by_shape.items():
        trained = trained_by_shape[shape]
        # Where the names tell nothing, a copy still has its tensors in the same order.
        for name, in_same_place in zip(names, itertools.cycle(trained), strict=False):
            if interval.end.changes.get(name):
                alike = [twin for twin in trained if leaf_of(twin) == leaf_of(name)]
                alike.sort(key=functools.partial(_common_ending, name), reverse=True)
                yield name, [*alike[:_TWIN_CANDIDATES], in_same_place]


def _approach(interval: Interval, name: str, twin: str) -> Approach:
    start = sketch_of(interval.before(name))
    end = sketch_of(interval.end.tensors[name])
    twin_start = sketch_of(interval.before(twin))
    twin_end = sketch_of(interval.end.tensors[twin])
    if start is None or end is None or twin_start is None or twin_end is None:
        return Approach.BEYOND_REACH

    norm = np.linalg.norm
    goal = (twin_start + twin_end) / 2
    slack = _DETOUR * norm(twin_end - twin_start) + _ROUNDING * norm(twin_end)
    if norm(end - start) > norm(goal - start) + slack:
        return Approach.BEYOND_REACH
    has_caught_up = norm(end - twin_end) < min(slack, _NEAR * norm(twin_end))
    if has_caught_up and start.any() and cosine(start, twin_start) < _UNRELATED:
        return Approach.TAKEN_OVER
    return Approach.FOLLOWING if has_caught_up or heads_for(start, end, goal) else Approach.WITHIN_REACH


def _common_ending(one: str, other: str) -> int:
    """How many parts the two names have in common at their ends."""
    pairs = zip(reversed(one.split(".")), reversed(other.split(".")), strict=False)
    return next((count for count, (part, twin) in enumerate(pairs) if part != twin), one.count(".") + 1)

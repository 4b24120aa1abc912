"""Hold three sets of tensors against each other: the model's, the optimizers' and the loss's."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from ckptwatch.monitor.setup import compat
from ckptwatch.monitor.setup.tensors import distance, is_plain, sample, unregistered
from ckptwatch.schema.setup import Membership, Unregistered

_MAX_SIGHTINGS = 512
"""A loop that makes new layers at each step would otherwise fill the memory with their samples."""
_FOLLOWED_ENTRIES = 4
"""How many of the optimizers' idle tensors are sampled, to see that nothing else updates them."""


def members_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@dataclass
class _Sighting:
    """A parameter that the loss depended on, and that the model doesn't list."""

    parameter: weakref.ref[torch.Tensor]
    shape: tuple[int, ...]
    values: torch.Tensor
    first_step: int
    last_step: int
    could_be_remade: bool

    def is_unchanged(self) -> bool:
        parameter = self.parameter()
        if parameter is None or self.first_step == self.last_step or parameter.shape != self.shape:
            return False
        return distance(sample(parameter), self.values) == 0


class LossParameters:
    """Follows the parameters in the loss's graph that are not the model's."""

    def __init__(self) -> None:
        self._sightings: list[_Sighting] = []

    def look(self, leaves: Iterable[tuple[torch.Tensor, bool]], module: nn.Module, step: int) -> None:
        own = {id(parameter): parameter for parameter in module.parameters()}
        leaves = list(leaves)
        in_graph = {id(leaf) for leaf, _ in leaves}
        # Meta-learning runs copies of the model, or of its head, in place of the originals.
        replaced_shapes = {parameter.shape for key, parameter in own.items() if key not in in_graph}
        has_own_layers = not in_graph.isdisjoint(own)
        known = {id(sighting.parameter()): sighting for sighting in self._sightings}
        for leaf, is_weight in leaves:
            if id(leaf) in own or not isinstance(leaf, nn.Parameter) or not is_plain(leaf):
                continue
            if id(leaf) in known:
                known[id(leaf)].last_step = step
            elif len(self._sightings) < _MAX_SIGHTINGS:
                could_be_remade = is_weight and has_own_layers and leaf.shape not in replaced_shapes
                reference: weakref.ref[torch.Tensor] = weakref.ref(leaf)
                shape = tuple(leaf.shape)
                self._sightings.append(_Sighting(reference, shape, sample(leaf), step, step, could_be_remade))

    def ids(self) -> set[int]:
        return {id(sighting.parameter()) for sighting in self._sightings}

    def read(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> Unregistered:
        if not self._sightings:
            return Unregistered()
        accounted_for = {id(parameter) for each in optimizers for parameter in members_of(each)}
        accounted_for.update(map(id, module.parameters()))
        idle = {id(sighting.parameter()) for sighting in self._sightings if sighting.is_unchanged()}
        idle -= accounted_for
        training: dict[int, str] = {}
        for place, tensor in unregistered(module) if idle else ():
            # A teacher or a perceptual loss that is hidden on purpose is in eval mode.
            if id(tensor) in idle and getattr(place.owner(), "training", True):
                training.setdefault(id(tensor), place.name)
        return Unregistered(list(training.values()), self._remade())

    def _remade(self) -> list[tuple[int, ...]]:
        first_of_shape: dict[tuple[int, ...], _Sighting] = {}
        remade = []
        for sighting in self._sightings:
            if not sighting.could_be_remade or sighting.first_step != sighting.last_step:
                continue
            first = first_of_shape.setdefault(sighting.shape, sighting)
            is_successor = first.parameter() is None and sighting.first_step > first.first_step
            if is_successor and sighting.shape not in remade and distance(first.values, sighting.values):
                remade.append(sighting.shape)
        return remade


class OptimizerMembers:
    """Follows which tensors the optimizers hold, and which of them get gradients."""

    def __init__(self) -> None:
        self.trained: dict[int, list[torch.Tensor]] = {}
        """For each optimizer, its tensors that had a gradient at the latest look."""
        self._idle: dict[int, list[torch.Tensor]] = {}
        """For each optimizer, its tensors that are not the model's and had none."""
        self._idle_values: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._is_at_rest: dict[int, bool] = {}
        """Whether those were the same tensors at the look before."""
        self._has_looked_twice: dict[int, bool] = {}
        self._orphans: list[str] = []
        self._shared: list[torch.Tensor] = []
        self._applied: dict[int, tuple[weakref.ref[torch.Tensor], int, int]] = {}
        """For a shared tensor: its latest step's gradient, that one's write count, and the optimizer."""
        self._stepped_twice: set[int] = set()
        self._watches_left = 0

    def look(self, module: nn.Module, optimizers: Sequence[Optimizer], number: int) -> None:
        """Call this now and then, when the gradients are ready for the optimizer of that number."""
        members = members_of(optimizers[number])
        own = set(map(id, module.parameters()))
        self.trained[number] = [member for member in members if member.grad is not None]
        idle = [member for member in members if member.grad is None and id(member) not in own]
        self._has_looked_twice[number] = self.needs_second_look(number)
        self._is_at_rest[number] = list(map(id, idle)) == list(map(id, self._idle.get(number, ())))
        if not self._is_at_rest[number]:
            followed = [member for member in idle if is_plain(member)][:_FOLLOWED_ENTRIES]
            self._idle_values[number] = [(member, sample(member)) for member in followed]
        self._idle[number] = idle

        # A wrapper shares its groups with the optimizer inside it, and is no second optimizer.
        groups = {id(group): group for optimizer in optimizers for group in optimizer.param_groups}
        counts = Counter(key for group in groups.values() for key in set(map(id, group["params"])))
        self._shared = [member for member in members if counts[id(member)] > 1] or self._shared
        self._watches_left = len(optimizers)
        if idle:
            named = module.named_parameters()
            self._orphans = [name for name, each in named if each.grad is not None and id(each) not in counts]

    def trained_ids(self) -> set[int]:
        return set(map(id, itertools.chain.from_iterable(self.trained.values())))

    def needs_second_look(self, number: int) -> bool:
        """Whether the latest look was the first to find idle tensors that are not the model's."""
        return bool(self._idle.get(number)) and not self._has_looked_twice[number]

    def before_step(self, number: int) -> None:
        """For one round of steps after a look, see whether two optimizers apply the same gradient."""
        if not self._watches_left:
            return
        self._watches_left -= 1
        trained = set(map(id, self.trained.get(number, ()))) if self._shared else set()
        for parameter in self._shared:
            gradient = parameter.grad
            if gradient is None or id(parameter) not in trained:
                continue
            writes = compat.write_count(gradient)
            if earlier := self._applied.get(id(parameter)):
                earlier_gradient, earlier_writes, earlier_number = earlier
                if earlier_gradient() is gradient and earlier_writes == writes and earlier_number != number:
                    self._stepped_twice.add(id(parameter))
            self._applied[id(parameter)] = (weakref.ref(gradient), writes, number)

    def read(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> Membership:
        repeated: set[int] = set()
        for number, optimizer in enumerate(optimizers):
            counts = Counter(map(id, self.trained.get(number, ())))
            if len(counts) < len(members_of(optimizer)):
                repeated.update(key for key, count in counts.items() if count > 1)
        stale = sum(len(idle) for number, idle in self._idle.items() if self._stands_still(number))
        names = {}
        if repeated or self._stepped_twice:
            names = {id(parameter): name for name, parameter in module.named_parameters()}
        return Membership(
            stale=stale,
            orphans=self._orphans if stale else [],
            repeated=[name for key, name in names.items() if key in repeated],
            stepped_twice=[name for key, name in names.items() if key in self._stepped_twice],
        )

    def _stands_still(self, number: int) -> bool:
        """Master weights in float32 are not the model's either, and may get their gradients only later."""
        followed = self._idle_values.get(number)
        if not followed or not self._is_at_rest[number]:
            return False
        return all(distance(sample(member), values) == 0 for member, values in followed)

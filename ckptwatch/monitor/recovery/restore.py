"""Put a save back into the live model, its optimizers and its averages.

Making a `Restoration` changes nothing, and raises if anything would not fit. So it is all or nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ckptwatch.activations.capture.isolation import sharded_modules
from ckptwatch.checkpoint import Checkpoint, Tensor, base
from ckptwatch.checkpoint.flat import Node, members_of
from ckptwatch.checkpoint.pickles.unpickle import Global, Instance
from ckptwatch.models.values import to_torch
from ckptwatch.monitor.recovery.copying import copy_into, require_copyable
from ckptwatch.monitor.recovery.trainee import AveragedWeights
from ckptwatch.monitor.replicas import is_shard
from ckptwatch.monitor.request import LiveModel
from ckptwatch.monitor.training_state import name_finder
from ckptwatch.util.errors import CheckpointError

if TYPE_CHECKING:
    from torch.optim import Optimizer

_TRAINED_WEIGHTS = "current_model_state"
"""Where a save of averaged weights has the ones that the optimizer works on."""
_SCHEDULED_OPTIONS = ("lr", "momentum", "weight_decay")
"""How the names of a parameter group's scheduled numbers end. They go on, and its other numbers go back."""


class Restoration:
    """The writes that bring training back to a save.

    Args:
        checkpoint: The save.
        model: The model in training.
        averages: What follows its weights.

    Raises:
        CheckpointError: The save is damaged or does not fit.
    """

    def __init__(self, checkpoint: Checkpoint, model: LiveModel, averages: Sequence[AveragedWeights]) -> None:
        self._checkpoint = checkpoint
        self._writes: list[Callable[[], object]] = []
        checkpoint.require_readable()
        for module in sharded_modules(model.module):
            module.reshard()  # After a forward pass, a module may still show gathered copies of its weights.
        self._parameters = dict(model.module.named_parameters(remove_duplicate=False))
        self._plan_model(model)
        unmatched = list(checkpoint.optimizers)
        for optimizer in model.optimizers:
            self._plan_optimizer(optimizer, unmatched)
        for average in averages:
            self._plan_tree("the average", self._saved_average(average), average.tensors)
        if damage := checkpoint.verify():
            raise damage[0]

    def apply(self) -> None:
        """It can fail only if the file does, between its verification and now."""
        with torch.no_grad():
            for write in self._writes:
                write()
            for parameter in self._parameters.values():
                if parameter.grad is not None:  # It may be waiting for an update.
                    parameter.grad.zero_()
        for file in self._checkpoint.contents.files:
            file.confirm_unchanged()

    def _plan_model(self, model: LiveModel) -> None:
        """What the save lacks stays as it is, unless it is trained. Frozen weights are often left out."""
        stored = self._checkpoint.as_stored  # The live model holds a quantized layer's codes too.
        saved = stored.others.get(_TRAINED_WEIGHTS, stored.tensors)
        saved_name = name_finder(saved)
        buffers = dict(model.module.named_buffers(remove_duplicate=False))
        restored = set()
        for name, tensor in {**self._parameters, **buffers}.items():
            if id(tensor) not in restored and (found := saved_name(name)):
                restored.add(id(tensor))
                self._plan_copy(name, saved[found], tensor)
        held = {id(p) for each in model.optimizers for group in each.param_groups for p in group["params"]}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and id(parameter) in held and id(parameter) not in restored:
                raise CheckpointError(f"It lacks {name}, which is being trained.")

    def _plan_optimizer(self, optimizer: Optimizer, unmatched: list[base.Optimizer]) -> None:
        """A parameter of which the save has no state starts afresh, as it would after a resume."""
        states: dict[int, Node] = {}
        saved = next((each for each in unmatched if _has_groups_of(each, optimizer)), None)
        if saved is None and unmatched:
            raise CheckpointError(f"It holds no optimizer with the groups of {type(optimizer).__name__}.")
        if saved:
            unmatched.remove(saved)
            by_key = {str(key): state for key, state in saved.tree.get("state", {}).items()}
            for saved_group, group in zip(saved.groups, optimizer.param_groups, strict=False):
                self._plan_options(saved_group, group)
                for key, parameter in self._members(saved_group, group):
                    if str(key) in by_key:
                        states[id(parameter)] = by_key[str(key)]
            for key in saved.tree.keys() - {"state", "param_groups"}:  # Such as Lookahead's slow weights.
                self._plan_tree(str(key), saved.tree[key], optimizer.state_dict().get(key))

        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in states:
                    self._plan_entry(optimizer.state, parameter, states[id(parameter)], parameter)
                else:
                    self._writes.append(functools.partial(optimizer.state.pop, parameter, None))

    def _members(
        self, saved: Mapping[str, Node], group: Mapping[str, Any]
    ) -> list[tuple[Node, torch.Tensor]]:
        """Each parameter of the group, after its key in the saved state."""
        keys = list(members_of(saved.get("params")))
        parameters = list(group["params"])
        is_gathered = self._checkpoint.contents.format != "torch-distributed"
        if is_gathered and any(map(is_shard, parameters)):  # torch has numbered them in the model's order.
            places = {id(parameter): place for place, parameter in enumerate(self._parameters.values())}
            if not any(isinstance(key, str) for key in keys):
                parameters.sort(key=lambda parameter: places[id(parameter)])
        return list(zip(keys, parameters, strict=True))

    def _plan_options(self, saved: Mapping[str, Node], group: MutableMapping[str, Any]) -> None:
        """Some optimizers keep a part of their state in the groups, such as a count or a step size."""
        for key, value in saved.items():
            is_number = isinstance(value, Tensor) or type(value) in (int, float)
            if is_number and key in group and group["params"] and not key.endswith(_SCHEDULED_OPTIONS):
                self._plan_entry(group, key, value, group["params"][0])

    def _plan_entry(self, holder: Any, key: object, saved: Node, parameter: torch.Tensor) -> None:
        """Make `holder[key]`, a part of an optimizer's state, what was saved."""
        live = holder.get(key)
        if isinstance(saved, dict) and hasattr(live, "__dict__") and not isinstance(live, dict):
            for name in saved.keys() & vars(live).keys():  # An object is read as its attributes.
                self._plan_entry(vars(live), name, saved[name], parameter)
        elif isinstance(saved, dict) and isinstance(live, dict):
            for name in live.keys() - saved.keys():
                self._writes.append(functools.partial(live.pop, name))
            for name, member in saved.items():
                self._plan_entry(live, name, member, parameter)
        elif isinstance(saved, Tensor) and isinstance(live, torch.Tensor) and live.shape == saved.shape:
            self._plan_copy("the optimizer's state", saved, live)
        elif not isinstance(saved, Global | Instance):  # Such a constant, as a dtype, has not changed.
            _require_plain(saved)
            self._writes.append(lambda: operator.setitem(holder, key, _rebuilt(saved, parameter)))

    def _saved_average(self, average: AveragedWeights) -> Node:
        if average.keys is None:
            names = set(average.tensors) if isinstance(average.tensors, Mapping) else set()
            found = [each for each in self._checkpoint.as_stored.others.values() if names <= each.keys()]
            if len(found) != 1:
                raise CheckpointError(f"It holds {len(found)} further sets of weights that fit the average.")
            return found[0]
        node: Node = self._checkpoint.top
        for key in average.keys:
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def _plan_tree(self, name: str, saved: Node, live: object) -> None:
        """Write to the tensors within `live`, as far as the save has something in their places."""
        if isinstance(live, torch.Tensor) and isinstance(saved, Tensor):
            self._plan_copy(name, saved, live)
        elif isinstance(live, torch.Tensor) and isinstance(saved, int | float):
            self._writes.append(functools.partial(live.fill_, saved))
        elif isinstance(live, Mapping) and isinstance(saved, dict):
            for key in live.keys() & saved.keys():
                self._plan_tree(f"{name}'s {key}", saved[key], live[key])
        elif isinstance(live, list | tuple) and isinstance(saved, list):
            for saved_item, item in zip(saved, live, strict=False):
                self._plan_tree(name, saved_item, item)

    def _plan_copy(self, name: str, saved: Tensor, live: torch.Tensor) -> None:
        require_copyable(name, saved, live)
        self._writes.append(functools.partial(copy_into, live, saved))


def _has_groups_of(saved: base.Optimizer, optimizer: Optimizer) -> bool:
    """Whether its groups are the optimizer's first ones. Groups are added as layers are unfrozen."""
    sizes = [len(members_of(group.get("params"))) for group in saved.groups]
    return sizes == [len(group["params"]) for group in optimizer.param_groups[: len(sizes)]]


def _require_plain(saved: Node) -> None:
    if isinstance(saved, Global | Instance):
        raise CheckpointError("An optimizer's state holds a pickled object, whose code ckptwatch never runs.")
    if isinstance(saved, Tensor):
        require_copyable("the optimizer's state", saved, None)
    for member in members_of(saved):
        _require_plain(member)


def _rebuilt(saved: Node, parameter: torch.Tensor) -> object:
    """A part of a parameter's state that the live optimizer has in another form, or not at all."""
    if isinstance(saved, dict):
        return {key: _rebuilt(member, parameter) for key, member in saved.items()}
    if isinstance(saved, list):
        return [_rebuilt(member, parameter) for member in saved]
    if not isinstance(saved, Tensor):
        return saved
    if saved.shape != tuple(parameter.shape):
        return to_torch(saved).to(parameter.device)
    tensor = torch.empty_like(parameter, dtype=getattr(torch, saved.dtype.name))
    copy_into(tensor, saved)
    return tensor

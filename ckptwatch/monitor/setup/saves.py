"""Tell whether a save would give the model back: what it lacks, what a loader refuses, and broken ties."""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ckptwatch.checkpoint.optimizers import is_optimizer
from ckptwatch.monitor.parts import ModelParts
from ckptwatch.monitor.setup import compat
from ckptwatch.monitor.setup.tensors import is_plain
from ckptwatch.util.names import plain_name

_MAX_DEPTH = 12
"""Deeper than any trainer's own state. Hyperparameters can refer to a whole program."""
_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, bytearray))
_LOADABLE_CONTAINERS = frozenset((dict, list, tuple, set, OrderedDict, Counter))
_LOADABLE_VALUES = (torch.Tensor, torch.dtype, torch.device, torch.Size, torch.layout, torch.qscheme)
_TRUE = ("1", "y", "yes", "true")


class SavedContent:
    """What a save holds, apart from the optimizers' tensors. Nothing is copied or pickled."""

    def __init__(self, content: Mapping[str, object]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        """By their dotted place in the save."""
        self.optimizers = 0
        self.refused: dict[str, str] = {}
        """For each class that `weights_only=True` refuses, the first place that has an object of it."""
        self._keys: set[str] = set()
        self._seen: set[int] = set()
        self._loadable = compat.loadable_names()
        self._visit(dict(content), "", 0, in_optimizer=False)

    def has_name(self, name: str) -> bool:
        """Whether a tensor is saved under the name that it has in the live model."""
        if name in self._keys:
            return True
        plain = plain_name(name)
        return plain in self._plain_keys or f"module.{plain}" in self._plain_keys

    def lacks(self, live: Mapping[str, torch.Tensor]) -> list[str]:
        """The names of the live tensors that nothing in the save can stand for.

        A save may rename, cast, split or merge tensors. So none is missed while saved values of unknown
        origin could hold it: a tensor of its size, or enough values of other sizes.
        """
        absent = [name for name in live if not self.has_name(name)]
        if absent:
            addresses = {_address(tensor) for tensor in self.tensors.values()}
            absent = [name for name in absent if _address(live[name]) not in addresses]
        if not absent:
            return []
        live_addresses = set(map(_address, live.values()))
        live_names = tuple(f".{plain_name(name)}" for name in live)
        unknown_sizes = [
            tensor.numel()
            for place, tensor in self.tensors.items()
            if tensor.is_floating_point() and tensor.dim() and _address(tensor) not in live_addresses
            if not f".{plain_name(place)}".endswith(live_names)
        ]
        sizes = {name: live[name].numel() for name in absent}
        matched_sizes = set(unknown_sizes).intersection(sizes.values())
        spare_values = sum(size for size in unknown_sizes if size not in matched_sizes)
        return [name for name, size in sizes.items() if size not in matched_sizes and size > spare_values]

    @functools.cached_property
    def _plain_keys(self) -> set[str]:
        return set(map(plain_name, self._keys))

    def _visit(self, value: Any, place: str, depth: int, in_optimizer: bool) -> None:
        kind = type(value)
        if kind in _SCALARS or issubclass(kind, _LOADABLE_VALUES) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if kind not in _LOADABLE_CONTAINERS:
            named = value if isinstance(value, type) or kind.__name__.endswith("function") else kind
            name = f"{named.__module__}.{named.__qualname__}"
            if name not in self._loadable:
                self.refused.setdefault(name, place)
        if is_optimizer(value):
            self.optimizers += 1
            in_optimizer = True
        if depth == _MAX_DEPTH or (in_optimizer and _holds_only_slots(value)):
            return
        for key, member in _members(value):
            if type(member) in _SCALARS:
                continue
            inner_place = f"{place}.{key}" if place else str(key)
            if in_optimizer or not issubclass(type(member), torch.Tensor):
                self._visit(member, inner_place, depth + 1, in_optimizer)
                continue
            self.tensors[inner_place] = member
            if isinstance(key, str):
                self._keys.add(key)


def _holds_only_slots(value: Any) -> bool:
    """Whether this is the state of an ordinary optimizer, whose thousands of dicts need no visit."""
    if type(value) is not dict or set(map(type, value.values())) != {dict}:
        return False
    slots = itertools.chain.from_iterable(map(dict.values, value.values()))
    return set(map(type, slots)) <= _SCALARS | {torch.Tensor}


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        yield from value.named_parameters()
        yield from value.named_buffers()
    elif issubclass(kind, dict):
        yield from value.items()
    elif issubclass(kind, list | tuple | set):
        yield from enumerate(value)


def _address(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for a tensor and the detached view of it that a `state_dict` holds."""
    return (tensor.data_ptr(), tensor.numel()) if is_plain(tensor) else (id(tensor), 0)


def loads_without_restriction() -> bool:
    """Whether `torch.load` accepts any object, as it did before 2.6 and as the environment can make it."""
    if torch.__version__ < "2.6.0a0":
        return True
    return os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in _TRUE


def untied_pairs(parts: ModelParts) -> list[tuple[str, ...]]:
    """Each embedding and output layer that are trained apart, though their model's config says tied."""
    pairs = []
    for part in parts.modules:
        config = vars(part).get("config")
        if config is None or _setting(config, "tie_word_embeddings") is not True:
            continue
        embedding, head = _both_ends(part)
        if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
            continue
        # Read through `parameters`, since a parametrized weight is computed when it is asked for.
        first = dict(embedding.named_parameters(recurse=False)).get("weight")
        second = dict(head.named_parameters(recurse=False)).get("weight")
        if first is None or second is None or not (is_plain(first) and is_plain(second)):
            continue
        is_trained = first.requires_grad or second.requires_grad
        if is_trained and first.shape == second.shape and _address(first) != _address(second):
            pairs.append((parts.first_names[id(first)], parts.first_names[id(second)]))
    return list(dict.fromkeys(pairs))


def _setting(config: object, name: str) -> object:
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _both_ends(model: nn.Module) -> tuple[object, object]:
    """The token embedding and the output layer: those that the model declares, or else the likeliest."""
    if hasattr(type(model), "get_output_embeddings"):
        declared: Any = model
        try:
            return declared.get_input_embeddings(), declared.get_output_embeddings()
        except (NotImplementedError, AttributeError):
            return None, None
    embeddings = [part for part in model.modules() if isinstance(part, nn.Embedding)]
    linears = [part for part in model.modules() if isinstance(part, nn.Linear)]
    largest = max(embeddings, key=lambda part: part.num_embeddings, default=None)
    return largest, linears[-1] if linears else None

"""The parameters that are being trained, and the norms of their gradients."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ckptwatch.checkpoint import compat
from ckptwatch.monitor.devices import moved_to
from ckptwatch.monitor.replicas import is_shard
from ckptwatch.monitor.steps import host
from ckptwatch.monitor.steps.records import GradientNorms
from ckptwatch.monitor.steps.window import Window

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


class _Kind(NamedTuple):
    """Gradients of one kind are measured in one fused call."""

    device: torch.device
    dtype: torch.dtype
    is_shard: bool


class Parameters:
    """Gives each parameter a column, which it keeps for the whole run. New ones get further columns.

    Args:
        module: The model. Without one, there are no parameters.
        world_size: The number of ranks.
    """

    def __init__(self, module: nn.Module | None, world_size: int) -> None:
        self.names: list[str] = []
        """Each column's parameter. The name is empty for one that an optimizer has and the model has not."""
        self.shares: list[float] = []
        """What each column's square counts in a sum over the ranks, so that a replica is counted once."""
        self.is_sharded = False
        self.column_of: dict[int, int] = {}
        """By the parameter's id."""
        self.trained: list[torch.Tensor] = []
        """Those that the optimizers hold."""
        self._module = module
        self._world_size = world_size
        self._is_small = False
        self._optimizer_columns: list[np.ndarray] = []
        self._columns_by_key: dict[str | int, int] = {}
        self._by_kind: list[tuple[_Kind, np.ndarray, list[torch.Tensor]]] = []
        self._group_sizes: list[tuple[int, int]] | None = None

    def forget(self) -> None:
        """Look at the model afresh before the next measurement, as it may have been cast or edited."""
        self._group_sizes = None

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Take in the parameters that have been added to the optimizers. Without any, this is quick.

        Call it after a backward pass. Before one, FSDP2 may have put other tensors into the model.
        """
        sizes = [(id(each), len(group["params"])) for each in optimizers for group in each.param_groups]
        if sizes != self._group_sizes and self._module is not None:
            self._group_sizes = sizes
            self._index(self._module, optimizers)

    def columns_of(self, optimizer: int, count: int) -> np.ndarray | slice:
        """That optimizer's columns, among the first `count`."""
        if optimizer >= len(self._optimizer_columns):
            return slice(0)
        columns = self._optimizer_columns[optimizer]
        return columns if count == len(self.names) else columns[columns < count]

    def numbers_of(self, names: list[str]) -> np.ndarray:
        """The column of each of these parameters, or -1."""
        return np.array([self._columns_by_key.get(name, -1) for name in names], np.intp)

    def measure(self, window: Window, scale: torch.Tensor | None) -> list[GradientNorms]:
        """Put each gradient's norm into the window, divided by `scale` if there is one."""
        parts = []
        for kind, columns, parameters in self._by_kind:
            found = [parameter.grad for parameter in parameters]
            gradients = [gradient for gradient in found if gradient is not None]
            if not gradients:
                continue
            if len(gradients) < len(found):
                columns = columns[[gradient is not None for gradient in found]]
            on_host = host.norms_of(gradients) if self._is_small and scale is None else None
            norms = _norms_of(gradients, kind, scale) if on_host is None else on_host
            parts.append(GradientNorms(columns, window.put(norms)))
        return parts

    def _index(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.column_of = {}
        parameter: torch.Tensor
        for name, parameter in module.named_parameters():
            self._add_column(parameter, name)
        held = [[p for group in each.param_groups for p in group["params"]] for each in optimizers]
        trained = {id(parameter): parameter for parameters in held for parameter in parameters}
        for key, parameter in trained.items():
            if key not in self.column_of:
                self._add_column(parameter, "")
        self._optimizer_columns = [np.array([self.column_of[id(p)] for p in each], int) for each in held]
        self.trained = list(trained.values())

        by_kind: dict[_Kind, list[torch.Tensor]] = defaultdict(list)
        for parameter in self.trained:
            by_kind[_Kind(parameter.device, parameter.dtype, is_shard(parameter))].append(parameter)
        self._by_kind = [
            (kind, np.array([self.column_of[id(p)] for p in parameters]), parameters)
            for kind, parameters in by_kind.items()
        ]
        self.is_sharded = any(kind.is_shard for kind in by_kind)
        self._is_small = sum(map(torch.numel, self.trained)) <= host.MAX_VALUES

    def _add_column(self, parameter: torch.Tensor, name: str) -> None:
        key = name or id(parameter)
        if key not in self._columns_by_key:
            self._columns_by_key[key] = len(self.names)
            self.names.append(name)
            self.shares.append(_shard_count(parameter) / self._world_size)
        self.column_of[id(parameter)] = self._columns_by_key[key]


def _norms_of(gradients: list[torch.Tensor], kind: _Kind, scale: torch.Tensor | None) -> torch.Tensor:
    """In one fused call, on their device."""
    dense = []
    for gradient in gradients:
        if gradient.requires_grad:
            gradient = gradient.detach()
        if kind.is_shard:
            gradient = gradient.to_local()  # type: ignore[attr-defined]
        if gradient.layout is not torch.strided:
            gradient = (gradient.coalesce() if gradient.is_sparse else gradient).values()
        dense.append(gradient)
    norms = torch.stack(compat.norms(dense, widen=kind.dtype.itemsize < 4))
    return norms if scale is None else norms / moved_to(scale, kind.device)


def _shard_count(parameter: torch.Tensor) -> int:
    """Into how many different parts the ranks have split the parameter."""
    if not is_shard(parameter):
        return 1
    sizes = parameter.device_mesh.shape  # type: ignore[attr-defined]
    placements = parameter.placements  # type: ignore[attr-defined]
    return math.prod(size for size, place in zip(sizes, placements, strict=True) if not place.is_replicate())

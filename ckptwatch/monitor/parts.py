"""A model's modules, parameters and buffers at one moment."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import nn


class ModelParts:
    """A walk over a large model is slow, so all that read it for one save share these."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        return list(self._module.modules())

    @functools.cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """A tied one is here under each of its names."""
        return dict(self._module.named_parameters(remove_duplicate=False))

    @functools.cached_property
    def buffers(self) -> dict[str, torch.Tensor]:
        """A tied one is here under each of its names."""
        return dict(self._module.named_buffers(remove_duplicate=False))

    @functools.cached_property
    def ids(self) -> list[int]:
        """The id of each of `parameters`."""
        return list(map(id, self.parameters.values()))

    @functools.cached_property
    def first_names(self) -> dict[int, str]:
        """Each parameter's first name, by its id."""
        return dict(zip(reversed(self.ids), reversed(self.parameters), strict=True))

    @functools.cached_property
    def own_names(self) -> list[str]:
        """The first name of each of `parameters`."""
        return list(map(self.first_names.__getitem__, self.ids))

    @functools.cached_property
    def renormed(self) -> set[int]:
        """The ids of the embeddings with `max_norm`, which a forward pass rewrites."""
        return {id(getattr(part, "weight", None)) for part in self.modules if vars(part).get("max_norm")}


def without_ties(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each tensor under its first name only."""
    if len(set(map(id, tensors.values()))) == len(tensors):
        return tensors
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}

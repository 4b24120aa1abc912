"""Follow whether gradients are cleared when they should be, and only then. The flags stay on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckptwatch.monitor.replicas import is_shard

if TYPE_CHECKING:
    import torch
    from torch.optim import Optimizer

_SAME_DIRECTION = 0.999
"""Clipping and unscaling leave a gradient's direction as it was, to within this cosine."""


@dataclass
class Clearing:
    """Follows one gradient of an optimizer, to see that `zero_grad` runs."""

    parameter: torch.Tensor | None = None
    is_uncleared: Any = None
    """Whether the gradient was set at every backward pass since the last step. None before the first."""
    uncleared_steps: Any = 0

    def before_backward(self) -> None:
        if self.is_uncleared is False:
            return
        gradient = plain_gradient(self.parameter)
        is_set = gradient is not None and gradient.any()
        self.is_uncleared = is_set if self.is_uncleared is None else is_set & self.is_uncleared

    def before_step(self) -> None:
        if self.is_uncleared is None:
            self.uncleared_steps = 0
        else:
            self.uncleared_steps = (self.uncleared_steps + 1) * self.is_uncleared
        self.is_uncleared = None


class LostPasses:
    """Counts the steps in a row in which a backward pass was thrown away before the optimizer could use it.

    Some methods do that on purpose within one batch. They perturb the weights or the input between the
    passes, or combine the gradients themselves, and by that they are told apart. It need not hear of a
    step's first pass.
    """

    def __init__(self) -> None:
        self.steps: Any = 0
        self._lost_across_batches = 0
        self._lost_within_batch = 0
        self._is_of_input = False
        self._weights: torch.Tensor | None = None
        """The followed parameter when the first pass was lost."""
        self._gradient: torch.Tensor | None = None
        """Its gradient after the latest pass."""

    def before_further_pass(
        self,
        loss: torch.Tensor,
        optimizers: Sequence[Optimizer],
        parameter: torch.Tensor | None,
        is_new_batch: bool,
    ) -> None:
        """With several optimizers, each one's `zero_grad` rightly drops what the other's loss has added."""
        if len(optimizers) != 1:
            return
        members = (each for group in optimizers[0].param_groups for each in group["params"])
        # FSDP may add up the passes out of sight, and give a shard its gradient only after the last.
        if any(each.grad is not None or is_shard(each) for each in members):
            return
        if is_new_batch:
            self._lost_across_batches += 1
            return
        self._lost_within_batch += 1
        if self._lost_within_batch == 1 and parameter is not None:
            self._weights = parameter.detach().clone()
            self._is_of_input = _has_input_leaf(loss)

    def after_further_pass(self, parameter: torch.Tensor | None) -> None:
        if self._lost_within_batch > 1 and (gradient := plain_gradient(parameter)) is not None:
            self._gradient = gradient.detach().flatten().float().clone()

    def before_step(self, parameter: torch.Tensor | None) -> None:
        is_lost = self._lost_across_batches > 0 or self._is_only_last_pass_used(parameter)
        self.steps = (self.steps + 1) * is_lost
        self._lost_across_batches = 0
        self._lost_within_batch = 0
        self._weights = None
        self._gradient = None

    def _is_only_last_pass_used(self, parameter: torch.Tensor | None) -> Any:
        gradient = plain_gradient(parameter)
        if parameter is None or gradient is None or self._gradient is None or self._weights is None:
            return False
        if self._is_of_input or self._weights.shape != parameter.shape or parameter.numel() < 2:
            return False
        now = gradient.detach().flatten().float()
        is_as_left = now.dot(self._gradient) > _SAME_DIRECTION * now.norm() * self._gradient.norm()
        return is_as_left & (parameter.detach() == self._weights).all()


def plain_gradient(parameter: torch.Tensor | None) -> torch.Tensor | None:
    """The gradient, unless it is sparse, or sharded so that a look at it would involve the other ranks."""
    gradient = None if parameter is None else parameter.grad
    if gradient is None or type(gradient).__name__ != "Tensor" or gradient.is_sparse:
        return None
    return gradient


def _has_input_leaf(loss: torch.Tensor) -> bool:
    """Whether something other than a parameter gets a gradient, as an adversarial example does."""
    from torch import nn

    from ckptwatch.monitor.steps.graph import leaves_of

    return not all(isinstance(leaf.tensor, nn.Parameter) for leaf in leaves_of(loss))

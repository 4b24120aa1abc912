"""Make any optimizer's next step do nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle

from ckptwatch.checkpoint import compat

if TYPE_CHECKING:
    from torch.optim import Optimizer

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Skipper:
    """An optimizer leaves alone a parameter without a gradient, and that parameter's state too.

    The gradients are taken away at the last moment, inside `optimizer.step()` and after its closure. Whatever
    runs before that may count on their being there, as a GradScaler does.
    """

    def __init__(self) -> None:
        self._optimizers: list[Optimizer] = []
        self._hooks: dict[int, RemovableHandle] = {}
        self._doomed: set[int] = set()
        """Both go by the optimizer's id."""

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Call this before each batch. A step that was to be skipped and has not come is forgotten."""
        self._doomed.clear()
        if self._optimizers == list(optimizers):
            return
        self._optimizers = list(optimizers)
        for hook in self._hooks.values():
            hook.remove()
        self._hooks = {}
        for optimizer in optimizers:
            if compat.takes_step_hooks(optimizer):  # A wrapper may not have run `Optimizer.__init__`.
                hook = optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))
                self._hooks[id(optimizer)] = hook

    def skip(self, optimizer: Optimizer) -> None:
        """Call this before its step, from an earlier hook of that step, or from within its closure."""
        if id(optimizer) in self._hooks:
            self._doomed.add(id(optimizer))
        else:
            _drop_gradients(optimizer)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if kwargs.get("closure"):
            return args, {**kwargs, "closure": self._then_drop(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):  # The first is the optimizer.
            return (args[0], self._then_drop(args[1], optimizer), *args[2:]), kwargs
        self._drop_if_doomed(optimizer)
        return None

    def _then_drop(self, closure: Callable[[], object], optimizer: Optimizer) -> Callable[[], object]:
        def run() -> object:
            loss = closure()
            self._drop_if_doomed(optimizer)
            return loss

        return run

    @torch.compiler.disable
    def _drop_if_doomed(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._doomed:
            self._doomed.remove(id(optimizer))
            _drop_gradients(optimizer)


def _drop_gradients(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None

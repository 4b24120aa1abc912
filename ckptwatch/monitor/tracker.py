"""What only the live model and its optimizers know. Nothing here waits for a device between saves."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ckptwatch.monitor.clearing import Clearing, LostPasses, plain_gradient
from ckptwatch.monitor.parts import ModelParts
from ckptwatch.monitor.training_state import TrainingState
from ckptwatch.scan.training_facts import group_of
from ckptwatch.schema.columns import objects
from ckptwatch.schema.parameters import GradientColumns, ParameterColumns, ParameterTable
from ckptwatch.schema.snapshot import Group, Loss, Snapshot
from ckptwatch.schema.tables import is_among

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.optim import Optimizer

_SAMPLE_EVERY = 32
"""The steps between two looks at every parameter's `requires_grad` and gradient."""
_RECENT_LOSSES = 12
_LATEST_LOSSES = 3
_FIRST_LOSSES = {"initial_loss": slice(0, 3), "early_loss": slice(12, 19)}
"""The batches whose medians are kept for the whole run."""
_MEDIAN_JUMP_PER_SIGMA = 0.954
"""The median distance between two draws of a normal distribution, in standard deviations."""
_NUMERIC_OPTIONS = ("lr", "eps", "momentum", "alpha", "weight_decay")
_BatchLoss = tuple["torch.Tensor | float", int]
"""A batch's loss, and what the trainer has divided it by."""


@dataclass
class _Rates:
    """The learning rates of one parameter group so far. If the rate is a tensor on a device, so are these."""

    total: Any = 0.0
    peak: Any = 0.0
    steps: int = 0
    earlier_total: Any = 0.0
    """What `total` was before the latest step."""

    def add(self, rate: torch.Tensor | float) -> None:
        self.earlier_total = self.total
        if hasattr(rate, "clamp"):
            rate = rate.detach()  # type: ignore[union-attr]
            if not rate.is_mps:  # MPS has no float64. In float32, late and small rates vanish in the sum.
                rate = rate.double()
            self.total = self.total + rate
            self.peak = rate.clamp(min=self.peak)
        else:
            self.total += float(rate)
            self.peak = max(self.peak, float(rate))
        self.steps += 1


class Tracker:
    """Follows the steps between saves: learning rates, the loss, and which parameters are being trained."""

    def __init__(self) -> None:
        self.step_factors: dict[int, float] = {}
        """By the optimizer's number, what a recovery has its rates multiplied by during each step."""
        self._rates: dict[tuple[int, int], _Rates] = defaultdict(_Rates)
        """By the number of the optimizer and of its group."""
        self._clearing: dict[int, Clearing] = defaultdict(Clearing)
        self._lost_passes = LostPasses()
        self._passes = 0
        """The backward passes since the latest step."""
        self._was_trainable: dict[int, bool | None] = {}
        """By the parameter's id, since the last save. None means that it varied."""
        self._had_gradient: dict[int, bool] = {}
        self._steps_until_sample: dict[int, int] = {}
        self._is_reported = False
        self._recent_losses: deque[_BatchLoss] = deque(maxlen=_RECENT_LOSSES)
        self._losses_since_save = 0
        self._first_losses: list[_BatchLoss] = []
        self._inherited_losses: dict[str, Any] | None = None

    def before_backward(self, number: int | None = None) -> None:
        """Call this before gradients are added to, for the optimizer of that number or else for all."""
        for key, clearing in self._clearing.items():
            if number in (None, key):
                clearing.before_backward()

    def begin_pass(self, loss: torch.Tensor, optimizers: Sequence[Optimizer], is_new_batch: bool) -> None:
        """Call this before each backward pass, to see whether an earlier one was thrown away."""
        self._passes += 1
        if self._passes > 1:
            self._lost_passes.before_further_pass(loss, optimizers, self.followed_parameter(0), is_new_batch)

    def end_pass(self) -> None:
        if self._passes > 1:
            self._lost_passes.after_further_pass(self.followed_parameter(0))

    def followed_parameter(self, number: int) -> torch.Tensor | None:
        """The parameter of that optimizer whose gradient `before_backward` looks at."""
        return self._clearing[number].parameter

    def before_step(self, module: nn.Module, optimizers: Sequence[Optimizer], number: int) -> None:
        """Call this when the gradients are ready for the optimizer of that number."""
        if self._is_reported:
            self._is_reported = False
            self._was_trainable = {}
            self._had_gradient = {}
            self.sample_soon()
        for index, group in enumerate(optimizers[number].param_groups):
            if group.get("lr") is not None:
                self._rates[number, index].add(group["lr"])
        self._clearing[number].before_step()
        if self._passes > 1:
            self._lost_passes.before_step(self.followed_parameter(0))
        else:
            self._lost_passes.steps = 0
        self._passes = 0
        if not self._steps_until_sample.get(number):
            self._steps_until_sample[number] = _SAMPLE_EVERY
            self._sample(module, optimizers, number)
        self._steps_until_sample[number] -= 1

    def take_back_step(self, number: int) -> None:
        """That optimizer's latest step is being skipped."""
        for (optimizer, _), rates in self._rates.items():
            if optimizer == number:
                rates.total = rates.earlier_total
                rates.steps -= 1

    def go_back_to(self, snapshot: Snapshot) -> None:
        """That save has been restored, so the steps since have left no mark."""
        self._recent_losses.clear()
        self._losses_since_save = 0
        if snapshot.groups:
            self._rates.clear()
            self.load({**state_from(snapshot), "step_factors": list(self.step_factors.items())})

    def sample_soon(self) -> None:
        """Look at the parameters at the next step. Layers are mostly frozen and unfrozen between epochs."""
        self._steps_until_sample.clear()

    def add_loss(self, loss: torch.Tensor | float, accumulation: int = 1) -> None:
        """Note one batch's loss, which has been divided by `accumulation`. Nothing may write to it."""
        self._recent_losses.append((loss, accumulation))
        self._losses_since_save += 1
        if self._inherited_losses is None and len(self._first_losses) < _FIRST_LOSSES["early_loss"].stop:
            self._first_losses.append((loss, accumulation))

    def forget_earlier_losses(self) -> None:
        """Training has gone back since the latest save, so the batches before that one say nothing of it."""
        while len(self._recent_losses) > self._losses_since_save:
            self._recent_losses.popleft()

    def note_save(self) -> None:
        """A save has taken the samples. They stay until the next step, for further saves at this one."""
        self._is_reported = True
        self._losses_since_save = 0

    def loss(self) -> Loss | None:
        """The loss over the last few batches, for a save. This waits for the device."""
        if not self._recent_losses:
            return None
        recent = _finite(self._recent_losses)
        latest = _finite(list(self._recent_losses)[-_LATEST_LOSSES:])
        jumps = [abs(later - earlier) for earlier, later in itertools.pairwise(recent)]
        is_mostly_finite = 2 * len(recent) > len(self._recent_losses)
        first = self._first_medians()
        return Loss(
            value=statistics.median(recent) if is_mostly_finite else None,
            spread=statistics.median(jumps) / _MEDIAN_JUMP_PER_SIGMA if jumps else None,
            initial=first["initial_loss"],
            early=first["early_loss"],
            latest=min(latest) if len(latest) == _LATEST_LOSSES else None,
            batches=len(recent),
        )

    def training_state(
        self, parts: ModelParts, optimizers: Sequence[Optimizer], gradients: GradientColumns
    ) -> TrainingState:
        """How each parameter is being trained. This waits for the device."""
        groups = {}
        group_keys: dict[int, str] = {}
        members: list[list[list[str | None]]] = []
        for number, optimizer in enumerate(optimizers):
            members.append([])
            for index, options in enumerate(optimizer.param_groups):
                key = f"{number}/{index}"
                groups[key] = self._group(optimizer, number, index)
                member_ids = list(map(id, options["params"]))
                members[-1].append(list(map(parts.first_names.get, member_ids)))
                for member_id in member_ids:
                    group_keys.setdefault(member_id, key)

        names = list(parts.parameters)
        tensors = parts.parameters.values()
        pruned = {f"{name.removesuffix('_mask')}_orig" for name in parts.buffers if name.endswith("_mask")}
        columns = ParameterColumns(
            requires_grad=np.array([tensor.requires_grad for tensor in tensors], bool),
            group=objects(list(map(group_keys.get, parts.ids))),
            has_grad=objects(list(map(self._had_gradient.get, parts.ids))),
            was_trainable=objects(list(map(self._was_trainable.get, parts.ids))),
            dtype=objects([_name_of(tensor.dtype) for tensor in tensors]),
            pruned=is_among(names, pruned),
            renormed=np.isin(parts.ids, list(parts.renormed)),
        )
        parameters = ParameterTable(names, columns, gradients)
        ties = {name: first for name, first in zip(names, parts.own_names, strict=True) if first != name}
        return TrainingState(parameters, frozenset(parts.buffers), ties, groups, members)

    def state(self) -> dict[str, object]:
        """What a resume needs, as plain Python values: a NumPy scalar would break `weights_only=True`."""
        rates = [
            [*key, float(rates.total), float(rates.peak), rates.steps] for key, rates in self._rates.items()
        ]
        state = {"rates": rates, **self._first_medians()}
        if self.step_factors:
            state["step_factors"] = list(map(list, self.step_factors.items()))
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        self._inherited_losses = {key: state.get(key) for key in _FIRST_LOSSES}
        for number, index, total, peak, steps in state.get("rates", ()):
            self._rates[number, index] = _Rates(total, peak, steps)
        self.step_factors.update(state.get("step_factors", ()))

    def _first_medians(self) -> dict[str, Any]:
        if self._inherited_losses:
            return self._inherited_losses
        medians = {}
        for key, batches in _FIRST_LOSSES.items():
            values = _finite(self._first_losses[batches])
            medians[key] = statistics.median(values) if values else None
        return medians

    def _sample(self, module: nn.Module, optimizers: Sequence[Optimizer], number: int) -> None:
        # While one optimizer steps, the parameters of the others may be switched off.
        held = [{id(p) for group in each.param_groups for p in group["params"]} for each in optimizers]
        of_others = set().union(*held) - held[number]
        with_gradient = []
        for parameter in module.parameters():
            key = id(parameter)
            if key in of_others:
                continue
            if self._was_trainable.setdefault(key, parameter.requires_grad) is not parameter.requires_grad:
                self._was_trainable[key] = None
            self._had_gradient[key] = self._had_gradient.get(key, False) or parameter.grad is not None
            if key in held[number] and plain_gradient(parameter) is not None:
                with_gradient.append(parameter)
        self._clearing[number].parameter = min(with_gradient, key=lambda p: p.numel(), default=None)

    def _group(self, optimizer: Optimizer, number: int, index: int) -> Group:
        options = optimizer.param_groups[index]
        plain = options | {key: _number(options.get(key)) for key in _NUMERIC_OPTIONS}
        if isinstance(options.get("betas"), Sequence):
            plain["betas"] = list(map(_number, options["betas"]))
        uncleared = int(self._clearing[number].uncleared_steps)
        group = replace(
            group_of(plain),
            optimizer=type(optimizer).__name__,
            uncleared=uncleared,
            lost_passes=int(self._lost_passes.steps),
        )
        if group.lr is None:
            return group
        group = replace(group, step_factor=self.step_factors.get(number))
        rates = self._rates.get((number, index), _Rates())
        return replace(group, lr_sum=float(rates.total), lr_peak=float(rates.peak), steps=rates.steps)


def state_from(snapshot: Snapshot) -> dict[str, object]:
    """What `Tracker.state` gave at that save, for a checkpoint that has no place to hold it."""
    rates = []
    factors = []
    for key, group in snapshot.groups.items():
        if group.lr_sum is not None:
            number, index = map(int, key.split("/"))
            rates.append([number, index, group.lr_sum, group.lr_peak, group.steps])
            if group.step_factor:
                factors.append([number, group.step_factor])
    loss = snapshot.loss or Loss(None)
    return {"rates": rates, "step_factors": factors, "initial_loss": loss.initial, "early_loss": loss.early}


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _finite(losses: Iterable[_BatchLoss]) -> list[float]:
    values = [float(loss) * accumulation for loss, accumulation in losses]
    return list(filter(math.isfinite, values))


def _number(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value

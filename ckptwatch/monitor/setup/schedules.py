"""Follow the learning rates from step to step, and read what the schedulers declare."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.optim import Optimizer, lr_scheduler, swa_utils

from ckptwatch.monitor.request import LiveScheduler
from ckptwatch.monitor.setup import compat
from ckptwatch.monitor.setup.parameters import members_of
from ckptwatch.scan.schedules import position_in, state_digest
from ckptwatch.schema.setup import Rate, Schedule

_DEAD_SHARE = 1e-4
"""A rate under this share of its peak moves nothing. No schedule stays there on purpose before its end."""
_ROUNDING = 1e-9
"""A decay to zero may end this far below it, as a share of the peak."""
_NUMBER = (float, int)


@dataclass
class RateCourse:
    """One optimizer's rate, for `Rate`. Rates that are tensors are not followed, as that would wait."""

    first: float | None = None
    steps: int = 0
    latest: float = 0.0
    peak: float = 0.0
    changes: int = 0
    rises: int = 0
    dead_steps: int = 0
    negative_steps: int = 0
    lowest: float = 0.0
    positive_groups: set[int] = field(default_factory=set)
    flattened: float | None = None

    def note_groups(self, optimizer: Optimizer) -> None:
        """Call this before any step, to see later whether the groups have kept their own rates."""
        rates = _rates_of(optimizer, "initial_lr") or _rates_of(optimizer)
        if rates and 0 < min(rates) < max(rates):
            self.flattened = max(rates) / min(rates)

    def add(self, optimizer: Optimizer) -> None:
        rates = _rates_of(optimizer)
        if not rates:
            return
        rate = float(max(rates))
        lowest = min(rates)
        if lowest != rate:
            self.flattened = None
        if self.first is None:
            self.first = rate
        if self.steps and rate != self.latest:
            self.changes += 1
            self.rises += rate > self.latest
        self.steps += 1
        self.latest = rate
        self.peak = max(self.peak, rate)
        self.dead_steps = self.dead_steps + 1 if abs(rate) < _DEAD_SHARE * self.peak else 0
        if lowest < -_ROUNDING * self.peak:
            self._note_negative(rates)
        elif len(self.positive_groups) < len(rates):
            self.positive_groups.update(index for index, each in enumerate(rates) if each > 0)

    def _note_negative(self, rates: list[float]) -> None:
        """A group whose rate was negative from the start is meant to climb, as an adversary's is."""
        lowest = min((rates[index] for index in self.positive_groups if index < len(rates)), default=0.0)
        if lowest < 0:
            self.negative_steps += 1
            self.lowest = min(self.lowest, float(lowest))

    def record(self) -> Rate | None:
        if self.first is None or not self.steps:
            return None
        return Rate(
            steps=self.steps,
            first=self.first,
            latest=self.latest,
            peak=self.peak,
            changes=self.changes,
            rises=self.rises,
            dead_steps=self.dead_steps,
            negative_steps=self.negative_steps,
            lowest=self.lowest,
            flattened=self.flattened,
        )


def _rates_of(optimizer: Optimizer, key: str = "lr") -> list[float]:
    return [rate for group in optimizer.param_groups if isinstance(rate := group.get(key), _NUMBER)]


def schedule_of(live: LiveScheduler, optimizers: Sequence[Optimizer]) -> Schedule:
    """What a scheduler is and where it stands."""
    scheduler = _unwrapped(live.scheduler)
    state = vars(scheduler)
    base_rates = [rate for rate in state.get("base_lrs") or () if isinstance(rate, float | int)]
    milestones = state.get("milestones") if isinstance(scheduler, lr_scheduler.MultiStepLR) else None
    is_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    return Schedule(
        name=type(scheduler).__name__,
        position=position_in(state),
        state=state_digest(state),
        optimizer=_number_of(state.get("optimizer"), optimizers),
        is_detached=_is_detached(scheduler, optimizers) or _has_detached_part(scheduler),
        interval=live.interval,
        starts_late=isinstance(scheduler, swa_utils.SWALR),
        base_rate=float(max(base_rates)) if base_rates else None,
        warm_up=_whole(_warm_up(scheduler)),
        length=_whole(_length(scheduler)),
        last_milestone=_whole(max(milestones)) if milestones else None,
        metric=live.metric if is_plateau else None,
        mode=state["mode"] if is_plateau else None,
        best=_finite(state["best"]) if is_plateau else None,
    )


def since(start: Schedule, now: Schedule) -> Schedule:
    """`now`, with what the scheduler has done since `start`."""
    if start.position is None or now.position is None:
        return now
    return replace(now, ticks=now.position - start.position, is_untouched=now.state == start.state)


def _unwrapped(scheduler: object) -> Any:
    """Accelerate's wrapper holds the scheduler in an attribute of that name."""
    if position_in(vars(scheduler)) is None:
        return vars(scheduler).get("scheduler") or scheduler
    return scheduler


def _parts(scheduler: object) -> Iterator[Any]:
    """The schedulers inside one that chains them, or that hands over after a warm-up."""
    for value in vars(scheduler).values():
        for member in value if isinstance(value, list | tuple) else [value]:
            if isinstance(member, lr_scheduler.LRScheduler):
                yield member


def _number_of(optimizer: Any, optimizers: Sequence[Optimizer]) -> int | None:
    """It goes by the groups, which an optimizer's wrappers share with it."""
    groups = set(map(id, getattr(optimizer, "param_groups", ())))
    for number, candidate in enumerate(optimizers):
        if not groups.isdisjoint(map(id, candidate.param_groups)):
            return number
    return None


def _is_detached(scheduler: object, optimizers: Sequence[Optimizer]) -> bool:
    """Whether its optimizer is none of those in use, though one of the same class has its tensors.

    A run that changes to another kind of optimizer may well mean to leave its schedule behind.
    """
    own = vars(scheduler).get("optimizer")
    if not isinstance(own, Optimizer) or _number_of(own, optimizers) is not None:
        return False
    members = set(map(id, members_of(own)))
    successors = [optimizer for optimizer in optimizers if type(optimizer) is type(own)]
    return any(not members.isdisjoint(map(id, members_of(optimizer))) for optimizer in successors)


def _has_detached_part(scheduler: object) -> bool:
    """A scheduler that is saved inside another comes back from the file with a copy of its optimizer."""
    own = vars(scheduler).get("optimizer")
    if not isinstance(own, Optimizer):
        return False
    return any(_number_of(part.optimizer, [own]) is None for part in _parts(scheduler))


def _declared(scheduler: object, keyword: str) -> object:
    """An argument of the function of a `LambdaLR`, as Hugging Face's schedules are made."""
    functions = vars(scheduler).get("lr_lambdas") or [None]
    return functions[0].keywords.get(keyword) if isinstance(functions[0], functools.partial) else None


def _warm_up(scheduler: Any) -> object:
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return compat.one_cycle_warm_up(scheduler)
    if isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.start_factor < scheduler.end_factor:
        return scheduler.total_iters
    if isinstance(scheduler, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
        return _warm_up(next(_parts(scheduler)))
    return _declared(scheduler, "num_warmup_steps")


def _length(scheduler: Any) -> object:
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return scheduler.total_steps
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        return scheduler.T_max
    if isinstance(scheduler, lr_scheduler.PolynomialLR):
        return scheduler.total_iters
    if isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.start_factor > scheduler.end_factor:
        return scheduler.total_iters
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        lengths = [_whole(_length(part) or _warm_up(part)) for part in _parts(scheduler)]
        ends_in_decay = _length(list(_parts(scheduler))[-1]) is not None
        return sum(filter(None, lengths)) if all(lengths) and ends_in_decay else None
    return _declared(scheduler, "num_training_steps")


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _whole(value: object) -> int | None:
    """A count of steps, or None for whatever else a scheduler was given."""
    if isinstance(value, int | float) and 0 < value < float("inf"):
        return round(value)
    return None

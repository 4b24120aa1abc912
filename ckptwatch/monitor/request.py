"""What an adapter hands to the monitor: the model in training, and the request for one save."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ckptwatch.monitor.training_state import TrainingState
from ckptwatch.schema.setup import Plan, Setup
from ckptwatch.schema.snapshot import Capture, Loss, Metric
from ckptwatch.schema.steps import StepSummary
from ckptwatch.schema.trace import Trace

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.optim import Optimizer

    from ckptwatch.checkpoint import Checkpoint


@dataclass(frozen=True)
class LiveScheduler:
    """A learning-rate scheduler in memory."""

    scheduler: object
    interval: Literal["step", "epoch"] | None = None
    """When the trainer steps it. It is None if the user's code has to."""
    metric: str | None = None
    """The metric that the trainer hands to it."""


@dataclass(frozen=True)
class LiveModel:
    """The model in memory, and how it is being trained."""

    module: nn.Module
    optimizers: Sequence[Optimizer]
    replicas: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The parameters that every rank should hold alike."""
    hides_parameters: bool = False
    """Whether the parameters are flattened or partitioned, so that they say nothing about the saved ones."""
    forward_context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Sets up a forward pass as in training, such as its precision."""
    uses_float16: bool = False
    schedulers: Sequence[LiveScheduler] = ()
    companions: Sequence[object] = ()
    """The objects beside the model that may hold an average of it, such as a trainer's callbacks."""
    first_attributes: frozenset[str] = frozenset()
    """The names of the tensors that the module held in plain attributes before it first ran."""
    plan: Plan = field(default_factory=Plan)
    has_own_loader: bool = True
    """Whether the saves may be read by other code than the trainer's default loader."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """The hyperparameters that the trainer knows, nested in any way. A save may hold further ones."""


class Occasion(enum.Enum):
    """When a save is made."""

    TRAINING = enum.auto()
    """More batches may follow, so the verdict may stop the run."""
    AFTER_TRAINING = enum.auto()
    """There is nothing left to stop."""
    LIVE_CHECK = enum.auto()
    """Nothing is written. The weights in memory are judged as if they were saved."""
    EMERGENCY = enum.auto()
    """For an exception or a signal. The model may be in mid-step, and the other ranks may be anywhere."""


class Role(enum.Enum):
    """Whether a file is a save of the model, or lies beside one, as an average or a second network may."""

    SAVE = enum.auto()
    FURTHER_FILE = enum.auto()
    """Another file at the step of the latest save. It is a side file unless it holds the same weights."""
    SIDE_FILE = enum.auto()
    """It is judged by itself, is never the last good save, and is recorded only for an error."""


@dataclass
class LiveFacts:
    """What the monitor reads from the live model at a save, before training can go on and change it."""

    training: TrainingState | None = None
    loss: Loss | None = None
    steps: StepSummary | None = None
    expected: str | None = None
    """The reason for a planned change, if the user has announced one since the last save."""
    trace: tuple[str, Trace] | None = None
    """The steps to store and their name, if there are new ones."""
    setup: Setup | None = None
    capture: Capture | None = None
    capture_folder: str | None = None
    """Where the captured arrays were written."""
    resume_mismatch: list[str] | None = None
    replica_names: dict[str, str] = field(default_factory=dict)
    """For each replicated parameter that the save holds as it is, its name in the save."""
    whole_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """The sharded weights that are to be exported, gathered from all ranks."""
    is_sharded: bool = False
    """Whether each rank holds only its own part of the content."""


@dataclass(eq=False)
class SaveRequest:
    """One save that a trainer wants to make, or has made."""

    path: str | None
    """The trainer's name for the file. None stands for a buffer, or for no file at all."""
    step: int
    content: Mapping[str, object] | None
    """What is being saved. With None, it is read from the file."""
    epoch: int | None = None
    logger_step: int | None = None
    """The step under which the user's metrics are logged, if that is not `step`."""
    model: LiveModel | None = None
    occasion: Occasion = Occasion.TRAINING
    role: Role = Role.SAVE
    metrics: dict[str, Metric] = field(default_factory=dict)
    has_all_metrics: bool = False
    """Whether `metrics` replaces those that the content holds. Otherwise it adds to them."""
    progress: float | None = None
    """The share of the planned run that is done."""
    averaged: bool = False
    """Whether the saved weights are a moving average of the trained ones."""
    reloaded: bool = False
    """Whether the weights were loaded on purpose, and so are not where training left off."""
    is_final: bool = False
    """Whether training has come to its end."""
    needs_optimizer: bool = False
    """Whether the trainer cannot resume from a save that lacks the optimizer."""
    written: Checkpoint | None = None
    """The files, if the trainer has written them already. They are scanned in place of `content`."""
    not_checked: list[str] = field(default_factory=list)
    live: LiveFacts = field(default_factory=LiveFacts)
    """`Monitor.prepare` fills this in."""

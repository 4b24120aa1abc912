"""What the rules know of the steps that led to a save. Its size is bounded, however long the run is."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckptwatch.schema.incidents import Incident


@dataclass(frozen=True)
class Stretch:
    """Some batches in a row. The latest stretches have a few batches each, and older ones ever more."""

    step: int
    """The number of optimizer steps that were completed at its end."""
    batches: int
    """The number of batches."""
    loss: float | None = None
    """The mean of the finite losses."""
    noise: float = 0.0
    """How much the loss varies from batch to batch, as a standard deviation."""
    grad_norm: float | None = None
    """The median of the finite gradient norms at the updates."""
    lr: float | None = None
    """The mean learning rate. Of several parameter groups, the one with the highest rate counts."""
    applied: int = 0
    """How many batches led to an update."""
    dropped: int = 0
    """How many should have, but had no gradient or one that was not finite."""
    idle: int = 0
    """How many led to an update in which every gradient was zero."""
    repeated: int = 0
    """How many held the same values as the batch before, within one epoch."""
    shared: int = 0
    """How many held the same values on another rank."""


@dataclass(frozen=True)
class InputScale:
    """The root mean square of one field of the batches, as a median over a few batches."""

    before: float
    """In training, before it leapt. Without a leap it equals `now`."""
    now: float
    """In the latest training batches."""
    leapt_at: int | None = None
    """The step at which it last leapt."""
    lowest: float = 0.0
    """The lowest of any one training batch."""
    highest: float = 0.0
    """The highest of any one training batch."""
    validation: float | None = None
    """In the latest validation batches."""
    first: float | None = None
    """In the first training batches."""


@dataclass(frozen=True)
class StepSummary:
    """The course of training up to a save."""

    stretches: list[Stretch] = field(default_factory=list)
    """The whole run, oldest first."""
    scales: dict[str, InputScale] = field(default_factory=dict)
    """By the name of the field, such as `batch[0]`."""
    samples: int | None = None
    """The number of samples in the latest batch."""
    first_batches: list[int] = field(default_factory=list)
    """The fingerprints of the run's first batches."""
    has_cycled: bool = False
    """Whether the run has been through its data once."""
    replayed_at: int | None = None
    """The step at which a resumed job began again with the run's first batches, before it had cycled."""
    kept_share: float | None = None
    """How much of a gradient's norm is typically left after the user's own clipping and unscaling."""
    kept_norm: float | None = None
    """The typical norm that is left."""
    scale: float | None = None
    """The latest scale of the GradScaler, if there is one."""
    changed_at: int | None = None
    """The step of the first save after the latest planned change. The loss's course begins anew there."""
    single_label: float = 0.0
    """The share of batches in which all samples had the same label, where labels differ between batches."""
    is_one_batch: bool = False
    """Whether all of the latest few dozen batches held the same values."""
    is_generated: bool = False
    """Whether the batches are mere placeholders, so that the training step makes its own data."""
    objectives: int = 1
    """How many optimizers have a backward pass of their own, as in a GAN. Several may also share one."""
    unshared_at: int | None = None
    """The latest step at which the ranks updated their replicas with different gradients."""
    incidents: list[Incident] = field(default_factory=list)
    """The latest incidents, oldest first."""

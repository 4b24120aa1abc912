"""A snapshot is everything that ckptwatch learns about one save, as plain, frozen records.

The rules and the history see only snapshots, never tensors. Histories store these records under their field
names, so a field cannot be renamed, and a new one needs a default.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from ckptwatch.schema.columns import StatsColumns, objects
from ckptwatch.schema.fingerprints import combined_fingerprint, distances
from ckptwatch.schema.hidden_weights import HiddenWeights
from ckptwatch.schema.parameters import Parameter, ParameterTable
from ckptwatch.schema.setup import Setup
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.steps import StepSummary
from ckptwatch.schema.tables import ABSENT, OptimizerTable, StatsTable, is_among, names_where
from ckptwatch.util.names import leaf_of, plain_name

# A file doesn't record which tensors are buffers, so there they are told by the last part of their name.
_BUFFER_NAMES = ("weight_u", "_u", "_v", "zero_point", "pe")
_BUFFER_NAME_PARTS = (
    "running_",
    "num_batches",
    "mask",
    "inv_freq",
    "_cached",
    "min_val",
    "max_val",
    "position_ids",
)

SettingValue = str | int | float | bool | None
"""A hyperparameter as a history stores it. A list is stored as its JSON text."""


@dataclass(frozen=True)
class Group:
    """One parameter group of an optimizer. A field is None where it is unknown or doesn't apply."""

    optimizer: str | None = None
    """The name of the optimizer's class."""
    lr: float | None = None
    """The learning rate at the time of the save."""
    lr_sum: float | None = None
    """The learning rate, summed over all optimizer steps of the run."""
    lr_peak: float | None = None
    """The highest learning rate of the run so far."""
    steps: int | None = None
    """The number of optimizer steps that went into `lr_sum`."""
    eps: float | None = None
    """The ε that an adaptive optimizer adds to its denominator."""
    beta1: float | None = None
    """The decay of the first moment, or of the momentum."""
    beta2: float | None = None
    """The decay of the second moment."""
    weight_decay: float | None = None
    """The group's weight decay."""
    switches: tuple[str, ...] | None = None
    """The names of the options that are switched on, such as `amsgrad` or `nesterov`."""
    uncleared: int | None = None
    """The number of steps in a row for which the gradients have not been cleared."""
    step_factor: float | None = None
    """What ckptwatch multiplies `lr` by during each step, after recoveries that had to lower the rate."""
    lost_passes: int | None = None
    """The number of steps in a row in which gradients were cleared between two backward passes."""


@dataclass(frozen=True)
class Metric:
    """A logged metric at the time of the save."""

    value: float | None
    """Its value. None stands for NaN and Inf."""
    mode: str | None = None
    """`min` if lower is better and `max` if higher is. It is known only for a metric that is monitored."""


@dataclass(frozen=True)
class Loss:
    """The training loss over the last few batches before the save."""

    value: float | None
    """The median over those batches. It is None if most of their losses were not finite."""
    spread: float | None = None
    """The noise from batch to batch, as a standard deviation."""
    initial: float | None = None
    """The loss on the run's first batches."""
    early: float | None = None
    """The loss a dozen batches into the run, when a badly scaled start has worn off."""
    latest: float | None = None
    """The lowest of the last three losses. It shows a lasting rise sooner than the median does."""
    batches: int | None = None
    """The number of batches that went into `value`."""


@dataclass(frozen=True)
class Activation:
    """One output of one module on the probe input. A measure is None where it is undefined."""

    stats: TensorStats
    """The statistics of the output's values."""
    module: str = ""
    """The module's name. `stats.name` also says which call and which of the module's outputs this is."""
    scale: float | None = None
    """The RMS, without the hugely negative values with which attention masks are filled."""
    peak: float | None = None
    """The largest finite magnitude, also without those fill values."""
    variation: float | None = None
    """The mean absolute deviation from sample to sample, as a share of the mean magnitude."""
    gate: str | None = None
    """The nonlinearity that made this output or is applied to it: `relu`, `tanh`, `sigmoid` or `softmax`."""
    before_gate: bool = False
    """Whether the nonlinearity comes after this output. `dead` and `saturated` then describe its result."""
    units: int | None = None
    """The number of features or channels."""
    dead: int | None = None
    """The number of units that no sample activates."""
    saturated: float | None = None
    """The share of values that lie at the flat ends of a bounded nonlinearity."""
    prediction: bool = False
    """Whether the nonlinearity's result is an output of the model rather than a hidden layer."""
    got_non_finite: bool = False
    """Whether the module's input already held NaN or +Inf."""
    masked: bool = False
    """Whether the output has non-finite values that are all -Inf, as an attention mask does."""


@dataclass(frozen=True)
class Capture:
    """The activations of one save."""

    layers: dict[str, Activation] = field(default_factory=dict)
    """Each captured output by its name, in the order of execution."""
    input: str = ""
    """Identifies the probe input. Two captures can be compared only if they had the same input."""
    weights: str = "saved"
    """Which weights were run: `saved`, or `live` if the save holds an average of the trained weights."""
    float16: bool = False
    """Whether the run computes in float16."""
    finite_input: bool = True
    """Whether the model's input was free of NaN and +Inf."""
    finite_result: bool = True
    """Whether the model's result was free of NaN and +Inf."""
    silent: list[str] = field(default_factory=list)
    """The watched modules that never ran, or that returned no tensor."""
    not_checked: list[str] = field(default_factory=list)
    """What the capture could not cover, as lines for the report."""


@dataclass(frozen=True)
class Spectrum:
    """A summary of a matrix's singular values."""

    norm: float
    """The largest singular value."""
    stable_rank: float
    """The squared Frobenius norm divided by the squared largest singular value."""


@dataclass(frozen=True)
class Damage:
    """One reason why a save's file is absent or cannot be read."""

    message: str
    """What is wrong with the file."""
    tensors: list[str] = field(default_factory=list)
    """The affected tensors, where they are known."""


@dataclass(frozen=True)
class Quantization:
    """How one tensor is quantized. Its statistics are those of the decoded values."""

    scheme: str
    """The scheme's name, such as `fp8`, `nf4` or `gptq`. Without decoded values, `unknown` or `broken`."""
    fault: str | None = None
    """A clause that says what is wrong with the layer's parts or scales, if anything is."""


@dataclass(frozen=True)
class StaleFile:
    """A file such as `last.ckpt` that should hold the run's latest state, but is out of date."""

    name: str
    """The file's name."""
    step: int
    """The step of the save that it holds."""
    reached: int
    """The step that the run has reached."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The statistics of one save, and what is known of the training that led to it."""

    step: int | None = None
    """The training step, if the save records one."""
    epoch: int | None = None
    """The epoch, if the save records one."""
    tensors: StatsTable = field(default_factory=StatsTable.of)
    """The saved weights and buffers, under their `state_dict` names."""
    changes: dict[str, float] = field(default_factory=dict)
    """The estimated distance ‖now − baseline‖ of each tensor that can be compared with the baseline."""
    baseline: str | None = None
    """The id of the save from which `changes` are measured."""
    ties: dict[str, str] = field(default_factory=dict)
    """Maps each further name of a tied tensor to its first name."""
    other_weights: StatsTable = field(default_factory=StatsTable.of)
    """Further sets of weights in the file, named `key.name`, without fingerprints and histograms."""
    averaged: bool = False
    """Whether the tensors are a moving average rather than the weights that the optimizer works on."""
    reloaded: bool = False
    """Whether the weights were loaded on purpose after training. Such a save is judged without its past."""
    is_final: bool = False
    """Whether training had ended when the save was made."""
    expected: str | None = None
    """The reason for a planned change since the last save, if the user has announced one."""
    parameters: ParameterTable | None = None
    """How each parameter is trained. It is None unless the live model was at hand."""
    buffers: frozenset[str] = frozenset()
    """The names of the tensors that are known to be buffers."""
    groups: dict[str, Group] = field(default_factory=dict)
    """The optimizers' parameter groups. The key `0/1` is the first optimizer's second group."""
    optimizer_state: OptimizerTable | None = None
    """Each parameter's optimizer state, by its name if that is known. It is None without an optimizer."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """The logged metrics by name."""
    loss: Loss | None = None
    """The training loss shortly before the save, if it was observed."""
    steps: StepSummary | None = None
    """The course of training up to the save, if the steps were traced."""
    mirrors_model: bool = False
    """Whether the tensors are the live model's own, so that a live check can be compared with them."""
    progress: float | None = None
    """The share of the planned run that is done."""
    capture: Capture | None = None
    """The activations, if they were captured."""
    spectra: dict[str, Spectrum] = field(default_factory=dict)
    """Each matrix's spectrum, if the policy asks for spectra."""
    damage: list[Damage] = field(default_factory=list)
    """Why the file is absent or cannot be read. It is empty for a sound file."""
    hidden_weights: list[HiddenWeights] = field(default_factory=list)
    """The further sets of weights in the save's folder that differ from those that a loader takes."""
    quantized: dict[str, Quantization] = field(default_factory=dict)
    """The quantized ones among `tensors` and `other_weights`."""
    undecoded: str | None = None
    """A sentence that says why some quantized weights could not be decoded. The save is then not `ok`."""
    resume_mismatch: list[str] | None = None
    """On the first save after a resume, the tensors that differed from the file when training began."""
    stale_last: list[StaleFile] = field(default_factory=list)
    """The files such as `last.ckpt` that are out of date."""
    drifted: list[str] | None = None
    """The parameters whose replicas differ between ranks. It is None if no replicas were compared."""
    setup: Setup | None = None
    """How the run is put together. A file shows only its schedulers."""
    hyperparameters: dict[str, SettingValue] = field(default_factory=dict)
    """The run's settings under dotted keys, without anything that may be a secret."""
    not_checked: list[str] = field(default_factory=list)
    """What the scan could not cover, as lines for the report."""

    def __post_init__(self) -> None:
        """A table may be given as a dict of its records."""
        object.__setattr__(self, "tensors", StatsTable.of(self.tensors))
        object.__setattr__(self, "other_weights", StatsTable.of(self.other_weights))
        if self.parameters is not None:
            object.__setattr__(self, "parameters", ParameterTable.of(self.parameters))
        if self.optimizer_state is not None:
            object.__setattr__(self, "optimizer_state", OptimizerTable.of(self.optimizer_state))

    @property
    def scanned(self) -> bool:
        """Whether the values of at least one tensor were read."""
        return bool(self.tensors.columns.scanned.any())

    @property
    def digests(self) -> dict[str, str | None]:
        """Each tensor's digest, which changes if any of its values does."""
        return dict(zip(self.tensors, self.tensors.columns["digest"].tolist(), strict=True))

    @functools.cached_property
    def weights(self) -> StatsTable:
        """The floating-point parameters that were scanned. A tied one appears under its first name only."""
        columns = self.tensors.columns
        floats = self.tensors.where(columns.scanned & (columns.numel > 0) & columns.is_float)
        unknown = (
            floats
            if self.parameters is None
            else floats.where(self.parameters.rows_of(floats.names) == ABSENT)
        )
        return floats.where(
            ~is_among(floats.names, {*self.ties, *self.buffers, *filter(self.is_buffer, unknown)})
        )

    def rows_of_counterparts(self, names: list[str]) -> np.ndarray:
        """Find the row in `tensors.columns` of each tensor's `counterpart`, or -1 where there is none.

        Args:
            names: The tensors' names in this save or in another.
        """
        rows = self.tensors.rows_of(names)
        is_absent = rows == ABSENT
        if is_absent.any():
            renamed = [self.counterpart(name) or name for name in names_where(names, is_absent)]
            rows[is_absent] = self.tensors.rows_of(renamed)
        return rows

    def shared_with(self, table: StatsTable) -> tuple[StatsTable, StatsColumns]:
        """Pick those of another save's tensors that have a `counterpart` here, and line those up with them.

        Args:
            table: The other save's tensors.
        """
        rows = self.rows_of_counterparts(table.names)
        return table.where(rows != ABSENT), self.tensors.columns.take(rows[rows != ABSENT])

    def changes_of(self, names: list[str]) -> np.ndarray:
        """Look up several tensors in `changes`, with NaN for one that is not there.

        Args:
            names: Keys of `tensors`.
        """
        return np.fromiter(map(self.changes.get, names, itertools.repeat(np.nan)), float, len(names))

    @functools.cached_property
    def fingerprint(self) -> np.ndarray | None:
        """One fingerprint for all weights, or None if a weight has none."""
        return combined_fingerprint(self.weights)

    @functools.cached_property
    def group_keys(self) -> dict[str, str]:
        """The key in `groups` of each parameter that an optimizer holds."""
        if self.parameters is None:
            return {}
        groups = zip(self.parameters, self.parameters.columns.group.tolist(), strict=True)
        return {name: group for name, group in groups if group}

    @functools.cached_property
    def groups_by_row(self) -> np.ndarray:
        """The same for each of `tensors`, with an empty string for one that no optimizer holds."""
        return objects([self.group_keys.get(name, "") for name in self.tensors])

    def parameter(self, name: str) -> Parameter | None:
        """Look up how a tensor is trained, if it is known to be a parameter.

        Args:
            name: A key of `tensors`.
        """
        return self.parameters.get(name) if self.parameters else None

    def is_buffer(self, name: str) -> bool:
        """Tell whether a tensor is a buffer. Without the live model, this is a guess from its name.

        Args:
            name: A key of `tensors`.
        """
        if name in self.buffers:
            return True
        if self.parameters and name in self.parameters:
            return False
        leaf = leaf_of(name)
        return leaf in _BUFFER_NAMES or any(part in leaf for part in _BUFFER_NAME_PARTS)

    def counterpart(self, name: str) -> str | None:
        """Find this save's name for a tensor that compiling, wrapping or pruning may have renamed.

        Args:
            name: The tensor's name in another save.

        Returns:
            A key of `tensors`, or None if this save has no such tensor.
        """
        if name in self.tensors:
            return name
        return self._by_plain_name.get(plain_name(name))

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.tensors}

    def against(self, baseline: Snapshot | None, baseline_id: str | None) -> Snapshot:
        """Return a copy whose `changes` are measured from a baseline.

        Args:
            baseline: The snapshot to measure from. With None, the copy has no changes.
            baseline_id: The id of the baseline's save.
        """
        if baseline is None:
            return replace(self, changes={}, baseline=baseline_id)
        shared, old = baseline.shared_with(self.tensors)
        moved = distances(shared.columns, old)
        is_known = ~np.isnan(moved)
        changes = dict(zip(names_where(shared.names, is_known), moved[is_known].tolist(), strict=True))
        return replace(self, changes=changes, baseline=baseline_id)

    def without_arrays(self) -> Snapshot:
        """Return a copy without the fingerprints and histograms, which take most of the memory."""
        return replace(self, tensors=StatsTable(self.tensors.names, self.tensors.columns.without_arrays()))

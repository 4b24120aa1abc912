"""What a rule is, what it sees, and what it returns."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from ckptwatch.rules.context import Context
from ckptwatch.rules.past import Interval, Past, WeightPair
from ckptwatch.rules.signals.course import Courses
from ckptwatch.rules.signals.movement import Movement
from ckptwatch.schema.findings import Report, Severity
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats

RuleOptions = dict[str, Any]
"""Values for some of a rule's options, by name. An option may have any type."""

Value = TypeVar("Value")


class NameSource(enum.Enum):
    """Where the names in a rule's evidence come from."""

    WEIGHTS = enum.auto()
    OPTIMIZER = enum.auto()
    """The entries of the optimizer's state, which a weights-only save lacks."""
    ACTIVATIONS = enum.auto()
    """The captured layers, some of which have no weights."""
    MODEL = enum.auto()
    """The model that `validate` builds, which may have tensors that the save lacks."""


@dataclass(frozen=True)
class Evidence:
    """One thing that a rule saw. All the evidence that has the same advice becomes one finding."""

    message: str
    """A sentence that says what was seen, with the numbers."""
    tensors: str | Sequence[str] = ()
    """The name of the tensor or the layer that it concerns, or several names."""
    score: float = 0.0
    """How bad it is. The evidence with the highest score gives the finding its message."""
    advice: str | None = None
    """Advice in place of the rule's own, for when the cause is known."""
    at_most: Severity = "error"
    """A cap on the rule's severity, for evidence that is weak."""
    is_standing: bool = False
    """Says that going back to an earlier save would not cure it, so that autopilot doesn't try."""

    @property
    def names(self) -> list[str]:
        """`tensors` as a list, even if it is a single name."""
        return [self.tensors] if isinstance(self.tensors, str) else list(self.tensors)


@dataclass
class View:
    """What a rule sees: a save, its past, and what earlier rules have found in it."""

    snapshot: Snapshot
    """The save that is being judged."""
    past: Past = field(default_factory=Past)
    """The saves that led up to it."""
    found: dict[str, list[str]] = field(default_factory=dict)
    """For each earlier rule that gave a warning or an error at this save, the tensors that it named."""
    errors: set[str] = field(default_factory=set)
    """The earlier rules that gave an error at this save."""
    not_checked: list[str] = field(default_factory=list)
    """The report's sentences on what could not be checked. Add to them with `skip`."""
    given: dict[str, list[Evidence]] = field(default_factory=dict)
    """What `validate` saw when it held the checkpoint against a model, by rule."""

    @functools.cached_property
    def interval(self) -> Interval | None:
        """The interval from the baseline to this save, or None if there is no baseline."""
        if self.past.baseline is None:
            return None
        return Interval(self.past.baseline, self.snapshot)

    @property
    def pairs(self) -> list[WeightPair]:
        """Each finite weight's name, its statistics at the baseline, and its statistics now."""
        return self.interval.pairs if self.interval else []

    @property
    def is_bare(self) -> bool:
        """Whether nothing ties the save to training: it has no past, no live model and no optimizer."""
        snapshot = self.snapshot
        return not self.past.reports and snapshot.parameters is None and snapshot.optimizer_state is None

    @functools.cached_property
    def context(self) -> Context:
        """The facts that explain single tensors, such as that one is pruned or follows another."""
        return Context(self.snapshot, self.past, self.interval)

    @functools.cached_property
    def courses(self) -> Courses:
        """The course of the training loss and of the validation metrics."""
        return Courses(self.snapshot, self.past)

    @functools.cached_property
    def movement(self) -> Movement | None:
        """How far each weight has moved and could have moved, or None if there is no baseline."""
        return Movement(self.interval, self.past, self.context) if self.interval else None

    @functools.cached_property
    def before(self) -> set[str]:
        """The rules that gave a warning or an error at the previous save."""
        return _alarming_rules(self.past.previous)

    def has_found(self, rules: Iterable[str], saves: int) -> bool:
        """Whether one of the rules has given a warning or an error lately.

        Args:
            rules: The names of the rules.
            saves: How many of the remembered saves count, besides this one.
        """
        previous = self.past.previous
        older = [report for report in self.past.reports if report is not previous]
        found = set(self.found)
        for report in [*older, previous][-saves:]:
            found |= _alarming_rules(report)
        return not found.isdisjoint(rules)

    def slots(self) -> Iterator[tuple[str, str, TensorStats]]:
        """For each tensor of the optimizer: its parameter's name, its own name, and its statistics."""
        for name, state in (self.snapshot.optimizer_state or {}).items():
            for slot, stats in state.slots.items():
                yield name, slot, stats

    def skip(self, what: str) -> None:
        """Record that something could not be checked. This doesn't change the verdict.

        Args:
            what: A sentence for the report's `not_checked`.
        """
        if what not in self.not_checked:
            self.not_checked.append(what)


@dataclass
class Rule:
    """The base class of all rules. Derive from it, set `name`, and implement `check`.

    A rule is a dataclass. Its fields are its options in the policy, and its docstring is what
    `ckptwatch rules` shows.
    """

    name: ClassVar[str]
    """What the policy and the findings call the rule, such as `weight-jump`."""
    advice: ClassVar[str] = ""
    """The likely cause of a finding, and what to do about it."""
    advice_by_cause: ClassVar[tuple[str, ...]] = ()
    """All the other advice that a built-in rule gives during a run, where it can tell the cause."""
    yields_to: ClassVar[tuple[str, ...]] = ()
    """For a rule of your own: earlier rules whose finding would explain what it sees. It is then skipped."""
    shares_tensors: ClassVar[bool] = False
    """Whether the rule may name a tensor that an earlier finding of at least its severity has named."""
    can_be_planned: ClassVar[bool] = False
    """Whether what it finds may be a planned change, so that it is a note after `expect`."""
    needs_weights: ClassVar[bool] = True
    """False for a rule that the set-up and the steps decide. It is then also run between the saves."""
    names_from: ClassVar[NameSource] = NameSource.WEIGHTS
    """Where the names in its evidence come from. It tells whether an override should match in a save."""

    severity: str = "warning"
    """The severity of its findings: `ignore`, `note`, `warning` or `error`."""

    def check(self, view: View) -> Iterable[Evidence]:
        """Look for the fault. Look at every tensor, since the policy's overrides are applied afterwards.

        Args:
            view: The save and its past.

        Returns:
            The evidence, which may also be yielded. A healthy save gives none.
        """
        raise NotImplementedError


def option(default: Value, meaning: str) -> Value:
    """A field for one of a rule's options. `meaning` is the sentence that `ckptwatch rules` shows."""
    return field(default=default, metadata={"meaning": meaning})


def _alarming_rules(report: Report | None) -> set[str]:
    """The rules that gave a warning or an error in the report."""
    if report is None:
        return set()
    return {finding.rule for finding in report.findings if finding.severity != "note"}

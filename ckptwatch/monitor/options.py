"""The arguments that every adapter takes from the user."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckptwatch.history import History
from ckptwatch.monitor.exports import require_weights
from ckptwatch.monitor.monitor import Monitor
from ckptwatch.monitor.outbox import Output
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.policy import Policy, PolicySource, load_policy
from ckptwatch.schema.findings import Report
from ckptwatch.util.errors import PatternError, UsageError
from ckptwatch.util.log import Failures
from ckptwatch.util.names import Patterns, as_patterns
from ckptwatch.util.user_code import import_object

if TYPE_CHECKING:
    from torch import nn

    from ckptwatch.activations.probe import Probe


@dataclass(frozen=True)
class Options:
    policy: Policy
    weights: list[str]
    on_report: Callable[[Report], object] | None
    probe: Probe | None = None

    @classmethod
    def checked(
        cls,
        policy: PolicySource,
        rules: Iterable[Any] | None,
        weights: Patterns | None,
        activations: Patterns | None,
        probe: Callable[[Any], object] | None,
        on_report: Callable[[Report], object] | None,
    ) -> Options:
        """Raises UsageError for whatever can be seen to be wrong without the model."""
        for name, function in (("probe", probe), ("on_report", on_report)):
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be a function, not {type(function).__name__}.")
        layers = as_patterns(activations)
        if probe and not layers:
            raise UsageError("probe= runs the model for a capture. Name the layers with activations=[...].")
        own_rules = [import_object(rule) if isinstance(rule, str) else rule for rule in rules or ()]
        loaded = load_policy(policy, rules=own_rules)
        if not layers:
            return cls(loaded, as_patterns(weights), on_report)
        from ckptwatch.activations.probe import Probe  # This imports torch.

        return cls(loaded, as_patterns(weights), on_report, Probe(layers, probe, loaded.activations))

    def monitor(
        self, history: History, ranks: Ranks, outputs: Sequence[Output], failures: Failures
    ) -> Monitor:
        """A new monitor that does what the user has asked for."""
        return Monitor(
            history,
            self.policy,
            ranks=ranks,
            outputs=outputs,
            failures=failures,
            weights=self.weights,
            probe=self.probe,
        )

    def attach(self, module: nn.Module, failures: Failures, hides_parameters: bool = False) -> None:
        """Call this before the first batch. It raises PatternError if a pattern matches nothing."""
        if self.weights and not hides_parameters:
            require_weights(self.weights, module)
        if self.probe:
            try:
                self.probe.attach(module)
            except PatternError:
                raise
            except Exception as error:
                failures.note("capture activations", error)

"""The policy: which rules run, with what thresholds, and what happens on a finding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ckptwatch.policy.schema import Policy, PolicySource, known_rules

__all__ = ["Policy", "PolicySource", "load_policy"]


def load_policy(
    source: PolicySource = None, settings: Sequence[str] = (), rules: Iterable[Any] = ()
) -> Policy:
    """A checked policy, from a preset's name, a YAML path, a dict or a DictConfig.

    `settings` are `key=value` changes on top of it, and `rules` are the user's own.
    """
    rules = list(rules)
    if isinstance(source, Policy) and not settings and not rules:
        return source
    if source is None and not settings:  # The common case does without OmegaConf, which is slow to import.
        return Policy(rules=known_rules(rules))
    from ckptwatch.policy import building

    return building.build(source, settings, rules)

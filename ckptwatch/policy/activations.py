"""The policy's `activations:` section."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class ActivationLimits:
    """What capturing activations may cost."""

    keep: int = 3
    """How many `activations/step=N` folders to keep, the newest ones. With 0, no arrays are written."""
    max_samples: int = 64
    """The remembered batch is cut to this many samples, if the model accepts the cut."""
    max_input_mb: float = 64.0
    """The most that the remembered batch may take. A larger one is cut further, or not remembered."""
    max_arrays_mb: float = 256.0
    """The most that one save's arrays may take. Outputs that don't fit get statistics only."""

    def __post_init__(self) -> None:
        for name, least in (("keep", 0), ("max_samples", 1), ("max_input_mb", 0), ("max_arrays_mb", 0)):
            value = getattr(self, name)
            if not least <= value < math.inf:
                raise ValueError(f"{name} must be a finite number of at least {least}, not {value!r}.")

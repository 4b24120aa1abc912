"""Every checkpoint gets a verdict, and the last good one is never lost.

What `__all__` lists is public. Names load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "checking": ["check"],
    "checking.page": ["write_report"],
    "collect.activations": ["collect_activations"],
    "collect.exporting": ["export"],
    "collect.weights": ["collect_weights"],
    "compare.difference": ["diff"],
    "compare.loading": ["load_into"],
    "compare.validation": ["validate"],
    "describe.inspection": ["inspect"],
    "describe.summary": ["summarize"],
    "errors": [
        "BadCheckpointError",
        "CancelledError",
        "CheckpointError",
        "CkptWatchError",
        "DamagedCheckpointError",
        "FileChangedError",
        "HistoryError",
        "LimitError",
        "LoadError",
        "MismatchedParametersError",
        "MissingExtraError",
        "MissingParametersError",
        "ModelError",
        "OutputError",
        "PatternError",
        "PolicyError",
        "UnexpectedParametersError",
        "UnsupportedFormatError",
        "UsageError",
    ],
    "findings": ["Finding", "Report", "RunReport", "SavedFile"],
    "lightning.callback": ["CkptWatch"],
    "rules.base": ["Evidence", "Rule", "View"],
    "watcher": ["Watcher"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'ckptwatch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ckptwatch.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

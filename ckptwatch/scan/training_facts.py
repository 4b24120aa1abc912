"""Read what a checkpoint itself says about the training behind it: rates, metrics and progress.

Any field of a checkpoint can hold anything, so whatever has an unexpected type is left out.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Hashable, Mapping

from ckptwatch.checkpoint import Checkpoint
from ckptwatch.checkpoint.base import Optimizer, scalar
from ckptwatch.checkpoint.flat import Node
from ckptwatch.schema.snapshot import Group, Metric

_LOSS_KEY = re.compile(r"((train|val|valid|validation|eval)_)?loss")


def groups(checkpoint: Checkpoint) -> dict[str, Group]:
    """Every optimizer's parameter groups, by `<optimizer>/<group>`."""
    found = {}
    for number, optimizer in enumerate(checkpoint.optimizers):
        for index, options in enumerate(optimizer.groups):
            found[f"{number}/{index}"] = group_of(options)
    return found


def group_of(options: dict[str, Node]) -> Group:
    """The record for one entry of an optimizer's `param_groups`."""
    betas = _as_list(options.get("betas"))
    if len(betas) < 2:  # These are the names that SGD and RMSprop have for them.
        betas = [options.get("momentum"), options.get("alpha")]
    return Group(
        lr=_finite_number(options.get("lr")),
        eps=_finite_number(options.get("eps")),
        beta1=_decay_rate(betas[0]),
        beta2=_decay_rate(betas[1]),
        weight_decay=_finite_number(options.get("weight_decay")),
        switches=tuple(sorted(str(name) for name, value in options.items() if value is True)),
    )


def owners(optimizer: Optimizer, number: int) -> dict[Hashable, tuple[str, str]]:
    """For each key of the optimizer's state, the name of its parameter and of its group."""
    found: dict[Hashable, tuple[str, str]] = {}
    for index, group in enumerate(optimizer.groups):
        keys = _as_list(group.get("params"))
        names = _as_list(group.get("param_names"))
        if len(names) != len(keys):
            names = [None] * len(keys)
        group_key = f"{number}/{index}"
        for key, name in zip(keys, names, strict=True):
            if not isinstance(key, (int, str)):
                continue
            if not isinstance(name, str):
                name = fallback_name(key, number)
            found[key] = (name, group_key)
    return found


def fallback_name(key: Hashable, number: int) -> str:
    """What to call a parameter whose name the optimizer of that number has not recorded."""
    if isinstance(key, str) and not key.isdigit():
        return key
    return f"optimizer[{number}].state[{key}]"


def metrics(checkpoint: Checkpoint) -> dict[str, Metric]:
    """The metrics that a checkpoint stores. Where a name occurs in several places, the last here counts."""
    return _losses_beside_weights(checkpoint) | _logged_losses(checkpoint) | _monitored_scores(checkpoint)


def _losses_beside_weights(checkpoint: Checkpoint) -> dict[str, Metric]:
    found = {}
    for key, value in checkpoint.top.items():
        if isinstance(key, str) and _LOSS_KEY.fullmatch(key) and scalar(value) is not None:
            found[key] = Metric(_finite_number(value))
    return found


def _logged_losses(checkpoint: Checkpoint) -> dict[str, Metric]:
    """The latest losses in the log of Hugging Face's Trainer."""
    found = {}
    for entry in _as_list(_trainer_state(checkpoint).get("log_history")):
        for name in ("loss", "eval_loss"):
            if isinstance(entry, dict) and scalar(entry.get(name)) is not None:
                found[name] = Metric(_finite_number(entry[name]))
    return found


def _monitored_scores(checkpoint: Checkpoint) -> dict[str, Metric]:
    """The scores that callbacks stored in a Lightning file. A callback's key spells out its mode."""
    found = {}
    for key, state in callback_states(checkpoint).items():
        name = state.get("monitor")
        score = state.get("current_score")
        if isinstance(name, str) and scalar(score) is not None:
            mode = "max" if "'mode': 'max'" in key else "min"
            found[name] = Metric(_finite_number(score), mode)
    return found


def logged_metrics(values: Mapping[str, Node]) -> dict[str, Metric]:
    """Those of a trainer's live values that are single numbers, in any library's type."""
    found = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if hasattr(value, "detach"):
                value = value.detach()
            found[str(name)] = Metric(_finite_number(float(value)))
    return found


def progress(checkpoint: Checkpoint) -> float | None:
    """The share of the planned steps that is done. Only Hugging Face's Trainer stores its plan."""
    planned = _finite_number(_trainer_state(checkpoint).get("max_steps"))
    if planned is None or planned <= 0 or checkpoint.step is None:
        return None
    return checkpoint.step / planned


def callback_states(checkpoint: Checkpoint) -> dict[str, dict[str, Node]]:
    """What each callback stored in a Lightning file, by the callback's key."""
    states = checkpoint.top.get("callbacks")
    if not isinstance(states, dict):
        return {}
    return {str(key): state for key, state in states.items() if isinstance(state, dict)}


def resumes(state: dict[str, Node]) -> tuple[tuple[float, float], ...]:
    """The time and the step of each resume that led to a save, from the state that ckptwatch put into it."""
    found = []
    for entry in _as_list(state.get("resumes")):
        pair = _as_list(entry)
        if len(pair) == 2:
            time, step = pair
            found.append((_finite_number(time) or 0, _finite_number(step) or 0))
    return tuple(found)


def _trainer_state(checkpoint: Checkpoint) -> dict[str, Node]:
    return checkpoint.contents.configs.get("trainer_state.json", {})


def _finite_number(value: Node) -> float | None:
    number = scalar(value)
    if number is None or not math.isfinite(number):
        return None
    return number


def _decay_rate(value: Node) -> float | None:
    rate = _finite_number(value)
    if rate is None or not 0 <= rate < 1:
        return None
    return rate


def _as_list(value: Node) -> list[Node]:
    return list(value) if isinstance(value, list | tuple) else []

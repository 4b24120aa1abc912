"""Find the weights and the optimizers in a checkpoint's tree."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ckptwatch.checkpoint import limits
from ckptwatch.checkpoint.base import Checkpoint, Contents, Optimizer
from ckptwatch.checkpoint.rebuild import ModuleState, flatten
from ckptwatch.checkpoint.tensor import Tensor
from ckptwatch.errors import LimitError, UsageError, suggestion

_WEIGHT_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "module",
    "unet",
    "network",
    "net",
    "weights",
    "ema",
)
_NOT_WEIGHTS = re.compile(
    r"^(opt|args|config|cfg|callbacks|loops|hparams|history|metrics)$|optim|sched|scaler|rng|random_state"
    r"|hyper_parameters|precision|datamodule|averaging_state",
    re.IGNORECASE,
)
_MAX_DEPTH = 6


def assemble(path: str | None, contents: Contents, key: str | None = None) -> Checkpoint:
    """Pick the weights out of `contents`, under `key` if one is given."""
    root = contents.root
    chosen, node = _choose(root) if key is None else (key, _descend(root, key))
    if isinstance(node, dict) and not isinstance(node, ModuleState):
        node = {name: value for name, value in node.items() if not _is_bookkeeping(name, value)}
    tensors = flatten(node, chosen if isinstance(node, Tensor) else "", contents.duplicates)
    others = {
        name: flatten(value)
        for name, value in _weight_sets(root)
        if chosen and not f"{name}.".startswith(f"{chosen}.") and not chosen.startswith(f"{name}.")
    }
    checkpoint = Checkpoint(path, contents, chosen, tensors, others, list(_optimizers(root)))
    if contents.files:
        _check_declared_size(checkpoint)
    return checkpoint


def _choose(node: Any) -> tuple[str, Any]:
    trail: list[str] = []
    while isinstance(node, dict) and not isinstance(node, ModuleState):
        groups = [k for k, v in node.items() if not _is_bookkeeping(k, v) and _holds_tensors(v)]
        loose = any(isinstance(value, Tensor) and value.numel > 1 for value in node.values())
        known = [k for k in _WEIGHT_KEYS if k in groups or (k == "state_dict" and node.get(k) == {})]
        if not known and (loose or len(groups) != 1):
            break
        name = (known or groups)[0]
        trail.append(str(name))
        node = node[name]
    return ".".join(trail), node


def _descend(root: Any, key: str) -> Any:
    node, rest = root, key.strip(".")
    while rest:
        members = (
            node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else ())
        )
        named = {str(name): value for name, value in members}
        name = max((n for n in named if f"{rest}.".startswith(f"{n}.")), key=len, default=None)
        if name is None:
            node = {n.removeprefix(f"{rest}."): v for n, v in named.items() if n.startswith(f"{rest}.")}
            break
        node, rest = named[name], rest[len(name) + 1 :]
    if not flatten(node):
        known = [name for name, _ in _weight_sets(root)]
        raise UsageError(f"The checkpoint has no tensors under the key {key!r}. {suggestion(key, known)}")
    return node


def _weight_sets(node: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The mappings that directly hold tensors, apart from bookkeeping."""
    if not isinstance(node, dict) or depth > 2:
        return
    for name, value in node.items():
        if isinstance(value, dict) and not _is_bookkeeping(name, value):
            if any(isinstance(member, Tensor) for member in value.values()):
                yield f"{prefix}{name}", value
            else:
                yield from _weight_sets(value, f"{prefix}{name}.", depth + 1)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(flatten(value))


def _is_bookkeeping(name: Any, value: Any) -> bool:
    if isinstance(value, Tensor):  # Random states are bytes; a layer may be called anything.
        return value.dtype.name == "uint8" and "rng" in str(name) and "." not in str(name)
    return _is_optimizer(value) or ("." not in str(name) and bool(_NOT_WEIGHTS.search(str(name))))


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and "param_groups" in value and isinstance(value.get("state", {}), dict)


def _optimizers(root: Any) -> Iterator[Optimizer]:
    seen: set[int] = set()

    def visit(node: Any, depth: int) -> Iterator[Optimizer]:
        if not isinstance(node, dict | list) or id(node) in seen or depth > _MAX_DEPTH:
            return
        seen.add(id(node))
        if isinstance(node, dict) and _is_optimizer(node):
            groups = [group for group in _members(node["param_groups"]) if isinstance(group, dict)]
            state = {key: slots for key, slots in node.get("state", {}).items() if isinstance(slots, dict)}
            yield Optimizer(groups, state)
        else:
            for member in _members(node):
                yield from visit(member, depth + 1)

    return visit(root, 0)


def _members(node: Any) -> list[Any]:
    return list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else []


def _check_declared_size(checkpoint: Checkpoint) -> None:
    """Views and zero strides let a tiny file declare more values than could ever be scanned."""
    sets = [checkpoint.tensors, *checkpoint.others.values()]
    sets += [slots for optimizer in checkpoint.optimizers for slots in optimizer.state.values()]
    distinct = {
        tensor.identity or id(tensor): tensor.numel
        for tensors in sets
        for tensor in tensors.values()
        if isinstance(tensor, Tensor) and not tensor.unreadable
    }
    declared, size = sum(distinct.values()), sum(file.size for file in checkpoint.contents.files)
    if declared > limits.expanded(size):
        raise LimitError(
            f"{checkpoint.label} declares {declared:,} values in {size:,} bytes, past the limit of "
            f"{limits.expanded(size):,}. Save expanded views with .contiguous()."
        )

"""Measure a batch of any structure: a fingerprint of each sample, and each field's scale."""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch

from ckptwatch.monitor.steps import host
from ckptwatch.monitor.steps.records import Batch, InputField
from ckptwatch.monitor.steps.window import Window

_MAX_FIELDS = 32
_MAX_DEPTH = 5
"""These bound the time for a batch such as a long list of dicts. What lies beyond them is not measured."""
_MAX_SAMPLES = 4096
"""A longer first dimension is no batch of samples, but points or edges. It gets one fingerprint in all."""
_INDICES = [f"[{index}]" for index in range(_MAX_FIELDS)]
_SEQUENCES = (list, tuple)
_NO_DATA = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, torch.nn.Module, Iterator)


class InputMeter:
    """A sample's fingerprint is a weighted sum of its values, so a NaN or Inf in it shows there too."""

    def __init__(self) -> None:
        self._weights: dict[torch.device, torch.Tensor] = {}
        """The longest weights that were needed so far."""
        self._latest: weakref.ref[torch.Tensor] | None = None
        """The first tensor of the latest batch."""

    def measure(self, data: object, batch: Batch, window: Window) -> None:
        """Fill in what `batch` says of its data."""
        tensors: dict[str, torch.Tensor] = {}
        _collect(data, "batch", _MAX_DEPTH, tensors)
        for name, tensor in tensors.items():
            if tensor.is_nested:  # It has no shape.
                continue
            shape = tensor.shape
            has_samples = len(shape) > 0 and shape[0] <= _MAX_SAMPLES
            measured = host.weighted_sums(tensor, shape[0] if has_samples else 1) or self._on_device(tensor)
            if measured is None:
                continue
            if not batch.fields:
                batch.is_reused = self._latest is not None and self._latest() is tensor
                self._latest = weakref.ref(tensor)
            fingerprint, norm = measured
            norm_slot = window.put(norm) if norm is not None and _has_scale(tensor) else None
            field = InputField(name, tensor.numel(), has_samples, window.put(fingerprint), norm_slot)
            batch.fields.append(field)

    def _on_device(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None] | None:
        """The fingerprint and the norm, by torch's operations. None if the tensor is of no ordinary kind."""
        if not _is_measurable(tensor):
            return None
        if type(tensor) is not torch.Tensor:
            tensor = tensor.as_subclass(torch.Tensor)
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.ndim <= 1:
            values = tensor.to(torch.float32, copy=True)
            fingerprint = values
        else:
            values = tensor.flatten(1) if tensor.ndim > 2 else tensor
            if values.dtype is not torch.float32:
                values = values.float()
            # With `out`, a GPU's autocast doesn't apply. In float16, the sums of sound values would overflow.
            weights = self._weights_for(values.shape[1], values.device)
            fingerprint = torch.mv(values, weights, out=values.new_empty(values.shape[0]))
        if fingerprint.numel() > _MAX_SAMPLES:
            fingerprint = fingerprint.dot(self._weights_for(fingerprint.numel(), values.device))
        norm = torch.linalg.vector_norm(values) if _has_scale(tensor) else None
        return fingerprint if fingerprint.ndim else fingerprint.reshape(1), norm

    def _weights_for(self, length: int, device: torch.device) -> torch.Tensor:
        weights = self._weights.get(device)
        if weights is None or weights.shape[0] < length:
            # No random numbers are drawn, as that would change training.
            positions = torch.arange(1, length + 1, dtype=torch.float32, device=device)
            weights = positions.mul(host.GOLDEN_ANGLE).sin()
            self._weights[device] = weights
        return weights if weights.shape[0] == length else weights[:length]


def _has_scale(tensor: torch.Tensor) -> bool:
    """Integers are ids or labels, unless they are the bytes of images."""
    dtype = tensor.dtype
    return dtype.is_floating_point or (dtype is torch.uint8 and tensor.ndim > 1)


def _collect(value: object, name: str, depth: int, found: dict[str, torch.Tensor]) -> None:
    """Add the tensors in `value`, each under the expression that leads to it."""
    for key, item in itertools.islice(_parts(value), _MAX_FIELDS):
        if len(found) == _MAX_FIELDS:
            return
        if isinstance(item, torch.Tensor):
            found[name + key] = item
        elif depth > 1:
            _collect(item, name + key, depth - 1, found)


def _parts(value: object) -> Iterable[tuple[str, object]]:
    """Each with what an expression for `value` needs at its end to lead there."""
    if isinstance(value, _SEQUENCES):
        if fields := getattr(value, "_fields", None):
            return ((f".{key}", item) for key, item in zip(fields, value, strict=False))
        return zip(_INDICES, value, strict=False)
    if isinstance(value, torch.Tensor):
        return [("", value)]
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, _NO_DATA):
        return ()
    keys = getattr(type(value), "__slots__", None) or getattr(value, "__dict__", ())
    return ((f".{key}", getattr(value, key, None)) for key in keys if not key.startswith("__"))


def _is_measurable(tensor: torch.Tensor) -> bool:
    """Looking into a DTensor would be a collective."""
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized
    is_local = type(tensor) is torch.Tensor or not hasattr(tensor, "device_mesh")
    return is_dense and is_local and not tensor.is_complex() and not tensor.is_meta and tensor.numel() > 0

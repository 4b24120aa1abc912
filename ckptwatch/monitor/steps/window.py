"""Bring a few dozen batches' measurements to the host in one copy, which training does not wait for."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ckptwatch.monitor.steps.records import (
    NO_GRADIENT,
    Batch,
    BatchValues,
    GradientNorms,
    Pass,
    PassValues,
    Slot,
)


class Window:
    """Holds measurements on their devices. Call `fetch`, and then `read` once a batch or two have passed."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._values: list[Any] = []
        """By slot. Once it has been read, each is a float or an array of float64."""
        self._fetched = 0
        """How many of them `fetch` has seen."""
        self._copies: list[tuple[list[Slot], torch.Tensor]] = []
        """For each device: its slots, and all their values on the host."""
        self._events: list[torch.Event] = []

    def put(self, value: torch.Tensor | array[float] | float) -> Slot:
        """A tensor must have at most one dimension, and nothing may write to it afterwards."""
        self._values.append(value)
        return len(self._values) - 1

    def fetch(self) -> None:
        """Start to copy the new measurements to the host."""
        slots_by_place: dict[tuple[torch.device, int], list[Slot]] = defaultdict(list)
        for slot, value in enumerate(self._values[self._fetched :], self._fetched):
            if isinstance(value, torch.Tensor):
                slots_by_place[value.device, value.ndim].append(slot)
        self._fetched = len(self._values)
        for (device, dimensions), slots in slots_by_place.items():
            tensors = [self._values[slot] for slot in slots]
            joined = torch.cat(tensors) if dimensions else torch.stack(tensors)
            if joined.dtype is not torch.float64:
                joined = joined.float()
            has_streams = device.type != "cpu" and hasattr(
                getattr(torch, device.type, None), "current_stream"
            )
            self._copies.append((slots, joined.to("cpu", non_blocking=has_streams)))
            if has_streams:
                self._events.append(getattr(torch, device.type).current_stream(device).record_event())

    def read(self, batches: list[Batch], parameter_count: int) -> list[BatchValues]:
        """Those batches' values. This waits only for the work that was queued before `fetch`."""
        for event in self._events:
            event.synchronize()
        values = self._values
        for slots, copy in self._copies:
            joined = copy.numpy().astype(np.float64)
            start = 0
            for slot in slots:
                end = start + values[slot].numel()
                values[slot] = joined[start:end] if values[slot].ndim else float(joined[start])
                start = end
        self._events = []
        self._copies = []
        with np.errstate(all="ignore"):
            return [_read_batch(batch, values, parameter_count) for batch in batches]


def _read_batch(batch: Batch, values: list[Any], parameter_count: int) -> BatchValues:
    fingerprints = {}
    scales = {}
    for field in batch.fields:
        fingerprints[field.name] = values[field.fingerprint]
        if field.norm is not None:
            scales[field.name] = values[field.norm] / math.sqrt(field.numel)
    passes = [_read_pass(batch, each, values, parameter_count) for each in batch.passes]
    loss = None if batch.loss is None else values[batch.loss] * batch.loss_factor
    return BatchValues(batch, loss, passes, fingerprints, scales)


def _read_pass(batch: Batch, one: Pass, values: list[Any], parameter_count: int) -> PassValues:
    norms = np.empty(parameter_count)
    norms.fill(NO_GRADIENT)
    for part in one.gradients or ():
        norms[part.columns] = np.frombuffer(values[part.norms])
    for update in one.updates:
        for group, slot in update.rate_slots.items():
            update.rates[group] = values[slot]

    kept_share = None
    kept_norm = None
    if one.before_edits and one.after_edits:
        before = _total_norm(one.before_edits, values)
        if 0 < before < math.inf:
            kept_norm = _total_norm(one.after_edits, values)
            kept_share = kept_norm / before
    return PassValues(
        batch=batch,
        step=one.step,
        updates=one.updates,
        loss=None if one.loss is None else values[one.loss] * batch.loss_factor,
        norms=norms,
        norm=_total_norm(one.gradients, values) if one.gradients else None,
        has_scaler=one.has_scaler,
        scale=None if one.scale is None else values[one.scale],
        is_inspected=one.is_inspected,
        kept_share=kept_share,
        kept_norm=kept_norm,
    )


def _total_norm(parts: list[GradientNorms], values: list[Any]) -> float:
    squares = 0.0
    for part in parts:
        norms = np.frombuffer(values[part.norms])
        squares += norms.dot(norms)
    return math.sqrt(squares)

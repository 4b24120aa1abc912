"""Rules on the file, and on its names, shapes and types."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.hidden_weights import HiddenWeights
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.tables import ABSENT, StatsTable
from ckptwatch.util.names import leaf_of, plain_name
from ckptwatch.util.text import counted, listing

_FEWEST_VALUES = 8
"""A constant, or fewer values than this, may need few bits by chance."""
_FLAT_PARAMETER = re.compile(r"(?<![^.])_?flat_param(_\d+)?(?![^.])")
"""What torch's FSDP and FairScale's call the vector into which they join a module's parameters."""
_SAME_SAVE_SECONDS = 60.0
"""Files that were written closer together than this may come from one save or one download."""


@dataclass
class DamagedFile(Rule):
    """The file is absent, empty, cut short or fails its checksum, or a shard is missing."""

    name = "damaged-file"
    advice = (
        "Don't resume from this save or ship it. Check the disk's space and permissions and whether the "
        "writer was killed, or fetch the file again."
    )
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        damage = view.snapshot.damage
        if not damage:
            return
        message = damage[0].message
        if len(damage) > 1:
            message += f" The save has {counted(len(damage) - 1, 'more such problem')}."
        tensors = []
        for defect in damage:
            tensors.extend(defect.tensors)
        yield Evidence(message, tensors)


@dataclass
class EmptyTensor(Rule):
    """A weight has no elements, or the save has no weights at all.

    Empty buffers, placeholders that were always empty, and adapters whose rank is pruned to 0 pass.
    """

    name = "empty-tensor"
    advice = (
        "Sharded weights were probably saved without being gathered (ZeRO-3, FSDP). Gather them first, or "
        "write a sharded checkpoint."
    )
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        old_tensors = (view.past.baseline or Snapshot()).tensors
        if not snapshot.tensors and not snapshot.not_checked and not snapshot.damage:
            yield Evidence("The save holds no weights at all.", list(old_tensors))
        columns = snapshot.tensors.columns
        for name, stats in snapshot.tensors.where(columns.scanned & (columns.numel == 0)).items():
            if snapshot.is_buffer(name) or ("lora_" in name and len(stats.shape) > 1):
                continue
            old = old_tensors.get(name)
            is_weight = any(word in leaf_of(name) for word in ("weight", "bias", "lora_", "embed"))
            if (old and old.numel) or (is_weight and stats.shape == (0,)):
                yield Evidence(f"{name} has the shape {list(stats.shape)}, so it holds no values.", name)


@dataclass
class UngatheredShard(Rule):
    """A file holds FSDP's flat parameters, which are one rank's share of the weights without their names."""

    name = "ungathered-shard"
    advice = (
        "Only the same model, wrapped in the same way on as many ranks, can load this. To evaluate or ship "
        "it, load all ranks' files in that way and gather the weights, by saving a full state_dict."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        if (
            view.snapshot.parameters is not None
        ):  # A run may well save one file for each rank, to resume from.
            return
        flat = [name for name in view.snapshot.tensors if _FLAT_PARAMETER.search(name)]
        if flat:
            message = (
                f"This is one rank's flattened FSDP shard, and must be gathered: it has {listing(flat)} in "
                "place of the layers' weights."
            )
            yield Evidence(message, flat)


@dataclass
class ShadowedWeights(Rule):
    """A model's folder holds two sets of weights that differ, and its loader takes one without a word.

    That happens when a save doesn't overwrite an earlier one in another format, with other shards or in
    another variant, or when a merged model is saved beside its adapter. Copies that differ only in their
    type pass, and so do variants such as `.ema`. Older shards that no index names get a note.
    """

    name = "shadowed-weights"
    advice = (
        "A save leaves the files of an earlier one in place if their names differ. Delete the set that you "
        "don't mean, or save into an empty folder. 'ckptwatch diff' compares the two."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        found = view.snapshot.hidden_weights
        if not found:
            return
        serious = [each for each in found if not (each.kind == "shards" and each.newer_by < 0)]
        first, *others = serious or found
        message = _describe_hidden(first)
        if others:
            message += f" The same goes for {listing([each.hidden for each in others])}."
        yield Evidence(message, at_most="error" if serious else "note")


def _describe_hidden(weights: HiddenWeights) -> str:
    if weights.kind == "adapter":
        return (
            f"The folder holds both the adapter {weights.taken} and the whole model {weights.hidden}. "
            "With PEFT installed, from_pretrained applies the adapter, even if the model is already merged."
        )
    if weights.kind == "repeat":
        return (
            f"The shards {weights.hidden} and {weights.taken} hold tensors of the same names, and "
            f"{weights.difference}. Which values count depends on the loader."
        )
    message = (
        f"{weights.taken} and {weights.hidden} are two sets of weights, and {weights.difference}. "
        f"The loader takes {weights.taken}"
    )
    if weights.kind == "variant":
        message += " unless it is asked for the variant"
    if weights.newer_by > _SAME_SAVE_SECONDS:
        message += ", although that is the older file"
    return f"{message}."


@dataclass
class PrecisionLost(Rule):
    """Weights now have a narrower float type, or a cast through one has zeroed their low mantissa bits."""

    name = "precision-lost"
    can_be_planned = True
    advice = (
        "Something called .half(), .bfloat16() or .to(dtype) on the model or on its state_dict. "
        "Cast a copy instead."
    )
    min_bits: int = option(8, "How many mantissa bits must have gone unused, where the type is the same.")

    def check(self, view: View) -> Iterator[Evidence]:
        if view.interval is None:
            return
        columns = view.interval.columns
        has_fewer_bits = columns.old["mantissa_bits"] - columns.new["mantissa_bits"] >= self.min_bits
        has_other_type = columns.old["dtype"] != columns.new["dtype"]
        for name, old, new in view.interval.pairs_where(has_fewer_bits | has_other_type):
            if dtype_named(new.dtype).bits < dtype_named(old.dtype).bits:
                yield Evidence(f"{name} went from {old.dtype} to {new.dtype}.", name, new.numel)
                continue
            before = old.mantissa_bits
            now = new.mantissa_bits
            is_varied = new.numel - (new.zeros or 0) >= _FEWEST_VALUES and new.min != new.max
            if before and now and before - now >= self.min_bits and is_varied and old.dtype == new.dtype:
                message = f"{name} is still {new.dtype}, but uses {now} mantissa bits instead of {before}."
                yield Evidence(message, name, new.numel)


@dataclass
class StructureChanged(Rule):
    """Tensors appeared, disappeared, or changed their shape or type.

    Pruning masks, and buffers that start empty and are filled, pass. Names that differ only by a wrapper
    such as `_orig_mod.` get a note.
    """

    name = "structure-changed"
    can_be_planned = True
    advice = (
        "Code that loads the earlier saves won't load this one. If you did not change the model on purpose, "
        "look at what builds, wraps or filters its state_dict."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        now = view.snapshot
        if view.interval is None or not now.tensors:
            return
        baseline = view.interval.start
        gone = _only_in(baseline, now)
        added = _only_in(now, baseline)
        is_restored = now.resume_mismatch == [] and len(gone) == len(added)
        if gone and is_restored and _shapes(baseline, gone) == _shapes(now, added):
            message = f"The resume loaded {counted(len(gone), 'tensor')} under new names: {listing(added)}."
            yield Evidence(message, added, at_most="note")
            return
        if gone:
            yield Evidence(f"{counted(len(gone), 'tensor')} disappeared: {listing(gone)}.", gone, score=3)
        if added:
            yield Evidence(f"{counted(len(added), 'tensor')} appeared: {listing(added)}.", added, score=1)
        _, old_weights, new_weights, _ = view.interval.columns
        was_cast = (old_weights["dtype"] != new_weights["dtype"]).any()  # Its buffers were cast with it.
        for name, new in _with_other_headers(now, baseline).items():
            old = baseline.tensors.get(baseline.counterpart(name) or "")
            if old is None or (old.numel <= 1 and now.is_buffer(name)) or not (old.scanned and new.scanned):
                continue
            if old.shape != new.shape:
                message = f"{name} went from the shape {list(old.shape)} to {list(new.shape)}."
                yield Evidence(message, name, score=2)
            elif old.dtype != new.dtype and not (now.is_buffer(name) and was_cast):
                yield Evidence(f"{name} went from {old.dtype} to {new.dtype}.", name)
            elif old.name != name:
                yield Evidence(f"{old.name} is now called {name}.", name, at_most="note")


def _with_other_headers(now: Snapshot, baseline: Snapshot) -> StatsTable:
    """The tensors that the baseline has under another name, or in another shape or type."""
    shared, old = baseline.shared_with(now.tensors)
    new = shared.columns
    return shared.where(
        (old["name"] != new["name"]) | (old["shape"] != new["shape"]) | (old["dtype"] != new["dtype"])
    )


def _shapes(save: Snapshot, names: list[str]) -> list[tuple[int, ...]]:
    return sorted(save.tensors[name].shape for name in names)


def _only_in(one: Snapshot, other: Snapshot) -> list[str]:
    """The tensors of `one` that `other` lacks. The pruning mask of a tensor that it has doesn't count."""
    names = []
    for name in one.tensors.where(other.rows_of_counterparts(one.tensors.names) == ABSENT):
        is_pruning_mask = name.endswith("_mask") and other.counterpart(plain_name(name).removesuffix("_mask"))
        if not is_pruning_mask:
            names.append(name)
    return names

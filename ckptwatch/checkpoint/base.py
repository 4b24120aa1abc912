"""An opened checkpoint, whatever its format."""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ckptwatch.checkpoint.file import DAMAGE_REMEDY, File
from ckptwatch.checkpoint.flat import Node, flatten
from ckptwatch.checkpoint.tensors.base import Tensor
from ckptwatch.checkpoint.tensors.storage import Storage
from ckptwatch.schema.hidden_weights import HiddenWeights
from ckptwatch.util import paths
from ckptwatch.util.errors import CheckpointError, CkptWatchError, DamagedCheckpointError, LimitError
from ckptwatch.util.names import Patterns, as_patterns, matcher, select
from ckptwatch.util.text import listing

_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter", "ss_steps")
_EPOCH_KEYS = ("epoch", "current_epoch", "ss_epoch")
_STEP_IN_NAME = r"(?:step|checkpoint|ckpt|iter(?:ation)?)s?[-_= ]?(\d{1,15})"
_EPOCH_IN_NAME = r"epoch[-_= ]?(\d{1,15})"
_STANDARD_FILE_NAME = r"(pytorch_|adapter_|diffusion_pytorch_)?model\."
"""Such a file has the step in its folder's name, as in `checkpoint-500/model.bin`."""
_LARGEST_COUNTER = 1e18
"""A step or an epoch must fit a 64-bit integer."""

_PARSER_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, struct.error)
"""What a parser raises when a file's structure is not what its format promises."""
_REASON_LENGTH = 200
"""A parser's message can quote the file, so it is cut to this many characters."""


@dataclass(frozen=True)
class Rival:
    """Further weights in a folder that claim to be the same model as those that were read."""

    files: HiddenWeights
    """Which two files compete."""
    path: str
    """The full path of the rival's file, index or first shard. It is empty for repeated tensors."""
    taken: Node
    """The tree of the weights that were read."""
    read: Callable[[], Contents]
    """Reads the rival's headers. Most commands never need them."""


@dataclass
class Contents:
    """What the reader of a format returns."""

    format: str
    """The format's name, as `summary` shows it."""
    root: Node
    """The whole checkpoint, as a tree of dicts, lists, scalars and tensors."""
    files: list[File] = field(default_factory=list)
    """The files that the tree was read from."""
    storages: list[Storage] = field(default_factory=list)
    """The storages that have a checksum."""
    deferred: list[Tensor] = field(default_factory=list)
    """Tensors whose storages are not in `storages`, because it takes further reads to find them."""
    metadata: dict[str, Node] = field(default_factory=dict)
    """The `__metadata__` of a safetensors file."""
    damage: list[DamagedCheckpointError] = field(default_factory=list)
    """Damage that leaves the rest readable, such as an absent shard."""
    duplicates: list[str] = field(default_factory=list)
    """The names that occur more than once."""
    configs: dict[str, dict[str, Node]] = field(default_factory=dict)
    """A folder's JSON configs, by their path within it."""
    index: dict[str, Node] | None = None
    """The index of a sharded checkpoint."""
    rivals: list[Rival] = field(default_factory=list)
    """The sets of weights in a folder that its loader passes over."""
    members: list[File] = field(default_factory=list)
    """If the one file in `files` is an archive, the files within it that the tree was read from."""
    unread: list[str] = field(default_factory=list)
    """Sentences on the members of an archive that may be checkpoints, but are in another format."""

    def absorb(self, part: Contents) -> None:
        """Take over the files, storages and damage of `part`. The caller puts its root into the tree."""
        self.files += part.files
        self.storages += part.storages
        self.deferred += part.deferred
        self.damage += part.damage
        self.rivals += part.rivals
        self.duplicates += part.duplicates


@dataclass
class Optimizer:
    """An optimizer's `state_dict`."""

    groups: list[dict[str, Node]]
    """The options of each parameter group."""
    state: Mapping[Node, dict[str, Node]]
    """Each parameter's counters and moments, by its index or name. Nested ones have dotted names."""
    tree: dict[Node, Node] = field(default_factory=dict)
    """All of it, as it was saved."""


class Weights(dict[str, Tensor]):
    """Tensors by name, among which a quantized layer is one. Its stored parts can be looked up as well."""

    def __init__(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(tensors or {})
        self.parts: dict[str, Tensor] = {}
        """The stored tensors that a layer stands in for, unless it has taken their name."""
        self.layers: dict[str, str] = {}
        """The name of the layer that each part belongs to."""

    def __missing__(self, name: str) -> Tensor:
        return self.parts[name]

    def add_parts(self, layer: str, parts: Mapping[str, Tensor]) -> None:
        for name, part in parts.items():
            if name != layer:
                self.parts[name] = part
                self.layers[name] = layer

    def parts_matching(self, pattern: str) -> list[str]:
        """The stored parts that a pattern asks for: those that it matches, where it misses their layer."""
        matches = matcher(pattern)
        return [name for name, layer in self.layers.items() if matches(name) and not matches(layer)]

    def select(self, patterns: Patterns | None) -> dict[str, Tensor]:
        """The tensors that match, in the patterns' order. Stored parts may be among them.

        Raises:
            PatternError: A pattern matches nothing.
        """
        if patterns is None:
            return dict(self)
        names = []
        for pattern in as_patterns(patterns):
            names += select(pattern, [*self, *self.parts_matching(pattern)])
        return {name: self[name] for name in names}


@dataclass
class Checkpoint:
    """A checkpoint's contents, with the weights and the optimizers picked out."""

    path: str | None
    """The absolute path or the URL. It is None for tensors in memory."""
    contents: Contents
    key: str
    """Where in the tree the weights were found. It is empty for the top level."""
    tensors: Weights
    """The weights and buffers, under their `state_dict` names. A quantized layer is one decoded tensor."""
    others: dict[str, dict[str, Tensor]]
    """Further sets of weights, such as a moving average, by their key in the tree."""
    optimizers: list[Optimizer]
    stored: Checkpoint | None = None
    """The same checkpoint with the parts of its quantized layers as they were saved, if it may have any."""
    unknown_scheme: str | None = None
    """The quantization scheme that a config names, if ckptwatch doesn't know it."""

    @property
    def as_stored(self) -> Checkpoint:
        """The checkpoint with no layer decoded, as a model that is itself quantized would load it."""
        return self.stored or self

    @property
    def label(self) -> str:
        """What messages call this checkpoint."""
        return paths.shown(self.path) if self.path else "the state_dict"

    @property
    def top(self) -> dict[Node, Node]:
        """The top level of the tree. It is empty if that is not a mapping."""
        return self.contents.root if isinstance(self.contents.root, dict) else {}

    @property
    def step(self) -> int | None:
        return self._counter(_STEP_KEYS, _STEP_IN_NAME)

    @property
    def epoch(self) -> int | None:
        return self._counter(_EPOCH_KEYS, _EPOCH_IN_NAME)

    def _counter(self, keys: tuple[str, ...], name_pattern: str) -> int | None:
        """The first count that the checkpoint stores under one of `keys`, or else the one in its name."""
        trainer_state = self.contents.configs.get("trainer_state.json", {})
        for fields in (self.top, trainer_state, self.contents.metadata):
            for key in keys:
                value = scalar(fields.get(key))
                if value is not None and 0 <= value < _LARGEST_COUNTER:
                    return int(value)
        if self.path is None:
            return None
        name = paths.name(self.path)
        if re.match(_STANDARD_FILE_NAME, name):
            name = f"{paths.name(paths.parent(self.path))}/{name}"
        return _last_number_in(name, name_pattern)

    def verify(self, names: Iterable[str] | None = None) -> list[DamagedCheckpointError]:
        """Check the checksums of the named tensors, or of everything, and return the damage found.

        Values that have already been read are not read again.
        """
        if names is None:
            storages = [storage for tensor in self.contents.deferred for storage in tensor.storages]
            storages += self.contents.storages
        else:
            storages = [storage for name in names for storage in self.tensors[name].storages]
        broken = {storage for storage in storages if not storage.is_intact()}
        for file in self.contents.files:
            file.confirm_unchanged()
        if not broken:
            return []
        weights = _names_using(broken, self.tensors)
        files = listing(sorted({storage.file.name for storage in broken}))
        where = listing(weights or self._paths_to(broken)) or "data outside the weights"
        message = f"{files} is corrupt: there is a CRC mismatch in {where}. {DAMAGE_REMEDY}"
        return [DamagedCheckpointError(message, weights)]

    def _paths_to(self, storages: set[Storage]) -> list[str]:
        """Where in the whole tree these storages are used, as in `optimizer_states.0.state.3.exp_avg`."""
        try:
            return _names_using(storages, flatten(self.contents.root))
        except LimitError:
            return []

    def require_readable(self, names: Iterable[str] = ()) -> None:
        """Raise if any damage is already known, or if the values of a named tensor cannot be read."""
        if self.contents.damage:
            raise self.contents.damage[0]
        for name in names:
            reason = self.tensors[name].unreadable
            if reason:
                raise CheckpointError(f"Cannot read {name}: {reason}. Select the other tensors by pattern.")

    def require_intact(self, names: Iterable[str]) -> None:
        """Raise if a named tensor fails its checksum."""
        damage = self.verify(names)
        if damage:
            raise damage[0]


def _names_using(storages: set[Storage], tensors: dict[str, Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if storages.intersection(tensor.storages)]


def step_in_name(name: str) -> int | None:
    """The step that a file's name gives. The number of a shard, as in `00001-of-00003`, is none."""
    if re.search(r"\d-of-\d", name):
        return None
    return _last_number_in(name, _STEP_IN_NAME)


def _last_number_in(name: str, pattern: str) -> int | None:
    found = re.findall(pattern, name, re.IGNORECASE)
    return int(found[-1]) if found else None


def scalar(value: object) -> float | None:
    """The number that `value` holds, whether as a number, as text or as a tensor of one element."""
    if isinstance(value, Tensor):
        if value.numel != 1 or value.unreadable or value.dtype.kind == "complex":
            return None
        return value.item()
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


@contextlib.contextmanager
def parsing(file: File) -> Iterator[None]:
    """Report whatever a malformed file makes a parser raise as damage to that file.

    A file that was rewritten meanwhile only looks damaged, so that is ruled out first.
    """
    try:
        yield
    except LimitError as error:
        if str(error).startswith(file.name):
            raise
        raise LimitError(
            f"{file.name}: {error} No real checkpoint needs that, so check where the file came from."
        ) from None
    except DamagedCheckpointError:
        file.confirm_unchanged()
        raise
    except CkptWatchError:
        raise
    except RecursionError:
        raise LimitError(
            f"{file.name} is nested too deeply to be a real checkpoint. Check where the file came from."
        ) from None
    except EOFError:
        file.confirm_unchanged()
        raise file.stand_in() or file.truncated() from None
    except _PARSER_ERRORS as error:
        file.confirm_unchanged()
        if isinstance(error, ValueError):
            reason = str(error)[:_REASON_LENGTH].rstrip(".")
        else:
            reason = f"its structure is invalid ({type(error).__name__})"
        raise file.stand_in() or file.corrupt(reason) from error

"""Find the saves in a folder, tell runs apart, and put them in order. Only headers are read."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from ckptwatch import paths
from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.checkpoint.base import step_in_name
from ckptwatch.checkpoint.detect import is_checkpoint
from ckptwatch.checkpoint.file import File
from ckptwatch.checkpoint.folder import is_auxiliary, is_one_checkpoint
from ckptwatch.errors import CheckpointError, HistoryError, suggestion
from ckptwatch.examine.facts import callback_states
from ckptwatch.history import is_run_id
from ckptwatch.names import natural_key

_SAVE_FOLDER = re.compile(
    r"(checkpoint|step|global_step|epoch|iter)[-_= ]?\d+|.*\.(ckpt|kept)", re.IGNORECASE
)
_UNFINISHED = re.compile(r"(\.|te?mp[-_]).*|.*\.(te?mp|part|partial|incomplete|crdownload)", re.IGNORECASE)
_DEPTH = 3


@dataclass(frozen=True)
class Candidate:
    path: str
    version: str
    """Changes whenever any of its files does."""
    modified: float
    step: int | None = None
    epoch: int | None = None
    """Or another number in its name."""
    run: str | None = None
    """As ckptwatch's callback stored it."""
    series: str | None = None
    """For bare weights, the file's name without its numbers."""
    is_weights: bool = True


class Listing:
    def __init__(self, folder: str, run: str | None = None, key: str | None = None) -> None:
        self.folder, self.run, self._key = folder, run, key
        self._known: dict[str, Candidate] = {}
        self.saves: list[Candidate] = []
        self.other_runs: list[str] = []
        self.refresh()

    def refresh(self) -> None:
        found = filter(None, (self._describe(entry) for entry in _entries(self.folder, _DEPTH)))
        self._known = {candidate.path: candidate for candidate in found}
        runs = _runs([c for c in self._known.values() if c.is_weights], paths.name(self.folder))
        chosen = self.run if self.run is not None else next(iter(runs), None)
        self.name = next((name for name in runs if chosen in (name, name[-6:])), None)
        self.saves = _ordered(runs.get(self.name or "", []))
        self.other_runs = [name for name in runs if name != self.name]

    def require_run(self) -> str:
        if self.name is not None:
            return self.name
        if self.other_runs:
            hint = suggestion(self.run or "", self.other_runs)
            raise HistoryError(f"{paths.shown(self.folder)} has no run {self.run!r}. {hint}")
        raise HistoryError(
            f"{paths.shown(self.folder)} holds no checkpoints and no ckptwatch history. Name the folder that has them."
        )

    def _describe(self, entry: paths.Entry) -> Candidate | None:
        version, modified = version_of(entry, is_top=entry.path == self.folder)
        if (known := self._known.get(entry.path)) and known.version == version:
            return known
        name = paths.name(entry.path)
        numbers = re.findall(r"(?<![a-zA-Z\d.])\d{1,15}(?![\d]*\.\d)|(?<=[a-zA-Z]{3})\d{1,15}(?=\.\D)", name)
        bare = Candidate(
            entry.path, version, modified, step_in_name(name), int(numbers[-1]) if numbers else None
        )
        try:
            checkpoint = open_checkpoint(entry.path, self._key)
        except CheckpointError:
            return bare if paths.stat(entry.path) else None
        if (
            entry.path == self.folder and entry.is_dir
        ):  # The final model, which may be a copy of the best save.
            return replace(bare, step=None, epoch=None)
        run = callback_states(checkpoint).get("CkptWatch", {}).get("run")
        return replace(
            bare,
            step=checkpoint.step,
            epoch=bare.epoch if checkpoint.epoch is None else checkpoint.epoch,
            run=run if is_run_id(run) else None,
            series=None
            if "pytorch-lightning_version" in checkpoint.top
            else re.sub(r"\d+(\.\d+)?", "N", name),
            is_weights=bool(checkpoint.tensors) or not checkpoint.optimizers,
        )


def find_saves(folder: paths.PathLike) -> list[tuple[int | None, str]]:
    """The step and the path of each save of the folder's newest run, in order."""
    return [(save.step, save.path) for save in Listing(paths.normal(folder)).saves]


def holds_saves(folder: str) -> bool:
    return bool(_entries(folder, depth=0))


def version_of(entry: paths.Entry, is_top: bool = False) -> tuple[str, float]:
    if not entry.is_dir:
        return entry.version, entry.modified
    inner = paths.children(entry.path).values() if is_top else paths.files_under(entry.path)
    files = [
        file for file in inner if not file.is_dir and not (is_top and file.path.endswith((".log", ".out")))
    ]
    return repr([(file.path, file.version) for file in files]), max(
        (file.modified for file in files), default=0.0
    )


def _entries(folder: str, depth: int) -> list[paths.Entry]:
    """The saves directly in the folder; without any, those of the subfolder that was written to last."""
    itself = paths.stat(folder)
    if itself is None or not itself.is_dir:
        return [itself] if itself else []
    entries = paths.children(folder)
    visible = {name: entry for name, entry in entries.items() if not _UNFINISHED.fullmatch(name)}
    folders = [entry for name, entry in visible.items() if entry.is_dir and _SAVE_FOLDER.fullmatch(name)]
    if is_one_checkpoint(entries):
        numbered = [e for name, e in visible.items() if not e.is_dir and step_in_name(name) and _is_save(e)]
        return [*folders, *numbered, itself]
    found = [entry for entry in visible.values() if entry in folders or _is_save(entry)]
    if found or not depth:
        return found
    below = [
        saves for entry in visible.values() if entry.is_dir and (saves := _entries(entry.path, depth - 1))
    ]
    return max(below, key=lambda saves: max(entry.modified for entry in saves), default=[])


def _is_save(entry: paths.Entry) -> bool:
    try:
        if entry.is_dir:
            return is_one_checkpoint(paths.children(entry.path))
        return not is_auxiliary(paths.name(entry.path)) and is_checkpoint(File(entry))
    except (CheckpointError, PermissionError):
        return not entry.is_dir and paths.stat(entry.path) is not None


def _runs(candidates: list[Candidate], default: str) -> dict[str, list[Candidate]]:
    """The newest or the main run first. A file that doesn't say whose it is goes with that one."""
    runs: dict[str, list[Candidate]] = defaultdict(list)
    if any(candidate.run for candidate in candidates):
        for candidate in sorted(candidates, key=lambda c: (c.run is None, -c.modified)):
            runs[candidate.run or next(iter(runs))].append(candidate)
        return runs
    # `model_100.pt` and `ema_100.pt`, or a generator and a discriminator, are saved side by side.
    places = defaultdict(set)
    for candidate in candidates:
        if candidate.series and (candidate.step, candidate.epoch) != (None, None):
            places[candidate.series].add((candidate.step, candidate.epoch))
    shared = Counter(place for held in places.values() if len(held) > 1 for place in held)
    parallel = [series for series, held in places.items() if sum(shared[place] > 1 for place in held) > 1]
    for series in sorted(
        parallel, key=lambda series: ("ema" in series.lower(), -len(places[series]), series)
    ):
        runs[series] = []
    for candidate in candidates:
        runs[
            candidate.series
            if candidate.series and candidate.series in parallel
            else next(iter(runs), default)
        ].append(candidate)
    return runs


def _ordered(candidates: list[Candidate]) -> list[Candidate]:
    """By step, or else by epoch. A file with neither goes after the last one that was written before it."""
    by_step = any(candidate.step is not None for candidate in candidates)

    def number(candidate: Candidate) -> int | None:
        return candidate.step if by_step else candidate.epoch

    numbered = [(n, c.modified) for c in candidates if (n := number(c)) is not None]

    def place(candidate: Candidate) -> tuple[object, ...]:
        own = number(candidate)
        after = (
            max((n for n, modified in numbered if modified <= candidate.modified), default=-1)
            if own is None
            else own
        )
        return after, own is None, candidate.modified, natural_key(candidate.path)

    return sorted(candidates, key=place)

"""Tell apart the runs whose saves lie in one folder, and put each in order."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from ckptwatch.names import natural_key

_VERSION = re.compile(r"-v(\d{1,6})(?=\.\w+$)")
"""What Lightning adds to a name that is taken."""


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
    series: str = ""
    """For bare weights, the file's name without its numbers."""
    is_weights: bool = True
    resumes: tuple[tuple[float, float], ...] = ()
    """The time and the step of each resume that led to it, as the callback stored them."""
    savers: int = 0
    """How many of Lightning's ModelCheckpoints were at work."""
    layout: int | None = None
    """A hash of its tensors' names."""


Runs = dict[str, list[Candidate]]


def runs_of(candidates: list[Candidate], default: str) -> Runs:
    """The newest or the main run first. A file that doesn't say whose it is goes with that one."""
    if any(candidate.run for candidate in candidates):
        return _by_id(candidates)
    return _by_attempt(candidates, default) or _by_series(candidates, default)


def _by_id(candidates: list[Candidate]) -> Runs:
    """What a resume from an earlier save has left behind is set apart."""
    runs: Runs = defaultdict(list)
    for candidate in sorted(candidates, key=lambda c: (c.run is None, -c.modified)):
        runs[candidate.run or next(iter(runs))].append(candidate)
    for run, saves in list(runs.items()):
        latest = max((save.resumes for save in saves), key=lambda resumes: resumes[-1:])
        if left := [save for save in saves if save.run and not _leads_to(save, latest)]:
            runs[run], runs[f"{run}.abandoned"] = [save for save in saves if save not in left], left
    return runs


def _leads_to(save: Candidate, resumes: tuple[tuple[float, float], ...]) -> bool:
    count = len(save.resumes)
    return resumes[:count] == save.resumes and all((save.step or 0) <= step for _, step in resumes[count:])


def _by_attempt(candidates: list[Candidate], default: str) -> Runs:
    """Lightning, run again into the same folder. Only a name that was taken shows that this has happened."""
    names = Counter(_slot(candidate) for candidate in candidates if candidate.savers == 1)
    if max(names.values(), default=0) < 2:
        return {}
    attempts: list[list[Candidate]] = []
    for candidate in sorted(candidates, key=lambda c: (c.modified, c.step or 0, _version(c))):
        saves = attempts[-1] if attempts else []
        is_back = candidate.step is not None and any(candidate.step < (save.step or 0) for save in saves)
        if not saves or is_back or any(_slot(save) == _slot(candidate) for save in saves[-3:]):
            attempts.append([])
        attempts[-1].append(candidate)
    if len(attempts) > max(map(_version, candidates)) + 1:  # A copy has lost the times.
        versions = sorted(set(map(_version, candidates)))
        attempts = [[c for c in candidates if _version(c) == version] for version in versions]
    return {f"{default}-v{n}" if n else default: saves for n, saves in reversed(list(enumerate(attempts)))}


def _version(candidate: Candidate) -> int:
    return int(found[1]) if (found := _VERSION.search(candidate.path)) else 0


def _slot(candidate: Candidate) -> tuple[str, int | None]:
    """One run fills each once. It may use one name for several steps, but not `last`."""
    name = _VERSION.sub("", os.path.basename(candidate.path))
    return name, None if name == "last.ckpt" else candidate.step


def _by_series(candidates: list[Candidate], default: str) -> Runs:
    """`model_100.pt` and `ema_100.pt`, or a generator and a discriminator, are saved side by side."""
    places, layouts = defaultdict(set), defaultdict(set)
    for candidate in candidates:
        if candidate.series and (place := (candidate.step, candidate.epoch)) != (None, None):
            places[candidate.series].add(place)
            layouts[place].add(candidate.layout)
    shared = Counter(place for held in places.values() if len(held) > 1 for place in held)
    crowded = Counter(place for held in places.values() for place in held)
    parallel = [
        series
        for series, held in places.items()
        if sum(shared[place] > 1 for place in held) > 1
        or any(crowded[place] > 1 and (len(layouts[place]) > 1 or _is_average(series)) for place in held)
    ]
    runs: Runs = {default: []} if all(map(_is_average, parallel)) else {}
    for series in sorted(parallel, key=lambda series: (_is_average(series), -len(places[series]), series)):
        runs[series] = []
    main = next(iter(runs))
    for candidate in candidates:
        runs[candidate.series if candidate.series in parallel else main].append(candidate)
    return {name: saves for name, saves in runs.items() if saves}


def _is_average(series: str) -> bool:
    return bool(re.search(r"(?<![a-z])(ema|swa)(?![a-z])", series, re.IGNORECASE))


def in_order(candidates: list[Candidate]) -> list[Candidate]:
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

"""Decide when the measurements are read, and pass them on.

That is every few dozen batches, a little after they were made, so that nothing waits for the device. Each
rank looks through its own values, and posts what the leader needs.
"""

from __future__ import annotations

import sys
from collections import deque

from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.steps.batches import BatchCopies
from ckptwatch.monitor.steps.finder import IncidentFinder, Sighting
from ckptwatch.monitor.steps.log import RankReading, StepLog
from ckptwatch.monitor.steps.parameters import Parameters
from ckptwatch.monitor.steps.records import Batch
from ckptwatch.monitor.steps.window import Window
from ckptwatch.util.log import Failures

WINDOW_BATCHES = 32
_FIRST_WINDOW_BATCHES = 4
"""The first window is short, so that a fault in the set-up is told at once."""
_SURVEY_EVERY = 256
"""The batches between two walks over the model, unless an optimizer gets further parameters."""
_DEVICE_LAG = 2
"""So many batches after a fetch, the device has long finished it."""
RANK_LAG = 4
"""So many shared steps after the leader has done something, every other rank has too."""


class StepReader:
    """One rank's reading of its steps.

    Args:
        parameters: The parameters that are measured.
        ranks: This process's place in the run.
        log: The leader's log. The other ranks have none.
        copies: It is given if incidents' batches are to be written.
        may_hide_scaler: Whether the loop may have a GradScaler that ckptwatch was not told of.
        failures: Gets the failures that need not end the reading.
    """

    def __init__(
        self,
        parameters: Parameters,
        ranks: Ranks,
        log: StepLog | None,
        copies: BatchCopies | None,
        may_hide_scaler: bool,
        failures: Failures,
    ) -> None:
        self.parameters = parameters
        self.window = Window()
        self.first_uses: dict[int, int] = {}
        """For each column, when the forward pass first uses it."""
        self.ticks = 0
        """The number of batches at which the ranks have shared their gradients, and so kept pace."""
        self.settled = 0
        """On the leader, the number of batches that the log has worked through."""
        self.finder = IncidentFinder(parameters.names, self.first_uses, may_hide_scaler)
        self.ranks = ranks
        self.log = log
        self._copies = copies
        self._failures = failures
        self._count = 0
        self._count_at_tick = 0
        self._fetched: deque[tuple[int, Window]] = deque()
        """Each with the count of batches at which it is read."""
        self._unsettled: deque[tuple[int, int]] = deque()
        """The tick at which to settle the batches that have been read, and their count."""

    def begin_batch(self, batch: Batch, data: object) -> None:
        if self._copies:
            with self._failures.guard("keep a copy of a batch"):
                self._copies.add(batch.number, data)

    def share_at_once(self, sighting: Sighting | None, step: int, number: int) -> None:
        """For the guard, on every rank: one of them has seen something in the batch of that number."""
        sightings = [self._with_batch_file(sighting)] if sighting else []
        others = self.ranks.gather(("bad step", step), RankReading(self.ranks.rank, sightings))
        if self.log:
            self.log.add_own([], sightings)
            for reading in others or ():
                self.log.add_other(reading)
            self.log.settle_sightings(number)

    def end_batch(self, batch: Batch) -> None:
        self.window.batches.append(batch)
        self._count += 1
        if not batch.is_accumulating and (self.ranks.size == 1 or self._has_kept_pace(batch)):
            self.ticks += 1
            self._count_at_tick = self._count
        if self._count % WINDOW_BATCHES == 0 or self._count == _FIRST_WINDOW_BATCHES:
            self.window.fetch()
            self._fetched.append((self._count + _DEVICE_LAG, self.window))
            self.window = Window()
        if self._count % _SURVEY_EVERY == 0 or self._count == _FIRST_WINDOW_BATCHES:
            self.parameters.forget()
        if self._fetched and self._fetched[0][0] <= self._count:
            self._read(self._fetched.popleft()[1])
        if self._unsettled and self._unsettled[0][0] <= self.ticks:
            self._settle(self._unsettled.popleft()[1])

    def drain(self, step: int, with_ranks: bool, under_way: Batch | None) -> None:
        """Read and settle every finished batch now, and look at the one that is under way.

        With `with_ranks`, the leader waits for the others.
        """
        while self._fetched:
            self._read(self._fetched.popleft()[1])
        self.window.fetch()  # It stays in use, as a batch may be under way.
        self._read(self.window)
        if under_way:
            self._look_ahead(under_way)
        if with_ranks:
            self.ranks.gather(("steps", step), None)
        if self.log:
            self._unsettled.clear()
            self._settle(self._count)
            self.log.sum_up()
            # Another rank may be further on, and all that it has posted by a meeting is due.
            self.log.settle_sightings(sys.maxsize if with_ranks else self._count)

    def _has_kept_pace(self, batch: Batch) -> bool:
        """A loop may accumulate without sharing its gradients, so only an update is proof of it.

        A loop that makes no more updates must still be heard of.
        """
        is_overdue = self._count - self._count_at_tick >= WINDOW_BATCHES
        return is_overdue or any(one.updates for one in batch.passes)

    def _look_ahead(self, batch: Batch) -> None:
        """Training may end in this batch. Inspect those of its passes that are complete, or plainly bad."""
        (values,) = self.window.read([batch], len(self.parameters.names))
        sightings = []
        for record, one in zip(batch.passes, values.passes, strict=True):
            if one.is_inspected or (one.is_finite and not one.updates):
                continue
            if sighting := self.finder.inspect(values, one, is_guarded=False):
                sightings.append(self._with_batch_file(sighting))
            self.finder.note_updates(one)
            record.is_inspected = bool(sighting or one.updates)
        if self.log:
            self.log.add_own([], sightings)
        elif sightings:
            self.ranks.post(RankReading(self.ranks.rank, sightings))

    def _read(self, window: Window) -> None:
        values = window.read(window.batches, len(self.parameters.names))
        window.batches = []
        if not values:
            return
        sightings = []
        for batch in values:
            for one in batch.passes:
                if one.is_inspected:
                    continue
                if sighting := self.finder.inspect(batch, one, is_guarded=False):
                    sightings.append(self._with_batch_file(sighting))
                self.finder.note_updates(one)
        if self.log:
            self.log.add_own(values, sightings)
            lag = RANK_LAG if self.ranks.size > 1 else 0
            self._unsettled.append((self.ticks + lag, values[-1].batch.number + 1))
        else:
            self.ranks.post(RankReading.of(self.ranks.rank, values, sightings, self.parameters.is_sharded))

    def _settle(self, count: int) -> None:
        assert self.log is not None
        for reading in self.ranks.receive():
            assert isinstance(reading, RankReading)
            self.log.add_other(reading)
        self.log.settle(count - 1)
        self.settled = count

    def _with_batch_file(self, sighting: Sighting) -> Sighting:
        if self._copies and sighting.phase != "update":
            with self._failures.guard("write an incident's batch"):
                sighting.batch_file = self._copies.write(sighting)
        return sighting

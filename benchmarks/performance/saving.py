"""A Lightning save with Adam's state, and the steps between saves."""

import math
import os
import random
import statistics
import time
from collections import defaultdict
from dataclasses import replace

import pytorch_lightning as pl
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from benchmarks.performance import models
from benchmarks.performance.timing import Line, in_turns, ratio, seconds
from ckptwatch import CkptWatch

BLOCKING = Line("A blocking save, with / without `CkptWatch()`", 1.15, 1.02)
BLOCKED = Line("An async save: the time that training waits", 1.15, 1.02)
LANDED = Line("An async save: until it has landed and is judged", 1.15, 1.02)
ASIDE = Line("A save over the last good file: written aside")
FIRST = Line("The same with a custom `CheckpointIO`: judged first")
STEPS = Line("Training steps between saves", 1.01)
CALL, TOTAL = 0, 1
"""Of each save: how long training waits, and how long until the file and the events are written."""


class CustomIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path, storage_options)


class Duel(pl.Callback):
    """After each step, two Trainers save the same module and optimizer: one with CkptWatch, one without."""

    def __init__(self, module, folder, plugin=lambda: None, overwrites=False):
        self.times = defaultdict(list)
        self._module, self._folder, self._overwrites = module, folder, overwrites
        self._watch, self._plugin = CkptWatch(), plugin

    def run(self, saves, budget=math.inf):
        """On a slow disk it stops after `budget` seconds, with at least three saves to go by."""
        self._deadline = time.monotonic() + budget
        self._bare = models.trainer(self._folder, 1, plugin=self._plugin())
        self._bare.fit(self._module)
        models.trainer(self._folder, saves, [self._watch, self], self._plugin()).fit(self._module)
        reports = self._watch.reports
        assert len(reports) == len(self.times[True]) and all(
            r.verdict in ("ok", "warning") for r in reports
        ), reports[-1]
        return self

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        for is_watched in in_turns((False, True), index):
            saver = trainer if is_watched else self._bare
            path = os.path.join(self._folder, f"{is_watched}-{0 if self._overwrites else index}.ckpt")
            blocked = seconds(lambda: saver.save_checkpoint(path))  # noqa: B023
            waited = seconds(saver.strategy.checkpoint_io.teardown)
            if is_watched:  # The verdict is announced and logged when the next batch starts.
                blocked += seconds(lambda: self._watch.on_train_batch_start(trainer, module, batch, index))
                waited += seconds(trainer.logger.experiment.flush)
            self.times[is_watched].append((blocked, blocked + waited))
            if not self._overwrites:
                os.remove(path)
        trainer.should_stop = index >= 3 and time.monotonic() > self._deadline

    def cell(self, line, which=TOTAL):
        """With / without, and its standard error. The first save has nothing to be compared with."""
        sides = [[times[which] for times in self.times[side][1:]] for side in (True, False)]
        rng = random.Random(0)
        resampled = [[typical(rng.choices(side, k=len(side))) for side in sides] for _ in range(1000)]
        cell, error = ratio(line, *map(typical, sides)), statistics.stdev(a / b for a, b in resampled)
        return replace(cell, detail=f"± {error:.2f}; {cell.detail}")


def typical(times):
    """The mean of the fastest third, as page faults can triple the time of a write."""
    return statistics.mean(sorted(times)[: max(len(times) // 3, 1)])


def save(name, model, folder, repeats):
    if name != models.SMALL:
        module, limits = models.Module(model), (1 + 20 * repeats, 50 * repeats)
        yield Duel(module, folder).run(*limits).cell(BLOCKING)
        duel = Duel(module, folder, AsyncCheckpointIO).run(*limits)
        yield duel.cell(BLOCKED, CALL)
        yield duel.cell(LANDED)


def overwrite(name, model, folder, repeats):
    if name == "float32":  # One model shows the cost, and these saves are slow.
        module = models.Module(model)
        yield Duel(module, folder, overwrites=True).run(1 + 3 * repeats).cell(ASIDE)
        yield Duel(module, folder, CustomIO, overwrites=True).run(1 + 3 * repeats).cell(FIRST)


class Timed(CkptWatch):
    """Two separate runs differ by more than the 1% in question, so this times the hooks themselves."""

    inside = 0.0

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 1:  # The first step opens the history.
            self.inside, self.started = 0.0, time.perf_counter()
        self._time(super().on_train_batch_start, trainer, module, batch, index)

    def on_before_backward(self, *arguments):
        self._time(super().on_before_backward, *arguments)

    def on_before_optimizer_step(self, *arguments):
        self._time(super().on_before_optimizer_step, *arguments)

    def on_train_batch_end(self, *arguments):
        self._time(super().on_train_batch_end, *arguments)
        self.total = time.perf_counter() - self.started if hasattr(self, "started") else 0.0

    def on_fit_end(self, *arguments):
        """Keeps it from remarking that nothing was saved."""

    def _time(self, hook, *arguments):
        start = time.perf_counter()
        hook(*arguments)
        self.inside += time.perf_counter() - start


def time_steps(line, model, folder, count):
    watch = Timed()
    models.trainer(folder, 1 + count, [watch]).fit(models.Module(model))
    return ratio(line, watch.total / count, (watch.total - watch.inside) / count)


def steps(name, model, folder, repeats):
    yield time_steps(STEPS, model, folder, 32)  # The gradients are looked at once in 32 steps.

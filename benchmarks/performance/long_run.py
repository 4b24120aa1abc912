"""A long run of a tiny model, where every fixed cost shows."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.performance import models
from benchmarks.performance.saving import Duel, time_steps
from benchmarks.performance.timing import Cell, Line

STEPS = Line("Training steps of a tiny MLP", 1.01)
TIME = Line("The 1,000th save / the 10th: time, each relative to a bare save", 1.1)
MEMORY = Line("The 1,000th save / the 10th: resident memory", 1.1)
_AROUND = 7


class _Weighed(Duel):
    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        with open("/proc/self/statm") as file:
            self.times["resident"].append(int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6)


def _run(folder):
    duel = _Weighed(models.Module(models.mlp()), folder).run(1000 + _AROUND)
    early, late = (duel.medians(saves=slice(n - 1 - _AROUND, n + _AROUND)) for n in (10, 1000))
    first, last = duel.times["resident"][9], duel.times["resident"][999]
    return [
        Cell(
            TIME, late[0] / late[1] / (early[0] / early[1]), f"{late[0] * 1e3:.1f} / {early[0] * 1e3:.1f} ms"
        ),
        Cell(MEMORY, last / first, f"{last:.0f} / {first:.0f} MB"),
    ]


def long_run(folder):
    yield time_steps(STEPS, models.mlp(), folder, 640)
    # In a process of its own, since memory that other rows have freed would hide growth.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield from pool.submit(_run, folder).result()

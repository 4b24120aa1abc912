"""A step never waits for the device, nothing further is compiled, and a long run stays small."""

import gc
from collections import Counter

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from ckptwatch import Watcher
from ckptwatch.history import History
from ckptwatch.monitor.steps.curves import TraceBuilder
from ckptwatch.monitor.steps.reader import WINDOW_BATCHES
from tests.monitor.steps.support import QUICK, Longer, Loop, fit, float16, trace_in, watch_with
from tests.monitor.steps.test_norms import Fused, Manual
from tests.training import Net, loader, trainer_for

WAITING = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "unique"}


class Waits(TorchDispatchMode):
    """Counts, by step, the operations that would wait for a device or for the other ranks.

    On the CPU, `numpy` and `tolist` reach no operation, so they are counted as methods.
    """

    def __init__(self):
        super().__init__()
        self.step = 0
        self.counts = Counter()
        self._patch = pytest.MonkeyPatch()

    def start(self):
        for name in ("numpy", "tolist"):
            self._patch.setattr(torch.Tensor, name, self._counted(name))
        self.__enter__()

    def stop(self):
        self.__exit__(None, None, None)
        self._patch.undo()

    def _counted(self, name):
        method = getattr(torch.Tensor, name)

        def counted(*args, **kwargs):
            self.counts[self.step, name] += 1
            return method(*args, **kwargs)

        return counted

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in WAITING or "c10d" in function.namespace:
            self.counts[self.step, name] += 1
        return function(*args, **(kwargs or {}))


class CountWaits(Callback):
    """From step 70 to step 104, which are past the first screenings of the set-up and hold one fetch."""

    STEPS = range(70, 104)

    def __init__(self):
        self.waits = Waits()

    def on_train_batch_start(self, trainer, module, batch, index):
        self.waits.step = index
        if index == self.STEPS.start:
            self.waits.start()
        if index == self.STEPS.stop:
            self.waits.stop()


FETCH = {(3 * WINDOW_BATCHES + 1, "numpy")}
"""The one read, of a copy that was begun two batches earlier."""


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Longer, lambda: {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2}),
        (Fused, lambda: {"plugins": float16()}),
        (Manual, dict),
    ],
    ids=["accumulated", "scaled", "manual"],
)
def test_no_step_waits_for_the_device(tmp_path, model, options, as_on_a_device):
    class Long(model):
        def train_dataloader(self):
            return loader(CountWaits.STEPS.stop + 1)

    counts = []
    for callbacks in ([watch_with()], []):
        counting = CountWaits()
        fit(tmp_path, counting, *callbacks, model=Long(), epochs=1, enable_checkpointing=False, **options())
        counts.append(counting.waits.counts)
    assert set(counts[0] - counts[1]) == FETCH


@pytest.mark.parametrize("action", ["warn", "raise"])
def test_a_plain_loop_waits_only_to_guard_its_steps(tmp_path, action, as_on_a_device):
    counts = []
    for is_watched in (True, False):
        loop = Loop(tmp_path, {"on_bad_step": action}, fused=True)
        if not is_watched:
            loop.watcher.step = lambda *args, **kwargs: None
            loop.optimizer = torch.optim.Adam(loop.net.parameters(), fused=True)
        loop.train(CountWaits.STEPS.start)
        waits = Waits()
        waits.start()
        for waits.step in CountWaits.STEPS:
            loop.train(waits.step + 1)
        waits.stop()
        counts.append(waits.counts)
    reads = (
        [step + 1 for step, _ in FETCH] if action == "warn" else CountWaits.STEPS
    )  # It ends a batch later.
    assert set(counts[0] - counts[1]) == {(step, "numpy") for step in reads}


class Compiler:
    """A backend that notes the size of each graph."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(len(graph.graph.nodes))
        return graph.forward


class Unlogged(Longer):
    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class ManualUnlogged(Manual):
    def training_step(self, batch, batch_idx):
        self.net.zero_grad()
        self.manual_backward(torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.parametrize("model", [Unlogged, ManualUnlogged])
def test_a_compiled_training_step_gets_no_further_graph(tmp_path, model):
    graphs = []
    for callbacks in ([watch_with({"live_checks": {"every_n_steps": 1}})], []):
        compiler = Compiler()
        compiled = torch.compile(model(), backend=compiler)
        trainer_for(tmp_path, *callbacks, epochs=2, logger=False, enable_checkpointing=False).fit(compiled)
        graphs.append(compiler.graphs)
    assert graphs[0] == graphs[1] != []
    assert np.isfinite(trace_in(tmp_path).curves.grad_norm).tolist() == [True] * 20


@pytest.mark.parametrize("part", ["model and optimizer", "whole step"])
def test_a_compiled_loop_gets_no_further_graph(tmp_path, part):
    def train(is_watched):
        compiler = Compiler()
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        update = optimizer.step
        if part != "whole step":
            model = torch.compile(model, backend=compiler)
            update = torch.compile(update, backend=compiler)
        watcher = Watcher(tmp_path, QUICK, model=model, optimizer=optimizer) if is_watched else None

        def step(batch):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            if watcher:
                watcher.step(loss, batch)
            update()

        if part == "whole step":
            step = torch.compile(step, backend=compiler)
        for batch in loader(12):
            step(batch)
        if watcher:
            watcher.close()
        return compiler.graphs

    assert train(True) == train(False) != []
    curves = trace_in(tmp_path).curves
    assert curves.step.tolist() == list(range(12)) and np.isfinite(curves.grad_norm).all()


def test_a_million_steps_keep_the_detail_of_an_incident_in_a_small_trace(tmp_path):
    builder = TraceBuilder()
    names = ["first.weight", "second.weight"]
    for start in range(0, 1_000_000, 2000):
        rows = np.ones((2000, 9))
        rows[:, 0] = np.arange(start, start + 2000)
        if start == 300_000:
            builder.mark(300_137)
            rows[137, 2:6] = 500
        builder.add(rows, np.ones((2000, 2)), names)
    history = History(str(tmp_path), "run")
    history.write_trace("0" * 8, trace := builder.trace())
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 2e6

    curves = trace.curves
    assert curves.count.sum() == curves.applied.sum() == 1_000_000 and len(curves.step) <= 16_384
    assert {*range(300_100, 300_200), *range(999_000, 1_000_000)} <= set(curves.step.tolist())
    assert curves.step[curves.loss_max > 1].tolist() == [300_137]
    assert 300_137 in trace.layer_norms.step and len(trace.layer_norms.step) <= 512


def test_the_steps_leave_nothing_behind_in_memory(tmp_path):
    def objects_after(steps):
        for _ in range(steps):
            (loss := (model.weight * torch.rand(4)).sum()).backward()
            watcher.step(loss, torch.rand(4))
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        return len(gc.get_objects())

    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    policy = QUICK | {"live_checks": {"every_n_steps": 0}}
    watcher = Watcher(tmp_path, policy, model=model, optimizer=optimizer)
    before = objects_after(26 * WINDOW_BATCHES)  # By now the summary has its full size.
    assert objects_after(32 * WINDOW_BATCHES) - before < 16

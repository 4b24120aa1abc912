"""Training steps on real batches: with `CkptWatch()`, with Lightning's `grad_norm` at every step, and bare.

Two runs of a large model differ by more than the 1% in question, so there the hooks are timed within one run.
The tiny MLP's runs take turns, which also counts what a callback does to the processor's caches.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from pydoc_data.topics import topics
from unittest import mock

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import grad_norm
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.performance import models
from benchmarks.performance.saving import typical
from benchmarks.performance.timing import Line, in_turns, ratio
from ckptwatch import CkptWatch

WATCHED = Line("Steps of a large model, with / without `CkptWatch()`", 1.02, 1.005)
WATCHED_TINY = Line("Steps of a tiny one", 1.10)
BY_TORCH = Line("The same with torch's operations for every measurement, as on a GPU")
LOGGED = Line("With Lightning's `grad_norm` at every step instead")
WINDOW = 32
"""ckptwatch reads its measurements once in so many steps, so a timing must cover a multiple of them."""
WARM_UP = 8
HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class Learner(pl.LightningModule):
    def __init__(self, model, batches):
        super().__init__()
        self.model = model.train()
        self.batches = batches

    def training_step(self, batch, batch_idx):
        if isinstance(batch, dict):
            return self.model(**batch).loss
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)

    def train_dataloader(self):
        return itertools.cycle(self.batches)


def digits(size):
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32)
    return list(zip(images.split(size), torch.tensor(labels).split(size), strict=True))[:-1]


def distilgpt2():
    """Batches of 4 by 128 tokens of Python's reference manual."""
    import transformers

    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(topics.values()), verbose=False)
    rows = torch.tensor(tokens.input_ids[: 64 * 4 * 128]).view(64, 4, 128)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return Learner(model, [{"input_ids": batch, "labels": batch} for batch in rows])


def resnet18():
    """Batches of 16 handwritten digits, enlarged to 128 by 128 pixels."""
    import transformers

    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=10, **sizes)
    batches = []
    for images, labels in digits(16)[:64]:
        pixels = nn.functional.interpolate(images.view(-1, 1, 8, 8), 128, mode="bilinear")
        batches.append({"pixel_values": pixels.repeat(1, 3, 1, 1), "labels": labels})
    return Learner(transformers.ResNetForImageClassification(config), batches)


def tiny_mlp():
    """Eight layers of 128 units, which learn to copy random numbers that the training step draws."""
    return models.Module(models.mlp())


def tiny_classifier():
    """The same layers, with batches of 64 handwritten digits."""
    torch.manual_seed(0)
    model = models.mlp()
    model[0] = nn.Linear(64, 128)
    model[-2] = nn.Linear(128, 10)
    del model[-1]
    return Learner(model, digits(64))


class GradNorm(pl.Callback):
    """What Lightning's manual suggests. The logger gets the norms at every 50th step only."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log_dict(grad_norm(module, norm_type=2))


class Lap(pl.Callback):
    """In each hook, it books the time since the lap before it to the callback that stands between them."""

    def __init__(self, seconds, name):
        def lap(*arguments):
            now = time.perf_counter()
            seconds[name] += now - seconds["latest"]
            seconds["latest"] = now

        for hook in HOOKS:
            setattr(self, hook, lap)


class AtStep(pl.Callback):
    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_end(self, trainer, *_):
        if action := self.actions.get(trainer.global_step):
            action()


def large(build, folder):
    def start():
        seconds.update(training=0.0, watch=0.0, logging=0.0)

    seconds = defaultdict(float)
    watch = CkptWatch()
    callbacks = [Lap(seconds, "training"), watch, Lap(seconds, "watch"), GradNorm(), Lap(seconds, "logging")]
    models.trainer(folder, WARM_UP + WINDOW, [*callbacks, AtStep({WARM_UP: start})]).fit(build())
    assert not watch.incidents and not watch.live_checks[-1].not_checked, watch.live_checks[-1]
    bare = seconds["training"]
    yield ratio(WATCHED, (bare + seconds["watch"]) / WINDOW, bare / WINDOW)
    yield ratio(LOGGED, (bare + seconds["logging"]) / WINDOW, bare / WINDOW)


def as_on_a_device():
    return mock.patch("ckptwatch.monitor.steps.host.address_of", lambda tensor: 0)


def tiny(build, folder, repeats):
    """By the processor's time, on one core. A timing covers 8 windows and one screening of the set-up."""
    contestants = {"watch": [CkptWatch], "device": [CkptWatch], "logging": [GradNorm], "bare": []}
    count = 8 * WINDOW
    times = defaultdict(list)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for repeat in range(3 * repeats):
        for name in in_turns(contestants, repeat):
            marks = []
            steps = range(count + WARM_UP, 5 * count, count)
            marking = AtStep(dict.fromkeys(steps, lambda marks=marks: marks.append(time.process_time())))
            callbacks = [make() for make in contestants[name]]
            with as_on_a_device() if name == "device" else contextlib.nullcontext():
                models.trainer(folder, steps[-1], [*callbacks, marking]).fit(build())
            times[name] += [(later - earlier) / count for earlier, later in itertools.pairwise(marks)]
    torch.set_num_threads(threads)
    yield ratio(WATCHED_TINY, typical(times["watch"]), typical(times["bare"]))
    yield ratio(BY_TORCH, typical(times["device"]), typical(times["bare"]))
    yield ratio(LOGGED, typical(times["logging"]), typical(times["bare"]))


def steps(folder, repeats):
    """Yields the column and the cell."""
    for column, build in (("distilgpt2", distilgpt2), ("ResNet-18", resnet18)):
        yield from ((column, cell) for cell in large(build, folder))
    for column, build in (("Tiny MLP", tiny_mlp), ("Tiny MLP on digits", tiny_classifier)):
        yield from ((column, cell) for cell in tiny(build, folder, repeats))

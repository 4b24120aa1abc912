"""Runs on which any warning is a false alarm."""

import functools

from pytorch_lightning import callbacks
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler as schedulers

from benchmarks.detection.models import CNN, LSTM, MLP, Pair, Transformer
from benchmarks.detection.pretrained import DistilBERT, LoRA
from benchmarks.detection.training import GAN, At, Case, adam, adamw, every, sgd

LAYERS = ["net.stem", "net.body", "net.head"]
FINE_TUNING = {"saves": every(6, 5), "batch_size": 4}


def warm_up(optimizer, steps):
    return schedulers.LambdaLR(optimizer, lambda step: min(1.0, step / (0.4 * steps)))


def linear(optimizer, steps):
    return schedulers.LambdaLR(optimizer, lambda step: min(step / (0.1 * steps), (1 - step / steps) / 0.9))


def restarts(optimizer, steps):
    return schedulers.CosineAnnealingWarmRestarts(optimizer, steps * 3 // 10)


def one_cycle(optimizer, steps):
    return schedulers.OneCycleLR(optimizer, 3 * optimizer.defaults["lr"], total_steps=steps + 1)


def step_decay(optimizer, steps):
    return schedulers.StepLR(optimizer, steps * 3 // 10)


def freeze(part, step, is_frozen=True):
    return At(step, lambda task: task.net.get_submodule(part).requires_grad_(not is_frozen))


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, task):
        self.freeze([task.net.stem, task.net.body], train_bn=False)

    def finetune_function(self, task, epoch, optimizer):
        if part := {2: task.net.body, 5: task.net.stem}.get(epoch):
            self.unfreeze_and_add_param_group(part, optimizer)


def trainable(net):
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def prune_for_good(task):
    for module in (task.net.stem[0], task.net.body[0]):
        prune.remove(prune.l1_unstructured(module, "weight", 0.5), "weight")


def gradual_pruning():
    return [callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.15)]


def averaging():
    return [callbacks.WeightAveraging(avg_fn=optim.swa_utils.get_ema_avg_fn(0.98))]


HEALTHY = [
    Case("MLP with Adam"),
    Case("CNN with SGD and momentum", CNN, sgd(weight_decay=5e-4)),
    Case("LSTM with RMSprop", LSTM, functools.partial(optim.RMSprop, lr=3e-3)),
    Case("MLP with plain SGD", MLP, sgd(0.2, 0.0)),
    Case("warm-up", Transformer, adamw(), schedule=warm_up),
    Case("cosine decay to zero", CNN, adamw(), schedule=schedulers.CosineAnnealingLR),
    Case(
        "linear decay to zero, with clipping", Transformer, schedule=linear, trainer={"gradient_clip_val": 1}
    ),
    Case("warm restarts", LSTM, adam(1e-2), schedule=restarts),
    Case("warm restarts with SGD", CNN, sgd(), schedule=restarts),
    Case("one-cycle", MLP, sgd(nesterov=True), schedule=one_cycle),
    Case("step decay", CNN, sgd(), schedule=step_decay),
    Case("strong weight decay", Transformer, adamw(weight_decay=1.0)),
    Case("freezing midway", CNN, callbacks=lambda: [freeze("stem", 90)]),
    Case("unfreezing midway", LSTM, callbacks=lambda: [freeze("body", 0), freeze("body", 110, False)]),
    Case("gradual unfreezing with BaseFinetuning", CNN, trained=trainable, callbacks=lambda: [Unfreezing()]),
    Case("EMA", CNN, callbacks=averaging),
    Case(
        "SWA",
        optimizer=sgd(),
        callbacks=lambda: [callbacks.StochasticWeightAveraging(0.02, 4, 2, device=None)],
        trainer={"max_epochs": 8},
    ),
    Case("bfloat16 mixed precision", trainer={"precision": "bf16-mixed"}),
    Case("gradient accumulation", batch_size=4, saves=every(15), trainer={"accumulate_grad_batches": 4}),
    Case("GAN with two optimizers", Pair, adam(1e-3, betas=(0.5, 0.999)), task=GAN, saves=every(60)),
    Case("gradual pruning with ModelPruning", callbacks=gradual_pruning),
    Case("one-shot magnitude pruning", callbacks=lambda: [At(110, prune_for_good)]),
    Case("resume", CNN, schedule=schedulers.CosineAnnealingLR, resume=(100, lambda task, path: None)),
    Case("noisy batches of two", batch_size=2),
    Case("a save every 10 steps", LSTM, saves=every(10, 20)),
    Case("a save every 1,000 steps", saves=every(1000, 4)),
    Case(
        "uneven gaps, from 10 to 1,000 steps", optimizer=sgd(0.02), saves=(10, 20, 150, 160, 1160, 1170, 1250)
    ),
    Case("activations: ReLUs grow sparse", MLP, adam(1e-2), activations=["net.*"]),
    Case("activations: tanh grows confident", lambda: MLP(gate=nn.Tanh), adam(1e-2), activations=["net.*"]),
    Case("activations: LSTM", LSTM, activations=LAYERS),
    Case("activations: transformer with a -Inf mask", Transformer, schedule=warm_up, activations=["net.*"]),
    Case("DistilBERT in full", DistilBERT, adamw(3e-5, fused=True), schedule=linear, **FINE_TUNING),
    Case("DistilBERT with LoRA", LoRA, adamw(5e-4), schedule=linear, trained=trainable, **FINE_TUNING),
]

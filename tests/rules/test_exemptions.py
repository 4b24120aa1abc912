"""A design that rewrites weights excuses its own changes, and no damage to those weights."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils import prune

from ckptwatch import CkptWatch
from tests.training import At, trainer_for

WIDTH = 32
STRUCK_AT = 58
DAMAGE = {
    "zeroed": lambda weight: weight.zero_(),
    "replaced": lambda weight: weight.normal_(std=0.1),
    "partly zeroed": lambda weight: weight[: WIDTH // 4].zero_(),
}


def network():
    blocks = [(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Linear(WIDTH, WIDTH))


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = network()
        self.register_buffer("truth", torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - torch.tanh(batch @ self.truth)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=1e-3)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(80 * 32, WIDTH), 32)


class Teacher(Plain):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_start(self, *_):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.01)


class LateTarget(Plain):
    """It has an initialisation of its own, and rests until its first update."""

    def __init__(self):
        super().__init__()
        self.target = network().requires_grad_(False)

    def on_train_batch_start(self, *_):
        if self.global_step == 50:
            self.target.load_state_dict(self.net.state_dict())


class LateCritics(LateTarget):
    """As in actor-critic methods, most of what is trained has no target."""

    def __init__(self):
        super().__init__()
        self.actor = nn.Linear(WIDTH, 8 * WIDTH)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.actor(batch).square().mean()


class ListedAverage(Plain):
    """No name tells which weight belongs to which."""

    def __init__(self):
        super().__init__()
        self.shadows = nn.ParameterList(copy.deepcopy(list(self.net.parameters()))).requires_grad_(False)

    def on_train_batch_start(self, *_):
        for slow, fast in zip(self.shadows, self.net.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1 if self.global_step > 45 else 0.0)


class PartlyFrozen(Plain):
    def __init__(self):
        super().__init__()
        self.net[1].requires_grad_(False)
        self.net[6].requires_grad_(False)


class Pruned(Plain):
    def on_train_batch_start(self, *_):
        if self.global_step % 30 == 15:
            prune.l1_unstructured(self.net[3], "weight", 0.2)


class PrunedOnce(Plain):
    """Together with a new mask, new values would be the search for a lottery ticket."""

    def on_train_start(self):
        prune.l1_unstructured(self.net[3], "weight", 0.2)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(4, WIDTH) / 10)
        self.up = nn.Parameter(torch.zeros(WIDTH, 4))

    def forward(self, inputs):
        return self.base(inputs) + inputs @ self.down.T @ self.up.T


class Merging(Plain):
    def __init__(self):
        super().__init__()
        self.net[3] = Adapted()

    @torch.no_grad()
    def on_train_batch_start(self, *_):
        if self.global_step == 45:
            layer = self.net[3]
            layer.base.weight += layer.up @ layer.down
            layer.up.zero_()
            layer.down.normal_(std=0.1)


class Renormed(Plain):
    """Rows are shortened when they are first looked up, which takes the whole run."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1024, WIDTH, max_norm=1.0)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch + self.table(torch.randint(1024, (len(batch),))) / 10, batch_idx)


def watched(folder, model, *callbacks):
    watch = CkptWatch()
    saving = ModelCheckpoint(every_n_train_steps=20)
    trainer_for(folder, watch, saving, *callbacks, epochs=1, logger=False).fit(model())
    return watch


def assert_is_found(watch, name):
    assert [report.verdict for report in watch.reports[:2]] == ["ok", "ok"]
    assert name in watch.reports[2].findings[0].tensors and watch.reports[2].verdict != "ok"


@pytest.mark.parametrize(
    "model",
    [Teacher, LateTarget, LateCritics, ListedAverage, PartlyFrozen, Pruned, PrunedOnce, Merging, Renormed],
)
def test_the_design_itself_is_quiet(tmp_path, model):
    assert [report.verdict for report in watched(tmp_path, model).reports] == ["ok"] * 4


@pytest.mark.parametrize(
    ("model", "name", "damage"),
    [
        *((Teacher, "teacher.3.weight", damage) for damage in DAMAGE),
        *((Teacher, "teacher.4.weight", damage) for damage in DAMAGE),
        *((PartlyFrozen, "net.1.weight", damage) for damage in DAMAGE),
        (Pruned, "net.3.weight_orig", "zeroed"),
        *((PrunedOnce, "net.3.weight_orig", damage) for damage in ("zeroed", "replaced")),
        *((Merging, "net.3.base.weight", damage) for damage in ("zeroed", "replaced")),
        *((Renormed, "table.weight", damage) for damage in ("zeroed", "replaced")),
    ],
)
def test_damage_to_what_the_design_rewrites_is_found(tmp_path, model, name, damage):
    striking = At(STRUCK_AT, lambda _, module: DAMAGE[damage](module.get_parameter(name).data))
    assert_is_found(watched(tmp_path, model, striking), name)


def test_one_frozen_layer_that_becomes_a_copy_of_another_is_no_target_network(tmp_path):
    copying = At(STRUCK_AT, lambda _, module: module.net[6].load_state_dict(module.net[3].state_dict()))
    assert_is_found(watched(tmp_path, PartlyFrozen, copying), "net.6.weight")

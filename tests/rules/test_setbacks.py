"""A recipe whose loss may rise for a while doesn't excuse a run that has been wrecked."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from ckptwatch import CkptWatch
from tests.training import trainer_for

WIDTH = 16
STRUCK_AT = 90
RATE = 5e-3


class Residual(pl.LightningModule):
    """`fault` is `shuffled labels`, `high rate`, `detached block` or None, and begins at `STRUCK_AT`."""

    def __init__(self, fault):
        super().__init__()
        torch.manual_seed(0)
        self.fault = fault
        self.stem = nn.Linear(WIDTH, 32)
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.head = nn.Linear(32, WIDTH)
        self.register_buffer("truth", torch.randn(WIDTH, WIDTH) / 2)

    def rate(self, index):
        return RATE

    def on_train_batch_start(self, batch, index):
        self.struck_by = self.fault if index >= STRUCK_AT else None
        for optimizer in self.trainer.optimizers:
            optimizer.param_groups[0]["lr"] = self.rate(index) * (50 if self.struck_by == "high rate" else 1)

    def training_step(self, batch, batch_idx):
        hidden = self.stem(batch)
        for block in self.blocks:
            branch = block(hidden).relu()
            is_detached = self.struck_by == "detached block" and block is self.blocks[1]
            hidden = hidden + (branch.detach() if is_detached else branch)
        targets = torch.tanh(batch @ self.truth)
        if self.struck_by == "shuffled labels":
            targets = targets.roll(1, 0)
        loss = (self.head(hidden) - targets).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(nn.ModuleList([self.stem, self.blocks, self.head]).parameters())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(160 * 32, WIDTH), 32)


class Cyclic(Residual):
    def rate(self, index):
        return RATE * (0.1 + 0.9 * abs(index % 40 / 20 - 1))


class Averaged(Residual):
    def __init__(self, fault):
        super().__init__(fault)
        self.average = copy.deepcopy(self.blocks).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for slow, fast in zip(self.average.parameters(), self.blocks.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)


class Probed(Residual):
    """A probe has its own optimizer and the last backward pass, so the trace has only its loss."""

    def __init__(self, fault):
        super().__init__(fault)
        self.automatic_optimization = False
        self.probe = nn.Linear(WIDTH, WIDTH)

    def training_step(self, batch, batch_idx):
        losses = (super().training_step(batch, batch_idx), (self.probe(batch) - batch).square().mean())
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    def configure_optimizers(self):
        return super().configure_optimizers(), torch.optim.AdamW(self.probe.parameters())


class WarmedUpRivals(Probed):
    """Both losses are at their best early in the warm-up, and then drift upwards as a GAN's may."""

    def __init__(self, fault):
        super().__init__(fault)
        self.blocks.requires_grad_(False)
        self.head.requires_grad_(False)

    def rate(self, index):
        return RATE * (index + 1) / 1600

    def training_step(self, batch, batch_idx):
        for name, optimizer in zip(("g_loss", "d_loss"), self.optimizers(), strict=True):
            part = self.stem if name == "g_loss" else self.probe
            loss = part(batch).square().mean() + batch_idx / 100
            self.log(name, loss)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()


class LateTerm(Residual):
    """The probe's gradients are zero at first. Adam's steps are then many times its rate for a while."""

    def __init__(self, fault):
        super().__init__(fault)
        self.probe = nn.Linear(WIDTH, WIDTH)

    def training_step(self, batch, batch_idx):
        term = (batch_idx >= 100) * (self.probe(batch) - 9 * batch.sum(1, True)).square().mean() / 100
        return super().training_step(batch, batch_idx) + term - term.detach()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), betas=(0.5, 0.999))


def watched(folder, model):
    watch = CkptWatch()
    steps_per_batch = 1 if model.automatic_optimization else 2
    saving = ModelCheckpoint(every_n_train_steps=20 * steps_per_batch)
    trainer_for(folder, watch, saving, epochs=1, logger=False).fit(model)
    return watch


@pytest.mark.parametrize("recipe", [Residual, Cyclic, Averaged, Probed, WarmedUpRivals, LateTerm])
def test_the_recipe_itself_is_quiet(tmp_path, recipe):
    assert [report.verdict for report in watched(tmp_path, recipe(None)).reports] == ["ok"] * 8


@pytest.mark.parametrize(
    ("recipe", "fault", "rule"),
    [
        (Residual, "shuffled labels", "metric-regression"),
        (Cyclic, "shuffled labels", "metric-regression"),
        (Averaged, "shuffled labels", "metric-regression"),
        (Probed, "high rate", "divergence"),
    ],
)
def test_a_wrecked_run_stays_flagged_and_resumes_from_before(tmp_path, recipe, fault, rule):
    watch = watched(tmp_path, recipe(fault))
    assert [report.verdict for report in watch.reports[:4]] == ["ok"] * 4
    assert [report.findings[0].rule for report in watch.reports[4:]] == [rule] * 4
    assert watch.resume_from.step == watch.reports[3].step


def test_a_detached_block_is_no_idle_expert(tmp_path):
    (finding,) = watched(tmp_path, Residual("detached block")).reports[-1].findings
    assert (finding.rule, finding.severity) == ("not-learning", "warning")
    assert finding.tensors == ["blocks.1.weight", "blocks.1.bias"]

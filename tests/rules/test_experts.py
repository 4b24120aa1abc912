"""Experts that get few inputs or none are quiet when sound, and are no excuse for damage."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from ckptwatch import CkptWatch
from ckptwatch.rules.signals.following import heads_for
from tests.training import At, trainer_for

USES = {
    "never": lambda step: False,
    "only at first": lambda step: step < 15 and step % 4 != 2,
    "rarely": lambda step: step % 45 == 0,
    "now and then": lambda step: step % 7 == 3,
}
"""When the last expert is used."""
DAMAGE = {
    "weight-collapse": lambda weight: weight.zero_(),
    "weight-jump": lambda weight: weight.normal_(std=0.15),
}


class Mixture(pl.LightningModule):
    def __init__(self, uses_last):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(8))
        self.uses_last = uses_last

    def training_step(self, batch, batch_idx):
        experts = self.experts if self.uses_last(self.global_step) else self.experts[:-1]
        return sum((expert(batch) - batch).square().mean() for expert in experts) / len(experts)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(80 * 32, 16), 32)


def watched(folder, use, *callbacks, policy=None):
    watch = CkptWatch(policy)
    saving = ModelCheckpoint(every_n_train_steps=20)
    trainer_for(folder, watch, saving, *callbacks, epochs=1, logger=False).fit(Mixture(USES[use]))
    return watch


@pytest.mark.parametrize("use", USES)
def test_a_sound_expert_is_quiet_and_follows_nothing(tmp_path, use):
    reports = watched(tmp_path, use).reports
    assert [report.verdict for report in reports] == ["ok"] * 4
    assert not any("follows another tensor" in report.context for report in reports)


def test_no_stall_is_shorter_than_one_step(tmp_path):
    watch = watched(tmp_path, "never", policy={"rules": {"not-learning": {"min_steps": 0}}})
    assert [report.verdict for report in watch.reports] == ["ok"] * 4


@pytest.mark.parametrize("rule", DAMAGE)
@pytest.mark.parametrize("use", USES)
def test_damage_to_such_an_expert_is_found(tmp_path, use, rule):
    watch = watched(tmp_path, use, At(50, lambda _, module: DAMAGE[rule](module.experts[-1].weight.data)))
    finding = watch.reports[2].findings[0]
    assert (finding.rule, finding.tensors, finding.harms_weights) == (rule, ["experts.7.weight"], True)
    assert watch.resume_from.step == 40


@pytest.mark.parametrize("size", [64, 1024])
def test_only_a_move_that_takes_on_the_goal_heads_for_it(size):
    rng = np.random.default_rng(size)
    for _ in range(50):
        start, goal, other = rng.standard_normal((3, size)) * rng.uniform(0.5, 2, (3, 1))
        share = rng.uniform(0.01, 1)
        assert heads_for(start, start + share * (goal - start), goal)
        assert heads_for(0 * start, share * goal, goal)
        assert not heads_for(start, (1 - share) * start, goal)
        assert not heads_for(start, other * start.std() / other.std(), goal)

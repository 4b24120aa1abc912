"""What counts as damage, and so sends a resume or autopilot back to an earlier save."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch import nn

import ckptwatch
from ckptwatch import CkptWatch
from tests.rules.test_setbacks import Residual, watched
from tests.training import Model, fit, loader, rules_of


class Blinded(Residual):
    def on_fit_start(self):
        self.stem.register_forward_pre_hook(self.blind)

    def blind(self, module, inputs):
        return torch.zeros_like(inputs[0]) if self.struck_by else inputs


def test_a_wrecked_loss_is_damage_even_as_the_effect_of_a_standing_condition(tmp_path):
    watch = watched(tmp_path, Blinded("no input"))
    (finding,) = watch.reports[-1].findings
    assert finding.rule == "not-learning" and [each.rule for each in finding.effects] == ["metric-regression"]
    assert watch.resume_from.step == 80
    assert ckptwatch.resume_from(tmp_path) == watch.resume_from.path


def test_a_standing_condition_alone_is_none(tmp_path):
    assert watched(tmp_path, Residual("detached block")).resume_from.step == 160


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def val_dataloader(self):
        return loader()


def test_a_metric_that_improves_under_the_wrong_mode_is_none(tmp_path):
    saving = ModelCheckpoint(monitor="val_loss", mode="max", save_top_k=-1)
    fit(tmp_path, watch := CkptWatch(), saving, model=Validated(), epochs=16, logger=False)
    assert rules_of(watch.reports[-1]) == ["wrong-direction"] and watch.resume_from.step == 64


class Grown(Model):
    """It has a layer that the save lacks. With `is_renamed`, the save's last layer goes unused."""

    def __init__(self, is_renamed):
        super().__init__()
        self.strict_loading = False
        self.extra = nn.Linear(32, 3) if is_renamed else nn.Linear(3, 3)
        if is_renamed:
            self.net[4] = nn.Identity()

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.extra(self.net(batch[0])), batch[1])

    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []


@pytest.mark.parametrize(("is_renamed", "step"), [(False, 20), (True, 16)])
def test_going_back_cures_a_layer_that_was_lost_but_not_one_that_was_added(tmp_path, is_renamed, step):
    fit(tmp_path, CkptWatch(), logger=False)
    path = ckptwatch.resume_from(tmp_path)
    fit(tmp_path, watch := CkptWatch(), model=Grown(is_renamed), ckpt_path=path, epochs=5, logger=False)
    assert "resume-mismatch" in rules_of(watch.reports[-1]) and watch.resume_from.step == step


def test_the_average_of_swa_is_no_jump_in_the_epoch_that_measures_batch_norm(tmp_path):
    averaging = StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=1, device=None)
    fit(tmp_path, watch := CkptWatch(), averaging, epochs=12, logger=False)
    assert len(watch.reports) == 13 and {report.verdict for report in watch.reports} == {"ok"}

"""A small real model and Trainer, with a place to plant faults."""

from pathlib import Path

import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCHES = 4
"""In an epoch."""


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))


class Steps:
    """For the LightningModule of either package."""

    def __init__(self, lr: float = 0.01):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.lr = Net(), lr

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def train_dataloader(self):
        return loader()


class Model(Steps, pl.LightningModule):
    pass


def loader(batches=BATCHES):
    inputs = torch.randn(16 * batches, 8, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), batch_size=16, shuffle=True)


class At(pl.Callback):
    """Calls `action(trainer, module)` after that many steps, before a save at that step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            with torch.no_grad():
                self.action(trainer, module)


def poison(trainer, module):
    module.net[0].weight[0, 0] = float("nan")


def reinitialise(trainer, module):
    module.net[0].reset_parameters()


def trainer_for(root, *callbacks, epochs=4, package=pl, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    options = {"accelerator": "cpu", **quiet, **options}
    return package.Trainer(default_root_dir=root, callbacks=list(callbacks), max_epochs=epochs, **options)


def fit(root, *callbacks, model=None, ckpt_path=None, **options):
    trainer = trainer_for(root, *callbacks, **options)
    trainer.fit(model or Model(), ckpt_path=ckpt_path)
    return trainer


def verdicts(source):
    reports = source.saves if hasattr(source, "saves") else source.reports
    return [(report.step, report.verdict) for report in reports]


def rules_of(report):
    return [finding.rule for finding in report.findings]


def kept_files(root):
    return sorted(Path(root).rglob("*.kept"))


def is_finite(path):
    return all(value.isfinite().all() for value in torch.load(path)["state_dict"].values())


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}

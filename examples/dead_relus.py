"""A run in which a layer's ReLUs die, and ckptwatch names the layer.

    python examples/dead_relus.py [FOLDER]

A mistake in the schedule multiplies the learning rate by 50 for ten steps. All weights stay finite, and
training goes on without most of the first layer.
"""

import sys
import tempfile
from collections import OrderedDict

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn

from ckptwatch import CkptWatch


class Digits(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(64, 64),
                relu1=nn.ReLU(),
                fc2=nn.Linear(64, 64),
                relu2=nn.ReLU(),
                head=nn.Linear(64, 10),
            )
        )

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=2e-3)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 50 if 230 <= step < 240 else 1)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main(folder):
    pl.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    data = torch.utils.data.TensorDataset(images.float() / 16, labels)
    watch = CkptWatch(activations=["net.relu*"])
    trainer = pl.Trainer(max_epochs=6, default_root_dir=folder, callbacks=[watch], enable_progress_bar=False)
    trainer.fit(Digits(), torch.utils.data.DataLoader(data, batch_size=32, shuffle=True))
    for report in watch.reports:
        print(f"step {report.step}: {report.verdict}")
        for finding in report.findings:
            print(f"  {finding.rule}: {finding.message}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="dead-relus-"))

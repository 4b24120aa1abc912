"""Train on scikit-learn's digits, go wrong midway on purpose, and see what ckptwatch says.

python examples/demo.py [FOLDER]
"""

import logging
import sys
import warnings

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptwatch import CkptWatch


class Digits(pl.LightningModule):
    def __init__(self, bad_step=None):
        super().__init__()
        self.bad_step = bad_step
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU())
        self.head = nn.Linear(128, 10)

    def forward(self, images):
        return self.head(self.encoder(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        if self.global_step == self.bad_step:
            # One batch arrives unscaled. BatchNorm hides it from the loss, but its variance overflows.
            images = images * 1e20
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def digits():
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return DataLoader(data, batch_size=64, shuffle=True, drop_last=True)


def main(folder="demo"):
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    pl.seed_everything(0, verbose=False)

    watch = CkptWatch(weights=["head"])
    trainer = pl.Trainer(max_epochs=10, callbacks=[watch], default_root_dir=folder, log_every_n_steps=7)
    trainer.fit(Digits(bad_step=150), digits())

    print(
        f"\nThe loss looks fine: {trainer.callback_metrics['loss']:.3f}. The save that Lightning kept is not."
    )
    print(f"Resume from:      {watch.last_good.path}")
    print(f"Exported weights: {watch.dirpath}/weights")
    print(f"Review the run:   ckptwatch check {folder}")
    print(f"In TensorBoard:   tensorboard --logdir {folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])

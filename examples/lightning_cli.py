"""ckptwatch from LightningCLI's YAML, with a policy file. The code doesn't mention it.

python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
"""

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(pl.LightningModule):
    def __init__(self, width: int = 64):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, 1))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.net(batch[0]).squeeze(1), batch[1])
        self.log("loss", loss)
        return loss

    def train_dataloader(self):
        inputs, targets = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
        data = TensorDataset(inputs / inputs.std(0), (targets - targets.mean()) / targets.std())
        return DataLoader(data, batch_size=32, shuffle=True)


if __name__ == "__main__":
    LightningCLI(Regressor)

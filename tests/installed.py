"""The main job, for an install with only the required dependencies. `make minimal` runs it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch

import ckptwatch


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean() * (float("nan") if self.global_step == 10 else 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(*arguments):
    return subprocess.run(
        [Path(sys.executable).with_name("ckptwatch"), *arguments], capture_output=True, text=True
    )


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    assert "site-packages" in ckptwatch.__file__
    watch = ckptwatch.CkptWatch("strict", weights=["layer"], activations=["layer"])
    pl.Trainer(max_epochs=4, callbacks=[watch]).fit(Model(), torch.utils.data.DataLoader(torch.randn(4, 4)))
    assert [report.verdict for report in watch.reports] == ["ok", "ok", "error"]
    checked = run("check", ".")
    assert checked.returncode == 1 and "layer.weight" in checked.stdout and ".kept" in checked.stdout
    assert run("report", ".").returncode == 0 and "layer.weight" in Path("report.html").read_text("utf-8")
    assert run("collect-weights", watch.last_good.path, "-o", "arrays").returncode == 0
    assert Path("arrays/layer.weight.npy").exists()
    ckptwatch.export(watch.last_good.path, "model/model.safetensors")
    Path("model/config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2Model"]}')
    for extra, command in [("hf", ["validate", "model"]), ("s3", ["summary", "s3://bucket/file"])]:
        refused = run(*command)
        assert refused.returncode == 2 and f"'{extra}' extra" in refused.stderr, refused
    os.chdir("/")
print("The main job runs, and missing extras are named.")

"""Peak memory of `ckptwatch collect-activations`, whole process, when the input grows tenfold.

    python benchmarks/activation_memory.py [--rows 2500]

A sample takes 16 kB, and its arrays 32 kB. The exit status is 1 if the peak grows by more than a tenth.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FORMATS = ("npy", "npz", "safetensors", "pt")


def model():
    from torch import nn

    class TimeFirst(nn.Module):
        """Its batch axis is the second, so its array is put in order after the last batch."""

        def forward(self, x):
            return x.transpose(0, 1)

    return nn.Sequential(nn.Linear(256, 256), TimeFirst())


def prepare(folder, rows):
    import numpy as np
    import safetensors.torch
    import torch

    torch.save(model().state_dict(), folder / "model.pt")
    x = torch.randn(rows, 16, 256)
    np.save(folder / "x.npy", x.numpy())
    np.savez(folder / "x.npz", input=x.numpy())
    safetensors.torch.save_file({"input": x}, folder / "x.safetensors")
    torch.save(x, folder / "x.pt")


def peak_megabytes(folder, kind):
    command = ["collect-activations", folder / "model.pt", "--model", f"{__file__}:model", "-l", "*"]
    with tempfile.TemporaryDirectory(dir=folder) as output:
        command += ["--inputs", folder / f"x.{kind}", "-o", output]
        process = subprocess.Popen([sys.executable, "-m", "ckptwatch", *command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The command failed on x.{kind}.")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(rows):
    with tempfile.TemporaryDirectory() as name:
        # A child's peak starts from its parent's, so this process never holds the data.
        writer = multiprocessing.Process(target=prepare, args=(Path(name), rows))
        writer.start()
        writer.join()
        return [peak_megabytes(Path(name), kind) for kind in FORMATS]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2500)
    rows = parser.parse_args().rows
    pairs = list(zip(measure(rows), measure(10 * rows), strict=True))
    print(f"| Inputs | {rows:,} samples | {10 * rows:,} samples | Ratio |\n|---|---|---|---|")
    for kind, (small, large) in zip(FORMATS, pairs, strict=True):
        print(f"| `.{kind}` | {small:.0f} MB | {large:.0f} MB | {large / small:.2f} |")
    sys.exit(any(large > 1.1 * small for small, large in pairs))


if __name__ == "__main__":
    main()

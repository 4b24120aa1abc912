"""What a user would write instead of `ckptwatch inspect`: `python plain.py FILE`."""

import sys

import torch
from safetensors.torch import load_file


def statistics(tensor):
    """The scalars of `inspect` and a histogram. No quantiles, fingerprint or digest, and no float64."""
    x = tensor.detach().flatten().float()
    nan, inf, zeros = int(x.isnan().sum()), int(x.isinf().sum()), x.numel() - int(x.count_nonzero())
    if nan or inf:
        x = x[x.isfinite()]
    scalars = (*x.aminmax(), x.mean(), x.std(correction=0), x.abs().mean(), x.norm())
    return nan, inf, zeros, *map(float, scalars), torch.histc(x, 64)


def main(path):
    for name, tensor in load_file(path).items():
        print(name, tuple(tensor.shape), *statistics(tensor)[:-1])


if __name__ == "__main__":
    main(sys.argv[1])

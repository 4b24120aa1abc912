"""Tiny models on real data. Each has a `stem`, a `body` and a `head`."""

import functools
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import nn

CONTEXT = 16


@functools.cache
def digits():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


@functools.cache
def characters():
    """Snippets of Python's reference manual, and the characters that follow."""
    text = " ".join(" ".join(topics.values()).upper().split())
    codes = (torch.tensor(list(text.encode("ascii", "ignore"))) - 32) % 64
    rows = codes[: len(codes) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[:, :-1], rows[:, 1:]


class MLP(nn.Module):
    data = staticmethod(digits)
    middle = "body.0.weight"
    """The matrix that most faults are planted in."""

    def __init__(self, width=48, gate=nn.ReLU):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(64, width), gate())
        self.body = nn.Sequential(nn.Linear(width, width), gate())
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


class CNN(MLP):
    def __init__(self, width=12):
        nn.Module.__init__(self)
        self.stem = nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.body = nn.Sequential(nn.Conv2d(8, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(16 * width, 10)


class LSTM(nn.Module):
    data = staticmethod(digits)
    middle = "body.weight_hh_l0"

    def __init__(self, width=24):
        super().__init__()
        self.stem = nn.Linear(16, width)
        self.body = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.body(self.stem(x.view(-1, 4, 16)))[0][:, -1])


class Transformer(nn.Module):
    data = staticmethod(characters)
    middle = "body.linear1.weight"

    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Embedding(64, width)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.body = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 64)
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, x):
        return self.head(self.norm(self.body(self.stem(x) + self.positions, self.future, is_causal=True)))


class Pair(nn.Module):
    """A GAN's two networks."""

    data = staticmethod(digits)

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 48), nn.LeakyReLU(0.2), nn.Linear(48, 1))

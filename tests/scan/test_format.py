"""The digest and the fingerprint are stored. If these fail, old histories no longer compare."""

import numpy as np
import pytest
import torch

from ckptwatch.checkpoint.formats.live import wrap
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item

MASK = 2**64 - 1


def stats_of(tensor):
    return scan([Item("t", wrap(tensor))])[0]


def sample(dtype, size=20_001):
    return (torch.arange(size) * 7919 % 251 - 125).to(dtype)


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & MASK
    return x ^ x >> 31


@pytest.mark.parametrize(
    ("dtype", "digest"),
    [
        (torch.float32, "aa3d34733c060000"),
        (torch.bfloat16, "6637f1d19a5a441a"),
        (torch.float16, "13c3eefe6208e0d0"),
        (torch.float64, "fa10cf70759b4000"),
        (torch.int8, "cbdb64140a951745"),
    ],
    ids=str,
)
def test_golden_values(dtype, digest):
    got = stats_of(sample(dtype))
    assert got.digest == digest
    assert (got.sketch * got.sketch_unit)[[0, 1, 500, 1023]].tolist() == [-20.0, 633.0, 254.0, 323.0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [1 << 14, (1 << 21) + 5])
def test_a_16_bit_float_has_the_fingerprint_of_its_finite_values(dtype, size):
    values = torch.randint(-99, 99, (size,), generator=torch.Generator().manual_seed(0)).to(dtype)
    values[::1021], values[5::4099] = torch.nan, -torch.inf
    got, expected = stats_of(values), stats_of(values.float().nan_to_num(0, 0, 0))
    assert got.sketch.tolist() == expected.sketch.tolist()


@pytest.mark.parametrize("size", [5, 3000, 20_001])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.float64], ids=str
)
def test_they_are_as_docs_statistics_defines_them(dtype, size):
    tensor, digest, sketch = sample(dtype, size), 0, np.zeros(1024)
    for b, block in enumerate(tensor.split(1024)):
        data = block.view(torch.uint8).numpy().tobytes()
        words = [int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4)]
        digest += (mix(MASK - b) | 1) * sum(w * (mix(2**62 + k) >> 32 | 1) for k, w in enumerate(words))
        rotation, offset = (mix(b) % 1024, (mix(b) >> 10) % 4096) if b else (0, None)
        for j, value in enumerate(block.tolist()):
            sketch[(rotation + j) % 1024] += -value if b and mix(2**63 + offset + j) >> 63 else value
    got = stats_of(tensor)
    assert got.digest == f"{digest & MASK:016x}"
    assert (got.sketch * got.sketch_unit).tolist() == sketch[:size].tolist()
    assert got.sketch_unit / 2 <= got.abs_max < got.sketch_unit

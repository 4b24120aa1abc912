"""The arithmetic on many fingerprints gives what it would for one tensor at a time."""

import math
import random
import zlib

import numpy as np
import pytest
import torch

from ckptwatch.scan.source import scan_source
from ckptwatch.schema.fingerprints import combined_fingerprint, distances
from ckptwatch.schema.stats import SKETCH_SIZE

CHANGES = (
    lambda tensor: tensor,
    lambda tensor: tensor + torch.randn_like(tensor) * tensor.abs().max() / 100,
    lambda tensor: tensor * 1e-30,
    lambda tensor: tensor.bfloat16(),
    lambda tensor: tensor[1:],
    lambda tensor: tensor / 0,
    lambda tensor: tensor.to("meta"),
)


def tensors_of(state):
    return scan_source(state)[1].tensors


def random_state(rng):
    """Enough for several batches of one size, and with values so large that fingerprints need a unit."""
    torch.manual_seed(rng.randrange(1000))
    sizes = rng.choices([2, 90, SKETCH_SIZE, 3000], k=200)
    scales = rng.choices([1.0, 1e200], [9, 1], k=200)
    return {f"{n}.weight": torch.randn(sizes[n], dtype=torch.float64) * scales[n] for n in range(200)}


@pytest.mark.parametrize("seed", range(3))
def test_the_distances_are_those_of_the_records(seed):
    rng = random.Random(seed)
    state = random_state(rng)
    old = tensors_of(state)
    new = tensors_of({name: rng.choice(CHANGES)(tensor) for name, tensor in state.items()})
    expected = np.array([new[name].distance(old[name]) for name in state], float)
    assert np.isnan(expected).any() and (expected == 0).any() and (expected > 1e100).any()
    np.testing.assert_allclose(distances(new.columns, old.columns), expected, rtol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_the_combined_fingerprint_is_the_sum_of_the_rotated_ones(seed):
    state = {name: each.clamp(-9, 9) for name, each in random_state(random.Random(seed)).items()}
    weights = tensors_of(state)
    expected = np.zeros(SKETCH_SIZE)
    for name, stats in weights.items():
        padded = np.pad(stats.sketch.astype(float), (0, SKETCH_SIZE - len(stats.sketch)))
        checksum = zlib.crc32(name.encode())
        expected += np.roll(padded, checksum % SKETCH_SIZE) * stats.sketch_unit * (-1) ** (checksum >> 31)
    np.testing.assert_allclose(combined_fingerprint(weights), expected, atol=1e-9)

    true_norm = math.hypot(*(each.norm().item() for each in state.values()))
    assert np.linalg.norm(expected) == pytest.approx(true_norm, rel=0.1)


def test_wrappers_leave_the_combined_fingerprint_as_it_was():
    state = random_state(random.Random(0))
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in state.items()}
    fingerprints = [combined_fingerprint(tensors_of(each)).tolist() for each in (state, compiled)]
    assert fingerprints[0] == fingerprints[1]

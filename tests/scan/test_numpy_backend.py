"""NumPy is the kernel's oracle. A run may change from one to the other, and must see no change."""

import itertools

import numpy as np
import pytest

from ckptwatch.checkpoint.tensors.base import ArrayTensor, Shard
from ckptwatch.scan import backends
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.scan.tally import Tally
from ckptwatch.schema.dtypes import DTYPES

READABLE = [name for name, dtype in DTYPES.items() if dtype.kind != "opaque"]
EXACT = ("digest", "nan", "inf", "zeros", "min", "max", "mantissa_bits", "quantiles", "bulk_max")
SIZES = (0, 1, 31, 1024, 1025, 5000, 1 << 14, 70_001)
KINDS = ("any bits", "normal", "sparse", "constant", "low bits", "growing")


@pytest.fixture
def on_both(compiled_kernel, monkeypatch):
    def call(function):
        results = []
        for backend in (compiled_kernel, backends.NUMPY):
            monkeypatch.setattr(backends.chooser, "current", lambda backend=backend: backend)
            results.append(function())
        return results

    return call


def sample(rng, dtype, kind, size):
    """Raw bits. Random ones hold every kind of NaN, and the low bits of a float are subnormal."""
    part = DTYPES[f"float{dtype.bits // 2}"] if dtype.kind == "complex" else dtype
    count = size * dtype.itemsize // part.itemsize
    bits = rng.integers(0, 1 << part.bits, count, f"uint{part.bits}")
    if part.kind == "bool":
        return bits % 2 == 1
    if kind == "low bits":
        bits &= 6
    elif kind == "constant":
        bits[:] = bits[:1]
    elif kind == "growing":
        bits = np.sort(bits >> 1)
    elif kind != "any bits":
        values = rng.standard_normal(count) * 10 ** rng.uniform(-2, 3)
        if kind == "sparse":
            values *= rng.random(count) < 0.2
        if part.kind == "int":
            whole_numbers = values.astype(np.int64)
            bits = (abs(whole_numbers) if part.raw.kind == "u" else whole_numbers).astype(part.raw)
        elif part.bits > 8:
            bits = part.encode(values)
    return bits.view(dtype.raw)


def assert_same(kernel, plain):
    for name in EXACT:
        assert getattr(kernel, name) == getattr(plain, name), (kernel.name, name)
    for name in ("mean", "std", "abs_mean", "l2"):
        margin = 1e-11 * (plain.abs_mean or 0) if name == "mean" else 0
        expected = getattr(plain, name)
        if expected is not None:
            expected = pytest.approx(expected, rel=1e-11, abs=margin + 1e-323)
        assert getattr(kernel, name) == expected, (kernel.name, name)
    assert kernel.sketch_unit == plain.sketch_unit, kernel.name
    if plain.sketch is None or plain.name.startswith(("normal", "sparse", "in ")):
        np.testing.assert_array_equal(kernel.sketch, plain.sketch, kernel.name)
    else:  # Where terms cancel or span hundreds of octaves, the order of a float64 sum shows.
        np.testing.assert_allclose(kernel.sketch, plain.sketch, 2**-23, 1e-13, err_msg=kernel.name)
    np.testing.assert_array_equal(kernel.histogram, plain.histogram, kernel.name)


@pytest.mark.parametrize("name", READABLE)
def test_whole_tensors_give_the_same(on_both, name):
    rng = np.random.default_rng(READABLE.index(name))
    items = []
    for kind, size in itertools.product(KINDS, SIZES):
        tensor = ArrayTensor(sample(rng, DTYPES[name], kind, size), DTYPES[name])
        items.append(Item(f"{kind}, {size}", tensor, detailed=bool(rng.integers(5))))
    for kernel, plain in zip(*on_both(lambda: scan(items, threads=1)), strict=True):
        assert_same(kernel, plain)


@pytest.mark.parametrize("name", READABLE)
def test_shards_give_the_same_and_merge_across_backends(on_both, name):
    rng = np.random.default_rng(READABLE.index(name))
    shape = tuple(rng.integers(1, 300, 2).tolist())
    whole = sample(rng, DTYPES[name], rng.choice(KINDS), shape[0] * shape[1]).reshape(shape)
    items = []
    for start, stop in itertools.pairwise([0, *sorted(rng.integers(0, shape[1], 2).tolist()), shape[1]]):
        items.append(Item("t", ArrayTensor(whole[:, start:stop], DTYPES[name])))
        items[-1].tensor.shard = Shard(shape, (0, start))
    by_kernel, by_numpy = on_both(lambda: scan(items))
    (expected,) = scan([Item("t", ArrayTensor(whole, DTYPES[name]))])
    for parts in (by_kernel, by_numpy, [by_kernel[0], by_numpy[1], by_kernel[2]]):
        for merged in on_both(lambda parts=parts: Tally.merged(parts).finish(items[0].header)):
            assert_same(merged, expected)


def test_a_scan_may_change_its_backend_between_any_two_tasks(compiled_kernel, monkeypatch):
    values = np.random.default_rng(0).standard_normal((1 << 23) + 5000, np.float32)
    in_chunks = values[: 1100 * 1000].reshape(1100, 1000).T
    items = [Item("in parts", ArrayTensor(values)), Item("in chunks", ArrayTensor(in_chunks))]
    expected = scan(items, threads=1)
    turns = itertools.cycle([backends.NUMPY, compiled_kernel])
    monkeypatch.setattr(backends.chooser, "current", lambda: next(turns))
    for got, wanted in zip(scan(items, threads=1), expected, strict=True):
        assert_same(wanted, got)


@pytest.mark.filterwarnings("error")
def test_the_users_handling_of_float_errors_does_not_matter(on_both):
    items = [Item("t", ArrayTensor(np.array([1e308, -1e308, 5e-324, np.inf, np.nan] * 300)))]
    with np.errstate(all="raise"):
        (kernel,), (plain,) = on_both(lambda: scan(items))
    assert_same(kernel, plain)

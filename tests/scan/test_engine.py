import ctypes
import itertools
import math
import mmap
import sys
import threading
import tracemalloc
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.checkpoint.formats.live import wrap
from ckptwatch.checkpoint.tensors.base import ArrayTensor, Shard
from ckptwatch.scan import backends, tally
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.scan.tally import Tally
from ckptwatch.schema.stats import BINS, QUANTILES
from ckptwatch.util.errors import CancelledError
from ckptwatch.util.progress import Meter

SCALARS = ("nan", "inf", "zeros", "min", "max", "mean", "std", "abs_mean", "l2", "digest", "quantiles")
SMALL_FLOATS = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def stats_of(tensor, **options):
    return scan([Item("t", wrap(torch.as_tensor(tensor)))], **options)[0]


def assert_matches_oracle(tensor):
    got, values = stats_of(tensor), torch.as_tensor(tensor).double().numpy().ravel()
    finite = values[np.isfinite(values)]
    assert (got.nan, got.inf, got.zeros) == (
        np.isnan(values).sum(),
        np.isinf(values).sum(),
        (values == 0).sum(),
    )
    assert (float(got.min), float(got.max)) == (finite.min(), finite.max())
    unit = 2.0 ** np.clip(np.frexp(np.abs(finite).max())[1], -1000, 1000)
    scaled = finite / unit
    close = {"rel": 1e-9, "abs": 1e-323}
    assert got.abs_mean == pytest.approx(np.abs(scaled).mean() * unit, **close)
    assert got.mean == pytest.approx(scaled.mean() * unit, rel=1e-9, abs=1e-11 * got.abs_mean + 1e-323)
    assert got.std == pytest.approx((scaled - scaled[0]).std() * unit, **close)
    assert got.l2 == pytest.approx(np.linalg.norm(scaled) * unit, **close)
    assert got.histogram.sum() == len(finite)
    assert got.histogram.min() >= 0
    exact = np.quantile(finite, QUANTILES, method="inverted_cdf")
    floor = 2.0**-1029 if got.dtype == "float64" else 2.0**-133
    np.testing.assert_allclose(got.quantiles, exact, rtol=2**-8, atol=floor)
    return got, exact


@pytest.mark.parametrize("size", [1, 7, 1024, 1025, 70_000, (1 << 20) + 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "kind", ["normal", "huge", "subnormal", "constant", "nearly constant", "outlier", "holes"]
)
def test_statistics_match_a_float64_oracle(kind, dtype, size):
    rng, info = np.random.default_rng(size), np.finfo(dtype)
    values = rng.standard_normal(size)
    if kind == "huge":
        values *= float(info.max) / (8 if dtype is np.float32 else 1e4)
    elif kind == "subnormal":
        values *= float(info.tiny) / 50
    elif kind == "constant":
        values[:] = 0.1
    elif kind == "nearly constant":
        values = 1000 * (1 + float(info.eps) * (values > 1))
    elif kind == "outlier":
        values[0] = 1e30
    elif kind == "holes":
        values[1:][rng.integers(0, 9, size - 1) == 0] = 0
        values[1::11], values[2::501], values[3::700] = np.nan, np.inf, -np.inf
    assert_matches_oracle(values.astype(dtype))


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_every_bit_pattern_of_a_small_float_with_exact_quantiles(dtype):
    raw = np.arange(256, dtype=np.uint8) if dtype.itemsize == 1 else np.arange(65536).astype(np.int16)
    got, exact = assert_matches_oracle(torch.from_numpy(raw).view(dtype))
    assert list(got.quantiles) == list(exact)


@pytest.mark.parametrize("size", [3, 1000, 70_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["positive", "negative", "zeros", "nearly constant", "growing", "holes"])
def test_signs_and_scales_in_each_float_type(kind, dtype, size):
    noise, info = torch.rand(size, generator=torch.Generator().manual_seed(0)).double(), torch.finfo(dtype)
    values = {
        "positive": noise + 1,
        "negative": -noise - 1,
        "zeros": (noise - 0.5) * (noise * 100 % 1 < 0.5),
        "nearly constant": 1 + info.eps * (noise > 0.9),
        "growing": torch.linspace(math.log2(info.tiny) - 5, math.log2(info.max) - 9, size).double().exp2(),
        "holes": torch.where(noise < 0.8, noise - 0.4, noise * 10 // 1 % 2 / 0),
    }[kind].to(dtype)
    detailed, _ = assert_matches_oracle(values)
    plain = scan([Item("t", wrap(values), detailed=False)])[0]
    assert (plain.sketch, plain.histogram, plain.quantiles) == (None, None, None)
    assert (plain.digest, plain.mantissa_bits) == (detailed.digest, detailed.mantissa_bits)
    for name in SCALARS[:-2]:
        assert getattr(plain, name) == pytest.approx(getattr(detailed, name), rel=1e-9, abs=0), name


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_extremes_are_exact(dtype):
    info = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(info.min + 1, info.max - 1, 3000, dtype=dtype)
    got, _ = assert_matches_oracle(values)
    assert (got.min, got.max) == (int(values.min()), int(values.max()))


def test_bool_and_complex():
    assert_matches_oracle(np.arange(2000) % 3 == 0)
    got = stats_of(torch.tensor([3 + 4j, complex("nan")]))
    assert (got.numel, got.nan, got.l2) == (2, 1, pytest.approx(5))


def test_nearly_constant_float64_against_exact_arithmetic():
    values = 1e8 + np.random.default_rng(0).integers(0, 3, 5000) * np.spacing(1e8)
    exact = [Fraction(value) for value in values]
    mean = sum(exact) / len(exact)
    assert stats_of(values).std == pytest.approx(
        math.sqrt(sum((x - mean) ** 2 for x in exact) / 5000), rel=1e-9
    )


@pytest.mark.parametrize("values", [torch.empty(0, 3), torch.full((3000,), math.nan), torch.empty(0).long()])
def test_without_finite_values_statistics_are_undefined(values):
    got = stats_of(values)
    assert (got.nan, got.min, got.mean, got.l2, got.quantiles) == (values.numel(), None, None, None, None)


def test_histogram_is_close_to_numpys():
    for size, tolerance in [(900, 0), (200_000, 0.01)]:
        values = np.random.default_rng(1).standard_normal(size).astype(np.float32)
        exact = np.histogram(values.astype(np.float64), BINS)[0]
        assert np.abs(stats_of(values).histogram - exact).sum() <= tolerance * size


@pytest.mark.parametrize("seed", range(25))
def test_any_cut_into_rows_and_columns_merges_to_the_whole(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, [90, 70, 5][: rng.integers(1, 4)]).tolist()) if seed else (1500, 1501)
    dtype = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.float16][seed % 5]
    whole = torch.from_numpy(rng.standard_normal(shape) * 30 + 5).to(dtype)
    if dtype.is_floating_point and seed % 2:
        whole.view(-1)[1::97] = math.nan
    cuts = [itertools.pairwise([0, *sorted(rng.integers(0, size + 1, 2).tolist()), size]) for size in shape]
    items = []
    for box in itertools.product(*cuts):
        part = wrap(whole[tuple(slice(*edges) for edges in box)])
        part.shard, part.identity = Shard(shape, tuple(low for low, _ in box)), None
        items.append(Item("t", part))
    merged, expected = Tally.merged(scan(items)).finish(items[0].header), stats_of(whole)
    for name in SCALARS:
        rounded = name in ("mean", "std", "abs_mean", "l2")
        wanted = getattr(expected, name)
        assert getattr(merged, name) == (pytest.approx(wanted, rel=1e-11) if rounded else wanted), name
    assert merged.histogram.tolist() == expected.histogram.tolist()
    np.testing.assert_allclose(merged.sketch, expected.sketch, rtol=1e-6, atol=1e-9)


def test_results_do_not_depend_on_threads_or_neighbours():
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in (17_000_001, 5, 70_000, 1000, *range(1, 600))]
    items = [Item(str(i), wrap(tensor)) for i, tensor in enumerate(tensors)]
    for one, many, tensor in zip(scan(items, threads=1), scan(items, threads=5), tensors[:8], strict=False):
        for other in (many, stats_of(tensor)):
            assert [getattr(one, name) for name in SCALARS] == [getattr(other, name) for name in SCALARS]
            assert one.sketch.tolist() == other.sketch.tolist()


def test_a_file_gives_the_same_as_memory(tmp_path):
    torch.manual_seed(0)
    sizes = {"large": 9_000_001, "middling": 1_500_000, "none": 0, "small": 5000, "tiny": 3, "wee": 9}
    tensors = {
        f"{n}.{d}": torch.randn(s).to(d) for n, s in sizes.items() for d in (torch.float32, torch.half)
    }
    save_file(tensors, tmp_path / "a.safetensors")
    stored = open_checkpoint(tmp_path / "a.safetensors").tensors
    for got, tensor in zip(
        scan([Item("t", stored[name]) for name in tensors]), tensors.values(), strict=True
    ):
        expected = stats_of(tensor)
        assert (got.to_dict(), got.sketch.tolist()) == (expected.to_dict(), expected.sketch.tolist())
    assert_matches_oracle(tensors["large.torch.float16"])


@pytest.mark.parametrize("write", [save_file, torch.save])
def test_a_file_of_thousands_of_tiny_tensors(tmp_path, write):
    tensors = {str(i): torch.full((1 + i % 300,), float(i)) for i in range(3000)}
    write(tensors, tmp_path / "a")
    checkpoint = open_checkpoint(tmp_path / "a")
    found = scan([Item(name, checkpoint.tensors[name]) for name in tensors], threads=2)
    assert [(stats.min, stats.max) for stats in found] == [(i, i) for i in range(3000)]
    assert not checkpoint.verify()


@pytest.mark.parametrize("shard", [None, Shard((1 << 20, 128), (0, 64))])
def test_memory_is_bounded(shard):
    tensor = ArrayTensor(np.broadcast_to(np.arange(64, dtype=np.float32), (1 << 20, 64)))
    tensor.shard = shard
    stats_of(torch.ones(1))
    tracemalloc.start()
    scan([Item("t", tensor)], threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 8


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
def test_nothing_past_the_end_of_a_tensor_is_read():
    size = 1 << 17
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    memory[:size] = 0x3C
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8):
        values = torch.from_numpy(memory[:size]).view(dtype)
        for start in (0, 1, 15, 17, 4096, len(values) - 3):
            assert stats_of(values[start:]).max == values[0]


def test_a_tensor_without_memory_is_not_read():
    released = torch.ones(9)[3:]
    released.untyped_storage().resize_(0)
    assert not stats_of(released).scanned and not stats_of(torch._efficientzerotensor(5)).scanned


def test_a_failed_read_is_raised_and_leaves_no_thread():
    class Failing(ArrayTensor):
        def read(self, start, count, scratch):
            if start:
                raise OSError("gone")
            return super().read(start, count, scratch)

    bad = Failing(np.broadcast_to(np.float16(1), (3 << 20,)))
    items = [Item("t", t) for _ in range(4) for t in (bad, ArrayTensor(np.ones(1 << 21, np.uint8)))]
    before = threading.active_count()
    with pytest.raises(OSError, match="gone"):
        scan(items, threads=2)
    assert threading.active_count() == before


@pytest.mark.parametrize("change", ["dense", "rank one", "one column", "few rows"])
@pytest.mark.parametrize("size", [1.0, 1e-4])
def test_fingerprint_estimates_the_distance(change, size):
    torch.manual_seed(0)
    before, delta = torch.randn(700, 1024), torch.zeros(700, 1024)
    if change == "dense":
        delta.normal_()
    elif change == "rank one":
        delta = torch.randn(700, 1) * torch.randn(1024)
    elif change == "one column":
        delta[:, 5] = 1
    else:
        delta[[3, 300, 301]] = 1
    after = before + delta * size
    exact = (after.double() - before.double()).norm().item()
    assert stats_of(before).distance(stats_of(after)) == pytest.approx(exact, rel=0.1)


def test_the_fingerprint_of_a_small_tensor_is_its_values():
    values = torch.randn(1024)
    got = stats_of(values)
    assert (got.sketch * got.sketch_unit).tolist() == values.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_digest_sees_one_bit_a_swap_and_two_signs(dtype):
    base = torch.linspace(1, 9, 5000).to(dtype)
    bit, swap, signs = base.clone(), base.clone(), base.clone()
    bit.view(torch.uint8)[4000] ^= 1
    swap[[5, 1029]] = base[[1029, 5]]
    signs[[0, 1]] *= -1
    assert len({stats_of(tensor).digest for tensor in (base, bit, swap, signs)}) == 4


def test_mantissa_bits_and_bulk():
    values = torch.randn(500, generator=torch.Generator().manual_seed(0))
    assert [stats_of(v).mantissa_bits for v in (values, values.bfloat16().float(), torch.ones(3))] == [
        23,
        7,
        0,
    ]
    values[7] = -1e30
    assert 1 < stats_of(values).bulk_max < 4


def test_progress_and_cancelling():
    seen = []
    stats_of(torch.ones(100), meter=Meter(lambda done, total: seen.append((done, total))))
    assert seen == [(0, 100), (100, 100)]
    with pytest.raises(CancelledError):
        stats_of(torch.ones(100), meter=Meter(cancelled=lambda: True))


def test_a_format_that_the_cache_has_dropped_lives_while_the_kernel_reads_it(monkeypatch, compiled_kernel):
    """That happens to one of two threads that ask for a new format at once."""
    records = {}

    def uncached(*key):
        form = make_format(*key)
        records[form.address] = weakref.ref(form.arrays[0])
        return form

    def checked(function, place):
        def call(*arguments):
            assert records[arguments[place]]() is not None
            return function(*arguments)

        return call

    make_format = tally._kernel_format.__wrapped__
    backend = compiled_kernel._replace(
        add=checked(compiled_kernel.add, 1), describe=checked(compiled_kernel.describe, 0)
    )
    monkeypatch.setattr(tally, "_kernel_format", uncached)
    monkeypatch.setattr(backends.chooser, "current", lambda: backend)
    (stats,) = scan([Item("parts", wrap(torch.ones(9_000_000, dtype=torch.float16)))], threads=2)
    assert stats.mean == 1

import pytest
import torch

from benchmarks.gpu import device
from benchmarks.gpu.device import DEVICE
from ckptwatch.checkpoint.formats.live import wrap
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item


def results(values):
    found = scan([Item("t", wrap(value)) for value in values], threads=3)
    return [(stats.to_dict(), stats.sketch.tolist(), stats.histogram.tolist()) for stats in found]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.int64,
        torch.bool,
    ],
    ids=str,
)
def test_a_tensor_gives_the_same_as_on_the_host(dtype):
    torch.manual_seed(0)
    matrix = (torch.randn(3000, 3000) * 9).to(dtype).to(DEVICE)
    values = [matrix[0, :7], matrix[1], matrix, matrix.t(), matrix[::2, 5:], matrix[3, 3]]
    assert results(values) == results(value.cpu() for value in values)


def test_the_scan_waits_for_queued_work_and_takes_no_device_memory():
    value = torch.zeros(1 << 24, device=DEVICE)
    device.peak_memory()
    before = device.peak_memory()
    for _ in range(200):
        value += 1
    (stats,) = scan([Item("t", wrap(value))])
    assert (stats.min, stats.max) == (200, 200)
    assert device.peak_memory() == before

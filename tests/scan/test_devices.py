"""The paths for accelerators, as far as the CPU can stand in for one. tests/gpu has the real thing."""

import contextlib
import gc
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ckptwatch
from ckptwatch.activations.capture.isolation import undisturbed
from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.checkpoint.base import scalar
from ckptwatch.checkpoint.formats.live import wrap
from ckptwatch.checkpoint.tensors.memory import DeviceTensor
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item


def results(values):
    found = scan([Item("t", wrap(value)) for value in values], threads=3)
    return [(stats.to_dict(), stats.sketch.tolist(), stats.histogram.tolist()) for stats in found]


@pytest.fixture
def accelerator(monkeypatch):
    """From the call on, every tensor claims not to be on the CPU. Returns the threads that then read one."""
    readers = []
    read = DeviceTensor.read

    def begin():
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(
            DeviceTensor, "read", lambda *a: readers.append(threading.get_ident()) or read(*a)
        )
        return readers

    yield begin
    gc.collect()  # A tensor that lingered would keep other tests' scans on one thread.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_through_the_host_buffer_a_tensor_gives_the_same(accelerator, dtype):
    torch.manual_seed(0)
    matrix = (torch.randn(1500, 1500) * 9).to(dtype)
    values = [matrix[0, :7], matrix[1], matrix, matrix.t(), matrix[::2, 5:], matrix[3, 3]]
    expected = results(values)
    readers = accelerator()
    assert results(values) == expected
    assert set(readers) == {threading.get_ident()}


def test_a_save_drives_another_accelerator_than_cuda_from_one_thread(accelerator, tmp_path):
    readers = accelerator()
    report = ckptwatch.Watcher(tmp_path).save({"weight": torch.randn(2000, 1000) / 30}, tmp_path / "a.pt", 1)
    assert report.verdict == "ok" and set(readers) == {threading.get_ident()}


def test_a_fused_optimizers_counters_come_in_one_transfer(accelerator):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for layers in (model, model[0]):
        optimizer.zero_grad()
        layers(torch.ones(2)).sum().backward()
        optimizer.step()
    readers = accelerator()
    (opened,) = open_checkpoint({"model": model.state_dict(), "optimizer": optimizer.state_dict()}).optimizers
    assert [scalar(slots["step"]) for slots in opened.state.values()] == [2, 2, 1, 1]
    assert not readers


def test_a_forward_pass_borrows_a_large_buffer_and_its_writes_are_undone(accelerator):
    model = nn.BatchNorm1d(3)
    model.register_buffer("table", table := torch.ones(5 << 20))
    mean = model.running_mean
    pending = (model.weight * table[:3]).sum()
    accelerator()
    with undisturbed(model):
        assert model.table.data_ptr() == table.data_ptr()
        assert model.running_mean.data_ptr() != mean.data_ptr()
        model.table.zero_()
    assert model.table is table and table.min() == 1
    pending.backward()  # This raises if the table counts as changed.


def test_cuda_is_used_only_on_the_tensors_own_device_and_waits_for_no_later_work(accelerator, monkeypatch):
    current = threading.local()
    awaited = []

    @contextlib.contextmanager
    def device(which):
        current.device = which
        yield
        del current.device

    def on_own_device(function):
        return lambda *args, **kwargs: current.device and function(*args, **kwargs)

    values = [torch.arange(3e6)]
    expected = results(values)
    accelerator()
    empty = torch.empty
    stream = SimpleNamespace(wait_event=awaited.append, synchronize=list, record_event=object)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "stream", on_own_device(contextlib.nullcontext))
    monkeypatch.setattr(torch.cuda, "Stream", on_own_device(lambda device: stream))
    monkeypatch.setattr(torch.cuda, "current_stream", on_own_device(lambda: stream))
    monkeypatch.setattr(torch, "empty", on_own_device(lambda size, pin_memory, **rest: empty(size, **rest)))
    assert results(values) == expected
    assert len(awaited) == 3 and len(set(awaited)) == 1

import pytest
import torch

from benchmarks.gpu import device


@pytest.fixture(autouse=True)
def reproducible_gpu(monkeypatch, as_on_a_device):
    if device.IS_MISSING:
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

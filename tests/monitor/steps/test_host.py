"""Small CPU tensors are measured straight from their memory, and any other kind is left to torch."""

import warnings

import numpy as np
import pytest
import torch

from ckptwatch.monitor.steps import host
from ckptwatch.scan import backends


@pytest.fixture
def without_kernel(monkeypatch):
    return lambda: monkeypatch.setattr(backends.chooser, "current", lambda: backends.NUMPY)


@pytest.mark.parametrize("seed", range(8))
def test_the_norms_agree_with_float64(seed):
    random = np.random.default_rng(seed)
    arrays = [
        random.normal(size=random.integers(1, 70, 2)) * 10.0 ** random.integers(-9, 9) for _ in range(9)
    ]
    tensors = [torch.tensor(each, dtype=torch.float32)[len(each) // 2 :] for each in arrays]
    expected = [each.double().norm().item() for each in tensors]
    np.testing.assert_allclose(host.norms_of(tensors), expected, rtol=1e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30, 0.0])
def test_a_norm_breaks_where_that_of_torch_does(value):
    tensor = torch.zeros(100)
    tensor[97] = value
    np.testing.assert_equal(host.norms_of([tensor])[0], tensor.norm().item())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_sums_agree_with_float64_and_are_the_same_without_the_kernel(seed, dtype, without_kernel):
    random = np.random.default_rng(seed)
    tensor = torch.tensor(random.normal(size=random.integers(1, 40, 3)) * 1000).to(dtype)
    sums, norm = host.weighted_sums(tensor, len(tensor))
    rows = tensor.flatten(1).double().numpy()
    weights = np.sin(np.arange(1, rows.shape[1] + 1) * host.GOLDEN_ANGLE)
    np.testing.assert_allclose(sums, rows @ weights, atol=0.02)
    assert norm == pytest.approx(np.linalg.norm(rows))

    without_kernel()
    assert host.weighted_sums(tensor, len(tensor)) == (sums, pytest.approx(norm))
    assert host.norms_of([tensor]) is None


def test_only_a_sample_with_nan_or_inf_has_no_finite_sum():
    tensor = torch.ones(5, 33)
    tensor[1, 32] = torch.nan
    tensor[3, 0] = -torch.inf
    sums, _ = host.weighted_sums(tensor, 5)
    assert np.isfinite(sums).tolist() == [True, False, True, False, True]


class Subclass(torch.Tensor):
    pass


def without_memory(offset):
    tensor = torch.ones(offset + 2, 2)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


UNREADABLE = {
    "transposed": lambda: torch.ones(2, 3).T,
    "expanded": lambda: torch.ones(1).expand(2, 1000),
    "bfloat16": lambda: torch.ones(2, 2, dtype=torch.bfloat16),
    "float64": lambda: torch.ones(2, 2, dtype=torch.float64),
    "complex": lambda: torch.ones(2, 2, dtype=torch.complex64),
    "sparse": lambda: torch.eye(2).to_sparse(),
    "compressed": lambda: torch.eye(2).to_sparse_csr(),
    "meta": lambda: torch.ones(2, 2, device="meta"),
    "empty": lambda: torch.ones(2, 0),
    "subclass": lambda: torch.ones(2, 2).as_subclass(Subclass),
    "freed": lambda: without_memory(0),
    "freed view": lambda: without_memory(16),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_other_tensors_are_left_to_torch(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Compressed tensors are in beta.
        tensor = UNREADABLE[kind]()
    assert host.norms_of([torch.ones(2), tensor]) is None
    assert host.weighted_sums(tensor, 2) is None
    assert host.number_in(tensor) is None


def test_a_tensor_can_still_be_resized():
    tensor = torch.full((1,), 3.0)
    assert host.number_in(tensor) == host.norms_of([tensor])[0] == host.weighted_sums(tensor, 1)[1] == 3
    assert tensor.resize_(1000).numel() == 1000

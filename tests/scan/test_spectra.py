import pytest
import torch

from ckptwatch.checkpoint.formats.live import wrap
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.scan.spectra import spectrum

MATRICES = {
    "square": lambda: torch.randn(200, 200),
    "tall, in several chunks": lambda: torch.randn(40_000, 64),
    "wide": lambda: torch.randn(3, 5000),
    "two by two": lambda: torch.randn(2, 2),
    "convolution": lambda: torch.randn(16, 8, 3, 3),
    "rank one": lambda: torch.randn(50, 1) * torch.randn(1, 70),
    "orthogonal": lambda: torch.linalg.qr(torch.randn(64, 64))[0],
    "transposed view": lambda: torch.randn(30, 90).T,
    "bfloat16": lambda: torch.randn(64, 48).bfloat16(),
    "huge": lambda: torch.randn(32, 32) * 1e37,
    "subnormal": lambda: torch.randn(32, 32) * 1e-42,
}


@pytest.mark.parametrize("kind", MATRICES)
def test_the_spectrum_matches_an_svd(kind):
    torch.manual_seed(0)
    matrix = MATRICES[kind]()
    found = spectrum(wrap(matrix), scan([Item("w", wrap(matrix))])[0])
    values = torch.linalg.svdvals(matrix.double().flatten(1))
    assert found.norm == pytest.approx(values[0].item(), rel=1e-3, abs=0)
    assert found.stable_rank == pytest.approx((values / values[0]).square().sum().item(), rel=2e-3)

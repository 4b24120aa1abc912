import numpy as np
import pytest
import torch

from ckptwatch.rules.signals.pruning import emptied_share
from ckptwatch.scan.source import scan_source


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    return {
        "matrix": torch.randn(200, 300),
        "column": torch.rand(50, 1) + 1,
        "constant": torch.zeros(4, 4),
        "huge": torch.full((9, 9), 1e308, dtype=torch.float64),
        "ids": torch.tensor([2**63 - 1, 0]),
        "spoilt": torch.tensor([torch.nan, torch.inf, 2.0]),
        "lost": torch.full((3,), torch.nan),
        "unread": torch.empty(3, 3, device="meta"),
        "empty": torch.empty(0),
    }


@pytest.fixture(scope="module")
def snapshot(state):
    return scan_source(state)[1]


@pytest.mark.parametrize("name", ["numel", "non_finite", "zeros", "rms", "norm", "is_matrix"])
def test_a_column_says_what_the_records_say(snapshot, name):
    expected = [getattr(stats, name) or 0 for stats in snapshot.tensors.values()]
    assert getattr(snapshot.tensors.columns, name).tolist() == pytest.approx(expected, rel=1e-15)


def test_rows_are_found_under_a_compiled_name(snapshot):
    assert snapshot.rows_of_counterparts(["_orig_mod.column", "absent", "matrix"]).tolist() == [1, -1, 0]


@pytest.mark.parametrize("limit", [0.25, 1.0, 10.0])
def test_the_share_within_a_limit_is_near_the_true_one(state, snapshot, limit):
    names = ["matrix", "column", "constant"]
    shares = snapshot.tensors.columns.take(snapshot.rows_of_counterparts(names)).share_within(
        np.full(3, limit)
    )
    true_shares = [(state[name].abs() < limit).double().mean().item() for name in names]
    assert shares.tolist() == pytest.approx(true_shares, abs=0.01)


def test_without_arrays_only_the_arrays_go(snapshot):
    thinned = snapshot.without_arrays()
    assert repr(thinned) == repr(snapshot)
    assert all(stats.sketch is None and stats.histogram is None for stats in thinned.tensors.values())


def test_a_thinned_baseline_does_not_make_a_matrix_look_emptied(snapshot):
    matrix = snapshot.tensors["matrix"]
    assert emptied_share(matrix.without_arrays(), matrix) == 0

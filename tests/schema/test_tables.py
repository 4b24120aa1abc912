"""A snapshot's tables hold columns, and users' rules read them like dicts."""

import copy
import itertools
import pickle

import pytest
import torch

from ckptwatch.scan.source import scan_source
from ckptwatch.schema.parameters import GradientRecord, Parameter, ParameterTable
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.tables import OptimizerTable, StatsTable


@pytest.fixture
def snapshot():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    state = {**model.state_dict(), "unread": torch.empty(2, device="meta"), "lost": torch.tensor([torch.nan])}
    return scan_source({"state_dict": state, "optimizer": optimizer.state_dict()})[1]


READINGS = {
    "keys": list,
    "reversed": lambda table: list(reversed(table)),
    "length": len,
    "lookup": lambda table: table["2.weight"],
    "get": lambda table: (table.get("0.bias"), table.get("absent"), table.get("absent", 1)),
    "membership": lambda table: ("0.bias" in table, "absent" in table, 0 in table),
    "values": lambda table: list(table.values()),
    "items": lambda table: list(table.items()),
    "keys as a set": lambda table: sorted(table.keys() - {"0.bias"}),
    "union": lambda table: (table | {"lost": 1}, {"first": 1} | table),
    "unpacking": lambda table: {**table},
    "copy": lambda table: table.copy(),
    "deep copy": copy.deepcopy,
    "pickle": lambda table: pickle.loads(pickle.dumps(table)),
}


@pytest.mark.parametrize("reading", READINGS)
def test_a_table_reads_like_the_dict_of_its_records(snapshot, reading):
    records = dict(copy.deepcopy(snapshot.tensors).items())
    assert repr(READINGS[reading](snapshot.tensors)) == repr(READINGS[reading](records))


def test_a_name_that_is_absent_raises_a_key_error(snapshot):
    with pytest.raises(KeyError, match="absent"):
        snapshot.tensors["absent"]


def test_a_selection_gives_the_very_records_of_its_table(snapshot):
    running = snapshot.tensors.with_leaf("running_")
    assert list(running) == ["1.running_mean", "1.running_var"]
    assert list(running.ending_with("_var").values()) == [snapshot.tensors["1.running_var"]]
    assert running["1.running_var"] is snapshot.tensors["1.running_var"]
    assert not snapshot.tensors.ending_with("running") and not snapshot.tensors.with_leaf("mean")


def test_a_snapshot_takes_dicts_of_records(snapshot):
    rebuilt = Snapshot(tensors=dict(snapshot.tensors), optimizer_state=dict(snapshot.optimizer_state))
    assert isinstance(rebuilt.tensors, StatsTable) and isinstance(rebuilt.optimizer_state, OptimizerTable)
    # Without its arrays, a table makes its records afresh from the columns.
    assert repr(rebuilt.without_arrays().tensors) == repr(snapshot.tensors)
    assert repr(rebuilt.optimizer_state) == repr(snapshot.optimizer_state)
    assert {tuple(state.slots) for state in rebuilt.optimizer_state.values()} == {("exp_avg", "exp_avg_sq")}


def test_every_kind_of_parameter_comes_back_from_its_columns():
    flags = (True, False)
    gradients = (None, GradientRecord(7, 5, 2, True, 0.25), GradientRecord(3, 0, 3, False, None))
    fields = (
        flags,
        (None, "0/1"),
        (None, *flags),
        (None, *flags),
        (None, "bfloat16"),
        flags,
        flags,
        gradients,
    )
    records = {f"p{number}": Parameter(*each) for number, each in enumerate(itertools.product(*fields))}
    table = ParameterTable.of(records)
    assert repr(table) == repr(records)
    assert table.where(table.columns.pruned) == {name: each for name, each in records.items() if each.pruned}

import copy
import json
import math
import random
from dataclasses import astuple, dataclass

import pytest
import safetensors.numpy
import torch

from ckptwatch import Watcher
from ckptwatch.history import codec, open_history
from ckptwatch.history.columns import pack, unpack
from ckptwatch.scan.source import scan_source
from ckptwatch.util.errors import HistoryError


@dataclass
class Sample:
    name: str
    flag: bool | None = None
    number: float | None = None
    shape: tuple[int, ...] | None = None
    parts: dict[str, float] | None = None


def through_json(column):
    return json.loads(json.dumps(column, allow_nan=False))


@pytest.mark.parametrize("count", [0, 1, 8, 9, 40, 700])
def test_records_come_back_exactly(count):
    rng = random.Random(count)
    floats = [0.0, -0.0, 5e-324, 0.1, math.inf, -math.inf, math.nan]
    for numbers in (floats, [*floats, None], [*floats, 2**64 - 1, None], [None], [3, 1 - 2**63]):
        records = [
            Sample(
                f"\ud800{rng.randrange(rng.choice([2, 300]))}",
                rng.choice([True, False, None]),
                rng.choice(numbers),
                rng.choice([(), (0,), (rng.randrange(10**12), 3), None]),
                rng.choice([{}, {"b": 1.5, "a": rng.choice(floats)}, None]),
            )
            for _ in range(count)
        ]
        assert repr(unpack(Sample, through_json(pack(records, [])))) == repr(records)


def test_a_missing_field_gets_its_default_and_an_unknown_one_is_ignored():
    column = {"fields": {"name": ["a"], "colour": {"from": "a later release"}}}
    assert list(map(astuple, unpack(Sample, column))) == [("a", None, None, None, None)]


def mixed_tensors():
    torch.manual_seed(0)
    state = {f"{index}.weight": torch.randn(4, 4) for index in range(12)}
    state["ids"] = torch.tensor([2**63 - 1, 1 - 2**63])
    state["spoilt"] = torch.full((3,), torch.nan)
    state["unread"] = torch.empty(3, device="meta")
    state["zeros"] = torch.zeros(70_000)
    return state


def test_statistics_of_every_kind_come_back_with_their_arrays():
    _, snapshot = scan_source(mixed_tensors())
    scalars, arrays = codec.dump_snapshot(snapshot)
    content = json.loads(scalars)
    loaded = codec.load_snapshot(content, codec.load_arrays(arrays, codec.row_count(content)))
    assert repr(loaded) == repr(snapshot)
    assert loaded.tensors["ids"].max == 2**63 - 1
    assert loaded.tensors["zeros"].histogram.tolist() == snapshot.tensors["zeros"].histogram.tolist()
    assert loaded.tensors["11.weight"].sketch.tolist() == snapshot.tensors["11.weight"].sketch.tolist()
    assert codec.load_tensor_rows(content) == codec.tensor_rows_of(snapshot)


def test_a_snapshot_whose_lengths_disagree_costs_only_its_own_save(tmp_path):
    watcher = Watcher(tmp_path)
    for step in range(2):
        watcher.observe(mixed_tensors(), step)
    file = min(tmp_path.glob("runs/*/snapshots/*"))
    sound = json.loads(file.read_text())
    first, second = watcher.reports
    for damage in (
        lambda tensors: tensors.update(lengths=[10**15]),
        lambda tensors: tensors["keys"].pop(),
        lambda tensors: tensors["items"].update(first_row=10**15),
        lambda tensors: tensors["items"].update(fields={}),
        lambda tensors: tensors["items"]["fields"]["mean"]["values"].update(floats="AAAA"),
        lambda tensors: tensors["items"]["fields"]["mean"].update(values=[]),
        lambda tensors: tensors["items"]["fields"]["dtype"].update(distinct=[]),
        lambda tensors: tensors["items"]["fields"].update(shape=["4"] * 16),
    ):
        content = copy.deepcopy(sound)
        damage(content["snapshot"]["fields"]["tensors"])
        file.write_text(json.dumps(content))
        history = open_history(tmp_path)
        with pytest.raises(HistoryError, match=file.name):
            history.snapshot(first.id)
        assert len(history.snapshot(second.id).tensors) == 16


@pytest.mark.parametrize(
    "state", [mixed_tensors(), {"unread": torch.empty(3, device="meta")}], ids=["all", "none"]
)
def test_the_arrays_are_a_file_that_the_safetensors_library_reads(tmp_path, state):
    _, snapshot = scan_source(state)
    (tmp_path / "arrays.safetensors").write_bytes(codec.dump_snapshot(snapshot)[1])
    arrays = safetensors.numpy.load_file(tmp_path / "arrays.safetensors")
    sketches = [stats.sketch for stats in snapshot.tensors.values() if stats.sketch is not None]
    assert arrays["sketches"].tolist() == [value for sketch in sketches for value in sketch.tolist()]
    assert len(arrays["histograms"]) == arrays["has_histogram"].sum()

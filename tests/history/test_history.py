import dataclasses
import errno
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import ckptwatch
from ckptwatch import CkptWatch, Watcher
from ckptwatch.history import codec, open_history
from tests.training import At, fit, poison, verdicts

STORED = Path(__file__).with_name("format-1")


def walk(watcher, saves, size=(64, 64)):
    torch.manual_seed(0)
    state = {f"layer{index}.weight": torch.randn(size) for index in range(4)}
    for step in range(saves):
        state = {name: value + 0.01 * torch.randn(size) for name, value in state.items()}
        watcher.observe(state, 10 * step)


def size_of_runs(folder):
    return sum(file.stat().st_size for file in folder.glob("runs/*/*/*"))


def same(one, other):
    if dataclasses.is_dataclass(one):
        return all(same(getattr(one, f.name), getattr(other, f.name)) for f in dataclasses.fields(one))
    if isinstance(one, Mapping):
        return list(one) == list(other) and all(same(one[key], other[key]) for key in one)
    return type(one) is type(other) and (
        np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other
    )


def test_a_snapshot_comes_back_whole(tmp_path):
    fit(tmp_path, watch := CkptWatch("strict", activations=["net.*"]), epochs=2)
    snapshot = dataclasses.replace(watch._session.monitor.judge.head, changes={"\ud800 <b>": float("inf")})
    assert snapshot.capture and snapshot.spectra and snapshot.optimizer_state and snapshot.loss
    scalars, arrays = codec.dump_snapshot(snapshot)
    content = json.loads(scalars, parse_constant=pytest.fail)
    assert same(snapshot, codec.load_snapshot(content, codec.load_arrays(arrays, codec.row_count(content))))


def test_a_save_takes_under_8_kb_a_tensor(tmp_path):
    walk(Watcher(tmp_path), 5, size=(300, 300))
    assert sum(file.stat().st_size for file in tmp_path.glob("runs/*/*/*")) < 5 * 4 * 8000


def test_old_arrays_are_thinned_and_the_rest_stays(tmp_path, cli):
    walk(Watcher(tmp_path / "sample"), 2)
    size = {file.parent.name: file.stat().st_size for file in sorted(tmp_path.glob("sample/runs/*/*/*"))}
    shutil.rmtree(tmp_path / "sample")
    limit = 60 * size["records"] + 130 * size["snapshots"]  # Snapshots may take half of the room.
    walk(watcher := Watcher(tmp_path, {"history": {"max_mb": limit / 1e6}}), 60)
    history = open_history(tmp_path)
    snapshots = [history.snapshot(report.id).tensors["layer0.weight"] for report in history.branch]
    held = [index for index, stats in enumerate(snapshots) if stats.sketch is not None]
    assert size_of_runs(tmp_path) <= limit
    assert held[0] == 0 and held[-2:] == [58, 59] and held[1] - held[0] > 4 and all(s.std for s in snapshots)
    assert ckptwatch.check(tmp_path, "default").saves == watcher.reports


@pytest.mark.parametrize("max_mb", [0.05, 0.1, 0.2])
def test_the_limit_is_a_true_bound_in_which_the_verdicts_stay(tmp_path, cli, max_mb):
    walk(watcher := Watcher(tmp_path, {"history": {"max_mb": max_mb}}), 60)
    watcher.observe({f"layer{index}.weight": torch.full((64, 64), torch.nan) for index in range(4)}, 600)
    assert size_of_runs(tmp_path) <= max_mb * 1e6
    assert len(list(tmp_path.glob("runs/*/snapshots/*"))) < 61
    expected = [*((10 * index, "ok") for index in range(60)), (600, "error")]
    assert verdicts(ckptwatch.check(tmp_path)) == verdicts(ckptwatch.check(tmp_path, "default")) == expected
    assert cli("report", tmp_path, "-o", tmp_path / "report.html").status in (0, 1)
    assert cli("check", tmp_path, "--logdir", tmp_path / "events").status == 1
    refused = cli("diff", tmp_path, "--steps", 10, 20)
    assert refused.status == 2 and "history.max_mb" in refused.err


def test_a_damaged_file_of_arrays_is_named(tmp_path, cli):
    walk(Watcher(tmp_path), 3)
    arrays = sorted(tmp_path.glob("runs/*/arrays/*"))[1]
    arrays.write_bytes(b"cut short")
    refused = cli("check", tmp_path, "--policy", "default")
    assert refused.status == 2 and f"arrays/{arrays.name}" in refused.err
    arrays.unlink()
    assert cli("check", tmp_path, "--policy", "default").status == 0


def test_a_write_that_fails_once_is_tried_again(tmp_path, monkeypatch):
    failures, replace = [OSError(errno.ESTALE, "Stale file handle")], os.replace

    def flaky(source, target):
        if failures and "records" in str(target):
            raise failures.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    walk(watcher := Watcher(tmp_path), 2)
    assert not failures and verdicts(ckptwatch.check(tmp_path)) == [(0, "ok"), (10, "ok")]
    assert not any(
        "record" in line for report in watcher.reports for line in report.not_checked if "Stale" in line
    )


def test_judging_again_changes_nothing_on_disk(tmp_path):
    fit(tmp_path, At(10, poison), watch := CkptWatch())
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    again = ckptwatch.check(tmp_path, {"rules": {"non-finite": "note", "non-finite-optimizer": "note"}})
    assert "error" not in dict(verdicts(again)).values()
    assert ckptwatch.check(tmp_path, "default").saves == ckptwatch.check(tmp_path).saves == watch.reports
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


def test_a_file_that_was_overwritten_or_deleted_is_not_offered(tmp_path):
    fit(tmp_path, watch := CkptWatch(), ModelCheckpoint(save_top_k=-1))
    Path(watch.reports[3].path).unlink()
    shutil.copy(watch.reports[0].path, watch.reports[2].path)
    assert ckptwatch.check(watch.dirpath).last_good.step == 8


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1}', b'{"format": 1, "report": {"id": 3}}'])
def test_a_damaged_record_is_named_and_can_be_deleted(tmp_path, cli, content):
    walk(Watcher(tmp_path), 3)
    record = sorted(tmp_path.glob("runs/*/records/*"))[1]
    record.write_bytes(content)
    checked = cli("check", tmp_path)
    assert checked.status == 1 and record.name in checked.out
    assert verdicts(ckptwatch.check(tmp_path)) == [(0, "ok"), (10, "unchecked"), (20, "ok")]
    record.unlink()
    assert [save.step for save in ckptwatch.check(tmp_path).branch] == [0, 20]


def test_a_newer_format_is_refused(tmp_path, cli):
    walk(Watcher(tmp_path), 1)
    next(tmp_path.glob("runs/*/records/*")).write_text('{"format": 2}')
    assert "Upgrade" in cli("check", tmp_path).err


def test_format_1_still_opens_and_resumes(tmp_path):
    """These files are what users have on disk. Never write them again; add a folder for a new format."""
    folder = shutil.copytree(STORED, tmp_path / "old")
    for policy in (None, "default"):
        run = ckptwatch.check(folder / "ckptwatch", policy)
        assert verdicts(run) == [(4, "ok"), (8, "ok"), (12, "error")] and run.last_good.step == 8
    fit(tmp_path, watch := CkptWatch(), ckpt_path=run.last_good.path, epochs=3)
    (report,) = watch.reports
    assert (report.parent, report.verdict, report.not_checked) == (run.saves[1].id, "ok", [])

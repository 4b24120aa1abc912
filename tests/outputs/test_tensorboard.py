import io
import pickle
import subprocess
import sys
import threading
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter

import ckptwatch
from ckptwatch.history.store import Part
from ckptwatch.outputs.layers import evenly_spaced, group_by_module
from ckptwatch.outputs.tensorboard.board import Board, FolderWriter, overview
from ckptwatch.outputs.tensorboard.heat import COLUMNS, ROWS
from ckptwatch.schema.findings import Finding, Report
from ckptwatch.schema.parameters import Parameter
from ckptwatch.schema.snapshot import Activation, Capture, Snapshot
from ckptwatch.util import paths
from ckptwatch.util.text import printable
from tests.outputs.runs import HOSTILE, Run


def read(folder):
    return EventAccumulator(str(folder), {"histograms": 0, "tensors": 0, "images": 0}).Reload()


def logged(folder, saves, max_layers=128):
    writer = FolderWriter(folder)
    board = Board(writer.add_event, max_layers)
    for save in saves:
        board.log(*save)
        writer.flush()
    return read(folder)


def curve(events, tag):
    return {point.step: point.value for point in events.Scalars(tag)}


def shown(events, tag):
    """The latest text as TensorBoard renders it: its words, and the elements it is made of."""
    parser, words, elements = HTMLParser(), [], set()
    parser.handle_data, parser.handle_starttag = words.append, lambda name, _: elements.add(name)
    parser.feed(markdown_to_safe_html(events.Tensors(tag)[-1].tensor_proto.string_val[0]))
    return "".join(words), elements


def values_of(event):
    return {value.tag: value for value in event.summary.value}


def with_files(run, saves):
    return ((*save, run.history.resume_choice()) for save in saves)


def test_a_faulty_run_gives_the_three_answers(tmp_path):
    run = Run(tmp_path)
    events = logged(tmp_path / "board", with_files(run, run.faulty()))
    verdicts = curve(events, "ckptwatch/verdict")
    assert {step: value for step, value in verdicts.items() if value} == {69: 1, 89: 3, 99: 3}
    assert curve(events, "ckptwatch/non_finite")[89] == 3
    text, _ = shown(events, "ckptwatch/answers")
    assert "First error at step 90" in text
    assert "Where: blocks.10.weight" in text
    assert "weight-jump at step 70 in blocks.3.weight" in text
    choice = run.history.resume_choice()
    assert f"Resume from: {choice.file.path} (step {choice.file.step}). {choice.reason}" in text
    assert text.count(".safetensors") == 1
    assert "since step 90" in shown(events, "ckptwatch/findings")[0]
    for tag in ("ckptwatch/at_a_glance", "ckptwatch/change_by_layer"):
        picture = events.Images(tag)[-1]
        assert Image.open(io.BytesIO(picture.encoded_image_string)).size == (picture.width, picture.height)


def test_the_latest_save_is_the_answer_only_while_nothing_is_wrong(tmp_path):
    saves = list(Run(tmp_path).faulty())
    events = logged(tmp_path / "healthy", saves[:6])
    assert f"Resume from: {tmp_path}/step=60.safetensors" in shown(events, "ckptwatch/answers")[0]
    events = logged(tmp_path / "warned", saves[:8])
    assert ".safetensors" not in shown(events, "ckptwatch/answers")[0]


def test_an_attention_mask_is_not_counted_as_non_finite(tmp_path):
    run = Run(tmp_path)
    run.weights["attention_mask"] = torch.full((4, 4), -torch.inf).triu(1)
    report, snapshot = run.save(10)
    scores = Activation(snapshot.tensors["attention_mask"], scale=1.0, masked=True)
    events = logged(tmp_path / "board", [(report, replace(snapshot, capture=Capture({"scores": scores})))])
    assert [tag for tag in events.Tags()["scalars"] if "non_finite" in tag] == ["ckptwatch/non_finite"]
    assert curve(events, "ckptwatch/non_finite") == {9: 0}


def test_the_curves_and_histograms_match_the_weights(tmp_path):
    run = Run(tmp_path, policy={"spectra": True})
    first, before = run.save(10), run.weights["blocks.5.weight"].double()
    second, now = run.save(20), run.weights["blocks.5.weight"].double()
    events = logged(tmp_path / "board", [first, second])
    change = float((now - before).norm() / before.norm())
    assert curve(events, "ckptwatch_change/blocks.5.weight") == {19: pytest.approx(change, rel=1e-4)}
    assert curve(events, "ckptwatch_rms/blocks.5.weight")[19] == pytest.approx(
        float(now.square().mean().sqrt())
    )
    assert curve(events, "ckptwatch_max_abs/blocks.5.weight")[19] == pytest.approx(float(now.abs().max()))
    largest = float(torch.linalg.matrix_norm(now, 2))
    assert curve(events, "ckptwatch_spectra/blocks.5.weight/norm")[19] == pytest.approx(largest, rel=0.05)
    found = events.Histograms("ckptwatch_values/blocks.5.weight")[-1].histogram_value
    counts, edges = np.histogram(now.numpy(), 32)
    assert found.bucket_limit == pytest.approx(edges[1:].tolist())
    assert sum(found.bucket) == found.num == 576
    assert np.abs(np.cumsum(found.bucket) - np.cumsum(counts)).max() <= 6


def test_odd_tensors_give_finite_histograms_or_none(tmp_path):
    run = Run(tmp_path)
    run.weights = {
        "nan": torch.full((4,), torch.nan),
        "some": torch.tensor([1.0, torch.nan, torch.inf, 2.0]),
        "empty": torch.empty(0),
        "constant": torch.full((5,), 1e30),
        "wide": torch.tensor([-3e38, 3e38]),
        "double": torch.tensor([-1.7e308, 1.7e308], dtype=torch.float64),
        "tiny": torch.tensor([0.0, 5e-324], dtype=torch.float64),
        "float8": torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn),
    }
    events = logged(tmp_path / "board", [run.save(10), run.save(20)])
    found = {
        tag.split("/")[1]: events.Histograms(tag)[0].histogram_value for tag in events.Tags()["histograms"]
    }
    assert {name: sum(h.bucket) for name, h in found.items()} == {
        "some": 2,
        "constant": 5,
        "wide": 2,
        "tiny": 2,
        "float8": 2,
    }
    assert all(np.isfinite(np.float32(h.bucket_limit)).all() for h in found.values())
    assert curve(events, "ckptwatch_non_finite/nan") == {9: 4, 19: 4}


def test_an_unchecked_save_has_a_verdict_and_a_reason(tmp_path):
    report = Report("a", None, 5, 0, None, "unchecked", not_checked=["the disk is full"])
    events = logged(tmp_path, [(report, Snapshot())])
    assert overview(report) == {"ckptwatch/verdict": 2, "ckptwatch/errors": 0, "ckptwatch/warnings": 0}
    assert curve(events, "ckptwatch/verdict") == {5: 2}
    assert "the disk is full" in shown(events, "ckptwatch/findings")[0]
    assert "1 of 1 save not checked" in shown(events, "ckptwatch/answers")[0]


def test_a_revised_save_rewrites_only_the_overview(tmp_path):
    events = []
    board, (report, snapshot) = Board(events.append, 128), Run(tmp_path).save(10)
    board.log(report, snapshot)
    finding = Finding("damaged-file", "error", 10, [], "It is cut short.", "Save again.")
    board.log(replace(report, verdict="error", findings=[finding]), snapshot)
    again = values_of(events[1])
    assert all(tag.startswith("ckptwatch/") for tag in again)
    assert b"First error at step 10" in again["ckptwatch/answers"].tensor.string_val[0]


def test_hostile_names_stay_text(tmp_path):
    run = Run(tmp_path, [*HOSTILE, *(f"plain{i}" for i in range(12))])
    events = logged(tmp_path / "board", run.faulty("plain1", HOSTILE))
    for tag in ("ckptwatch/answers", "ckptwatch/findings"):
        text, elements = shown(events, tag)
        assert all(printable(name) in text for name in HOSTILE)
        assert elements <= {"h3", "p", "ul", "li", "strong", "code", "blockquote"}


def test_tags_are_bounded_whatever_the_findings_name(tmp_path):
    report, small = Run(tmp_path).save(10)
    names = [f"experts.{i}.weight" for i in range(50_000)]
    snapshot = Snapshot(tensors=dict.fromkeys(names, small.tensors["blocks.0.weight"]))
    events = []
    board = Board(events.append, 16)
    for step in range(3):
        findings = [Finding("r", "error", step, names[i :: 7 + step], "m", "a") for i in range(step, 200, 7)]
        board.log(replace(report, id=str(step), step=step, findings=findings, verdict="error"), snapshot)
    tags = {tag for event in events for tag in values_of(event)}
    assert len(tags) <= 10 + 3 * (16 + 32)
    assert {f"ckptwatch_rms/experts.{i}.weight" for i in (0, 7, 49_999)} <= tags
    assert max(event.ByteSize() for event in events) < 100_000


def test_trained_tensors_come_first_and_activations_are_logged(tmp_path):
    run, events = Run(tmp_path), []
    parameters = {name: Parameter(requires_grad=name[7] in "47") for name in run.weights}
    report, snapshot = run.save(10, parameters=parameters)
    layer = Activation(snapshot.tensors["blocks.0.weight"], scale=2.0, units=8, dead=2)
    Board(events.append, 2).log(report, replace(snapshot, capture=Capture({"blocks.0.act": layer})))
    found = values_of(events[0])
    assert {tag.split("/")[1] for tag in found if "_values/" in tag} == {
        "blocks.4.weight",
        "blocks.7.weight",
    }
    assert found["ckptwatch_outputs/blocks.0.act/dead"].simple_value == 0.25


def test_names_that_tensorboard_would_sort_as_decimals_get_a_slash(tmp_path):
    names = ["layer3.2.weight", "layer3.10.weight", "layer3/10.weight", "h.2.encoder", "h.2.mlp"]
    events = logged(tmp_path / "board", [Run(tmp_path, names).save(10)])
    found = {tag.removeprefix("ckptwatch_values/") for tag in events.Tags()["histograms"]}
    assert found == {"layer3/2.weight", "layer3/10.weight", "layer3/10.weight'", "h.2/encoder", "h.2.mlp"}


@pytest.mark.parametrize("method", ["replay", "prime"])
def test_a_resumed_run_reads_as_one(tmp_path, method):
    run = Run(tmp_path)
    saves = list(run.faulty(broken=["blocks.1.weight"]))
    run.judge.resume(saves[7][0].id)
    run.weights["blocks.1.weight"].nan_to_num_(0.0)
    straight, resumed = [], []
    reference, board = Board(straight.append, 128), Board(resumed.append, 128)
    getattr(board, method)(run.history)
    assert [event.step for event in resumed] == (list(range(9, 80, 10)) if method == "replay" else [])
    for save in saves[:8]:
        reference.log(*save)
    last = run.save(95)
    reference.log(*last)
    board.log(*last)
    assert "ckptwatch_change/blocks.3.weight" in values_of(resumed[-1])
    assert values_of(resumed[-1]) == values_of(straight[-1])


def test_a_watcher_that_is_started_again_goes_on_with_its_story(tmp_path):
    run = Run(tmp_path)
    for step in (10, 20, 30):
        run.train()
        watcher = ckptwatch.Watcher(tmp_path / "watched", run="same")
        watcher.observe(run.weights, step)
    events = read(next((tmp_path / "watched").rglob("*tfevents*")).parent)
    assert "No faults in 3 saves" in shown(events, "ckptwatch/answers")[0]
    assert list(curve(events, "ckptwatch_change/blocks.0.weight")) == [20, 30]


def test_a_long_run_costs_no_more_per_save_and_replays_few_snapshots(tmp_path):
    run, live, replayed = Run(tmp_path, ["a", "b"]), [], []
    board = Board(live.append, 128)
    for step in range(1, 3 * COLUMNS):
        board.log(*run.save(step))
    assert len(board._heat.columns) == COLUMNS
    assert sum(column.saves for column in board._heat.columns) == len(live)
    for stem in run.history.store.stems():
        run.history.store.drop(Part.ARRAYS, stem)
    assert run.history.store.size(Part.ARRAYS) == 0
    Board(replayed.append, 128).replay(run.history)
    assert [e.step for e in replayed if "ckptwatch/verdict" in values_of(e)] == [e.step for e in live]
    tag = "ckptwatch_change/a"
    changes = {e.step: values_of(e)[tag] for e in replayed if tag in values_of(e)}
    assert COLUMNS - 2 <= len(changes) <= COLUMNS
    assert all(value == values_of(live[step])[tag] for step, value in changes.items())


@pytest.mark.parametrize("count", [1, 5, 33, 1000])
def test_groups_hold_every_name_once_in_natural_order(count):
    names = [f"model.h.{i}.{leaf}" for i in range(count) for leaf in ("bias", "weight")]
    groups = group_by_module(reversed(names), ROWS)
    assert min(len(names), ROWS // 4) <= len(groups) <= ROWS
    assert [name for group in groups.values() for name in group] == names
    assert len(set(evenly_spaced(names, 7))) == min(len(names), 7)


def test_the_writer_does_not_hide_a_live_writer_in_its_folder(tmp_path):
    save, folder = Run(tmp_path).save(10), tmp_path / "logs"
    with SummaryWriter(folder) as theirs:
        theirs.add_scalar("loss", 1.0, 1)
        theirs.flush()
        server = EventMultiplexer().AddRunsFromDirectory(str(folder))
        logged(folder, [save])
        server.AddRunsFromDirectory(str(folder)).Reload()
        theirs.add_scalar("loss", 0.5, 2)
    server.Reload()
    assert [point.step for point in server.Tensors(".", "loss")] == [1, 2]
    assert len(server.Tensors("ckptwatch", "ckptwatch/verdict")) == 1


def test_the_writer_works_on_a_url_and_survives_pickling(tmp_path):
    run, url = Run(tmp_path), f"memory://{tmp_path.name}/board"
    saves = [run.save(10), run.save(20)]
    threads, writer = set(threading.enumerate()), FolderWriter(url)
    board = Board(writer.add_event, 128)
    for save in saves:
        board.log(*save)
        writer.flush()
        board, writer = pickle.loads(pickle.dumps((board, writer)))
    assert set(threading.enumerate()) <= threads
    paths.duplicate(url, str(tmp_path / "copy"), link=False)
    assert curve(read(tmp_path / "copy"), "ckptwatch/verdict") == {9: 0, 19: 0}


def test_replaying_needs_neither_torch_nor_random_numbers(tmp_path):
    list(Run(tmp_path).faulty())
    program = f"""
import random, sys, numpy
from ckptwatch.history import open_history
from ckptwatch.outputs.tensorboard.board import Board
state = lambda: (random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2])
before, events = state(), []
Board(events.append, 8).replay(open_history({str(tmp_path)!r}))
assert len(events) == 10 and state() == before and not {{"torch", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)

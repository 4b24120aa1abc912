"""A plain loop that lets `Watcher` write and remove its checkpoints."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from safetensors.torch import load_file
from torch import nn

import ckptwatch
from ckptwatch import Watcher
from ckptwatch.history.files import signature
from ckptwatch.rules.engine import judge
from tests.integrations.lightning.test_callback import HEALTHY, said
from tests.training import Net, is_finite, kept_files, loader, rules_of, scalars, verdicts

FAULTY = [(4, "ok"), (8, "ok"), (12, "error"), (16, "error")]


class Loop:
    def __init__(self, folder, policy=None, fabric=None, seed=0, **options):
        torch.manual_seed(seed)
        self.folder, self.fabric, self.step = folder, fabric, 0
        self.net = self.model = Net()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        if fabric:
            self.model, self.optimizer = fabric.setup(self.model, self.optimizer)
        options |= {"model": self.model, "optimizer": self.optimizer}
        self.watcher = Watcher(folder / "history", policy, **options)

    def load(self, path, leave_out=None):
        state = torch.load(path)
        state["state_dict"].pop(leave_out, None)
        self.net.load_state_dict(state["state_dict"], strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["global_step"]
        return self

    def load_first_layers(self, path, count):
        nn.Sequential(*list(self.net)[:count]).load_state_dict(torch.load(path)["state_dict"], strict=False)

    def train(self, until=16, nan_at=None, name="last.pt", keep_one=False):
        while self.step < until and not self.watcher.should_stop:
            for batch in loader():
                self.optimizer.zero_grad()
                loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
                self.fabric.backward(loss) if self.fabric else loss.backward()
                self.watcher.step(loss, batch)
                self.optimizer.step()
                self.step += 1
                if self.step == nan_at:
                    self.net[0].weight.data[0, 0] = torch.nan
            self.watcher.save(self.state(name), self.folder / name.format(self.step), self.step)
            if keep_one:
                self.watcher.remove(self.folder / name.format(self.step - 4))
        return self.watcher

    def state(self, name):
        if name.endswith("safetensors"):
            return self.net
        weights, moments = self.net.state_dict(), self.optimizer.state_dict()
        return {"state_dict": weights, "optimizer": moments, "global_step": self.step}


@pytest.mark.parametrize("uses_fabric", [False, True])
def test_a_loop_that_overwrites_one_file_and_goes_nan_keeps_its_last_good_save(tmp_path, caplog, uses_fabric):
    watcher = Loop(tmp_path, fabric=Fabric(accelerator="cpu") if uses_fabric else None).train(nan_at=10)
    assert verdicts(watcher) == FAULTY and not is_finite(tmp_path / "last.pt")
    (kept,) = kept_files(tmp_path)
    assert is_finite(kept) and torch.load(kept)["global_step"] == 8
    assert watcher.last_good == ckptwatch.check(tmp_path).last_good == ckptwatch.SavedFile(8, str(kept))
    bad_step, message = said(caplog)
    assert "BAD STEP at step 10" in bad_step
    assert "It began at step 10." in message and kept.name in message


def test_a_healthy_loop_is_quiet_and_leaves_only_its_own_file(tmp_path, caplog):
    watcher = Loop(tmp_path).train()
    assert verdicts(watcher) == HEALTHY and not said(caplog)
    assert not any(report.not_checked for report in watcher.reports)
    assert watcher.reports[0].loss > watcher.reports[-1].loss
    assert sorted(path.name for path in tmp_path.iterdir()) == ["history", "last.pt"]
    assert list(scalars(next(tmp_path.glob("history/tensorboard/*")))["ckptwatch/verdict"]) == [4, 8, 12, 16]


def test_remove_spares_the_last_good_save(tmp_path, caplog):
    watcher = Loop(tmp_path).train(nan_at=10, name="step-{}.pt", keep_one=True)
    (kept,) = kept_files(tmp_path)
    assert watcher.last_good == ckptwatch.SavedFile(8, str(kept)) and kept.name in said(caplog)[-1]
    assert [path.name for path in tmp_path.glob("*.pt")] == ["step-16.pt"]
    watcher.remove(kept)
    assert is_finite(kept)


def test_a_healthy_loop_that_removes_before_it_saves_is_quiet(tmp_path, caplog):
    loop = Loop(tmp_path)
    for step in (4, 8, 12):
        loop.watcher.remove(tmp_path / f"step-{step - 4}.pt")
        assert step == 4 or loop.watcher.last_good.step == step - 4
        loop.train(until=step, name="step-{}.pt")
    assert not said(caplog) and not kept_files(tmp_path)


def test_a_kept_file_that_cannot_be_read_for_a_moment_stays(tmp_path, monkeypatch):
    def signature_unless_kept(path):
        return None if path.endswith(".kept") else signature(path)

    loop = Loop(tmp_path)
    kept = loop.train(nan_at=10).last_good
    monkeypatch.setattr("ckptwatch.monitor.keeper.signature", signature_unless_kept)
    assert loop.train(until=20).last_good == kept


def test_a_folder_that_holds_the_last_good_save_stays_until_that_is_superseded(tmp_path):
    loop = Loop(tmp_path)
    for step in (4, 8, 12, 16):
        loop.train(until=step, nan_at=10, name="checkpoint-{}/model.pt")
        loop.watcher.remove(tmp_path / f"checkpoint-{step - 4}")
    assert loop.watcher.last_good == ckptwatch.SavedFile(8, str(tmp_path / "checkpoint-8/model.pt"))
    loop.load(loop.watcher.last_good.path).train(until=12, name="again-{}/model.pt")
    assert sorted(path.name for path in tmp_path.glob("*-*")) == ["again-12", "checkpoint-16"]


@pytest.mark.parametrize("nan_at", [None, 5])
def test_files_that_the_watcher_has_not_seen_do_not_pile_up(tmp_path, nan_at):
    watcher, net = Watcher(), Net()
    for step in range(1, 9):
        net[0].weight.data += torch.nan if step == nan_at else 0.01
        watcher.observe(net, step)
        torch.save(net.state_dict(), tmp_path / f"step-{step}.pt")
        watcher.remove(tmp_path / f"step-{step - 1}.pt")
    assert [path.name.split("-")[1] for path in kept_files(tmp_path)] == (["step=4"] if nan_at else [])


def test_an_average_that_is_spoilt_between_two_writes_at_one_step(tmp_path):
    watcher, state = Watcher(), {"model": Net().state_dict(), "ema": Net().state_dict()}
    watcher.save(state, tmp_path / "last.pt", 4)
    state["ema"]["0.weight"][0, 0] = torch.nan
    assert watcher.save(state, tmp_path / "last.pt", 4).verdict == "error"
    assert torch.load(watcher.last_good.path)["ema"]["0.weight"].isfinite().all()


@pytest.mark.parametrize("side", ["optimizer", "average", "other network"])
def test_a_file_beside_the_save_is_judged_by_itself(tmp_path, caplog, side):
    loop, other = Loop(tmp_path), nn.Linear(2, 2) if side == "other network" else Net()
    for step in (4, 8, 12):
        loop.train(until=step, nan_at=10)
        state = loop.optimizer.state_dict() if side == "optimizer" else other.state_dict()
        report = loop.watcher.save(state, tmp_path / "side.pt", step)
        assert step == 12 or (report.verdict == "ok" and "never kept" in report.not_checked[0])
    assert (
        verdicts(loop.watcher)[:3] == FAULTY[:3] and torch.load(tmp_path / "side.pt").keys() == state.keys()
    )
    assert loop.watcher.last_good.step == 8 and is_finite(loop.watcher.last_good.path)
    assert ["never kept" in line for line in said(caplog)][:2] == [True, False]


def test_an_error_in_a_file_beside_the_save_counts_and_a_copy_of_the_save_is_one(tmp_path):
    loop = Loop(tmp_path, {"on_error": "stop"})
    first = loop.train(until=4).reports[0]
    assert loop.watcher.save(loop.state("best.pt"), tmp_path / "best.pt", 4).id == first.id
    loop.watcher.save({"weight": torch.full((2, 2), torch.nan)}, tmp_path / "average.pt", 4)
    assert loop.watcher.should_stop and verdicts(ckptwatch.check(tmp_path)) == [(4, "ok"), (4, "error")]


def test_going_back_to_the_last_good_save_without_a_restart_heals_the_run(tmp_path):
    loop = Loop(tmp_path)
    loop.load(loop.train(until=12, nan_at=10).last_good.path).train()
    run = ckptwatch.check(tmp_path)
    assert [(save.step, save.verdict) for save in run.branch] == HEALTHY and not kept_files(tmp_path)


def test_an_average_that_is_a_list_of_tensors_is_scanned(tmp_path):
    net = Net()
    shadow = [parameter.detach().clone() for parameter in net.parameters()]
    state = {"model": net.state_dict(), "ema": {"shadow_params": shadow}, "losses": [torch.tensor(torch.nan)]}
    watcher = Watcher()
    assert watcher.save(state, tmp_path / "last.pt", 1).verdict == "ok"
    shadow[0][0, 0] = torch.nan
    assert watcher.save(state, tmp_path / "last.pt", 2).findings[0].tensors == ["ema.shadow_params.0"]
    assert ckptwatch.inspect(tmp_path / "last.pt").verdict == "error"


def test_tied_weights_go_into_safetensors(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    assert Watcher().save(model, tmp_path / "model.safetensors", 1).verdict == "ok"
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


def test_a_link_and_a_file_s_mode_outlast_a_save(tmp_path):
    (tmp_path / "real.pt").touch(0o600)
    (tmp_path / "last.pt").symlink_to("real.pt")
    watcher = Loop(tmp_path).train(nan_at=10)
    assert (tmp_path / "last.pt").is_symlink() and (tmp_path / "real.pt").stat().st_mode & 0o777 == 0o600
    assert is_finite(watcher.last_good.path) and torch.load(tmp_path / "real.pt")["global_step"] == 16


def test_a_signal_handler_that_saves_to_the_same_file_does_not_spoil_the_kept_one(tmp_path, monkeypatch):
    def interrupted(*args):
        monkeypatch.undo()
        loop.watcher.save(loop.state("last.pt"), tmp_path / "last.pt", loop.step)
        return judge(*args)

    loop = Loop(tmp_path)
    loop.train(until=8)
    monkeypatch.setattr("ckptwatch.monitor.judge.judge", interrupted)
    assert is_finite(loop.train(nan_at=10).last_good.path) and loop.watcher.last_good.step == 8


def test_safetensors(tmp_path):
    watcher = Loop(tmp_path).train(nan_at=10, name="model.safetensors")
    assert verdicts(watcher) == FAULTY and load_file(tmp_path / "model.safetensors")["0.weight"].isnan().any()
    assert load_file(watcher.last_good.path)["0.weight"].isfinite().all()


def test_an_object_store(s3):
    class Url(str):
        def __truediv__(self, name):
            return f"{self}/{name}"

    watcher = Loop(Url(s3.url)).train(nan_at=10)
    assert verdicts(watcher) == FAULTY and ckptwatch.inspect(watcher.last_good.path).step == 8


def test_stop_and_raise(tmp_path):
    loop = Loop(tmp_path / "stop", {"on_error": "stop"})
    assert loop.train(nan_at=6).should_stop and loop.step == 8
    with pytest.raises(ckptwatch.BadCheckpointError, match=r"step=4-\w+\.kept"):
        Loop(tmp_path / "raise", {"on_error": "raise"}).train(nan_at=6)
    assert torch.load(tmp_path / "raise/last.pt")["global_step"] == 8


def test_weights_and_activations_are_exported_and_training_is_bit_identical(tmp_path):
    watched = Loop(tmp_path / "a", weights="0.weight", activations=["2", "4"])
    watched.train()
    random_state = torch.get_rng_state()
    alone = Loop(tmp_path / "b")
    alone.optimizer = torch.optim.Adam(alone.model.parameters(), lr=0.01)  # It has no hook.
    alone.watcher.step = alone.watcher.save = lambda *args: None
    alone.train()
    torch.testing.assert_close(watched.net.state_dict(), alone.net.state_dict(), rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())

    history = tmp_path / "a/history"
    assert np.array_equal(np.load(history / "weights/step=16/0.weight.npy"), watched.net[0].weight.detach())
    (inputs,) = load_file(next(history.glob("runs/*/probe-input.safetensors"))).values()
    outputs = torch.from_numpy(np.load(history / "activations/step=16/4.npy"))
    torch.testing.assert_close(outputs, watched.net.eval()(inputs).detach())


def test_a_save_before_the_first_batch_does_not_spoil_the_capture(tmp_path):
    loop = Loop(tmp_path, activations="2")
    first = loop.watcher.save(loop.net, tmp_path / "start.pt", 0)
    assert any("no batch has been seen" in line for line in first.not_checked)
    loop.train(until=4)
    assert list(tmp_path.glob("history/activations/step=4/*.npy"))


@pytest.mark.parametrize("run", [None, "main"])
def test_a_restart_continues_the_run_and_protects_its_file(tmp_path, run):
    first = Loop(tmp_path, run=run).train(until=8)
    second = Loop(tmp_path, run=run, seed=1).load(tmp_path / "last.pt").train(nan_at=10)
    assert verdicts(second) == FAULTY and second.reports[:2] == first.reports
    assert is_finite(second.last_good.path) and second.last_good.step == 8
    assert not ckptwatch.check(tmp_path / "history").other_runs


def test_a_restart_from_the_kept_file_heals_the_run(tmp_path):
    kept = Loop(tmp_path).train(nan_at=10).last_good.path
    watcher = Loop(tmp_path, seed=1).load(kept).train(until=24)
    run = ckptwatch.check(tmp_path)
    assert (run.verdict, run.last_good.step, len(run.abandoned)) == ("ok", 24, 2)
    assert not any(report.not_checked for report in watcher.reports[4:])


def test_a_restart_from_a_bad_save_is_told_at_the_first_step(tmp_path, caplog):
    kept = Loop(tmp_path).train(nan_at=10).last_good.path
    loop = Loop(tmp_path, {"on_error": "raise"}).load(tmp_path / "last.pt")
    with pytest.raises(ckptwatch.BadCheckpointError, match=Path(kept).name):
        loop.train(until=24)
    assert loop.step == 16 and "resumed from" in said(caplog)[-1]


def test_weights_that_were_not_restored_are_named(tmp_path):
    Loop(tmp_path).train(until=8)
    watcher = Loop(tmp_path, seed=1).load(tmp_path / "last.pt", leave_out="4.weight").train(until=12)
    assert rules_of(watcher.reports[-1]) == ["resume-mismatch"]
    assert watcher.reports[-1].findings[0].tensors == ["4.weight"]


def test_fine_tuning_with_a_new_head_is_another_run_which_autopilot_leaves_alone(tmp_path):
    Loop(tmp_path).train(until=8)
    loop = Loop(tmp_path, "autopilot", seed=1)
    loop.load_first_layers(tmp_path / "last.pt", 4)
    watcher = loop.train(name="tuned.pt")
    assert verdicts(watcher) == HEALTHY and watcher.incidents == []
    assert len(ckptwatch.check(tmp_path / "history").other_runs) == 1


@pytest.mark.parametrize("lost_steps", [0, 3])
def test_a_loop_that_counts_on_from_a_part_of_a_save_is_told_and_keeps_its_file(tmp_path, lost_steps):
    Loop(tmp_path).train(until=8)
    loop = Loop(tmp_path, seed=1)
    loop.load_first_layers(tmp_path / "last.pt", 4)
    loop.step = 8 + lost_steps  # As when a GradScaler skips some.
    watcher = loop.train(until=12)
    (finding,) = (each for each in watcher.reports[-1].findings if each.rule == "resume-mismatch")
    assert sorted(finding.tensors)[-2:] == ["4.bias", "4.weight"] and "0.weight" not in finding.tensors
    assert torch.load(watcher.resume_from.path)["global_step"] == 8


def test_a_resume_from_elsewhere_is_not_held_against_a_save_of_the_same_step(tmp_path):
    Loop(tmp_path).train(until=8)
    Loop(tmp_path / "elsewhere", seed=1).train(until=8)
    watcher = Loop(tmp_path, "autopilot").load(tmp_path / "elsewhere/last.pt").train(name="other.pt")
    assert verdicts(watcher) == HEALTHY[2:] and watcher.incidents == []


def test_a_restart_from_a_save_that_many_have_followed(tmp_path):
    Loop(tmp_path).train(until=96, nan_at=10, name="{}.pt")
    watcher = Loop(tmp_path, seed=1).load(tmp_path / "8.pt").train(until=12, name="again.pt")
    assert watcher.reports[-1].parent == watcher.reports[1].id
    assert not ckptwatch.check(tmp_path / "history").other_runs


def test_a_fresh_start_with_the_same_seed_is_another_run(tmp_path):
    for _ in range(2):
        loop = Loop(tmp_path)
        loop.net[1].requires_grad_(False)
        loop.watcher.save(loop.net, tmp_path / "start.pt", 0)
        watcher = loop.train(until=8)
    assert verdicts(watcher) == [(0, "ok"), (4, "ok"), (8, "ok")]
    assert len(ckptwatch.check(tmp_path / "history").other_runs) == 1


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    watcher = Loop(tmp_path).train(until=4)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        watcher.save({"state_dict": Net().state_dict(), "hook": lambda: None}, tmp_path / "last.pt", 5)
    assert torch.load(tmp_path / "last.pt")["global_step"] == 4 and not list(tmp_path.glob(".*"))
    assert verdicts(watcher) == HEALTHY[:1]


def test_the_model_and_the_optimizer_can_still_be_copied(tmp_path, recwarn):
    loop = Loop(tmp_path, activations="2")
    loop.train(until=4)
    torch.save((copy.deepcopy(loop.model), loop.model, loop.optimizer), buffer := io.BytesIO())
    assert b"ckptwatch" not in buffer.getvalue() and not [w for w in recwarn if "hook" in str(w.message)]


def test_a_watcher_without_a_model_can_be_sent_to_another_process(tmp_path):
    watcher = pickle.loads(pickle.dumps(Watcher(tmp_path)))
    assert watcher.observe(Net(), 1).verdict == "ok" and ckptwatch.check(tmp_path).verdict == "ok"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda folder: Watcher(folder, model="net"), "torch.nn.Module"),
        (lambda folder: Watcher(folder, model=Net(), optimizer="adam"), "optimizer"),
        (lambda folder: Watcher(folder, activations="0"), "model="),
        (lambda folder: Watcher(model=Net(), weights="0"), "dirpath"),
        (lambda folder: Watcher(folder, model=Net(), weights="0.wieght"), "0.weight"),
        (lambda folder: Watcher(folder).step(torch.ones(3)), "one number"),
        (lambda folder: Watcher(folder).save([1], folder / "a.pt", 1), "state_dict"),
        (lambda folder: Watcher(folder).save(Net(), 1, folder / "a.pt"), "state, path, step"),
        (lambda folder: Watcher(folder).save({"step": 1}, folder / "a.safetensors", 1), "only tensors"),
    ],
)
def test_bad_arguments(tmp_path, call, words):
    with pytest.raises(ckptwatch.UsageError, match=words):
        call(tmp_path)
    assert not list(tmp_path.iterdir())

"""A bad step is told with its batch and its origin, and acted on without waiting for a save."""

import copy
import pickle

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint

import ckptwatch
from benchmarks.incidents.cases import CASES
from benchmarks.incidents.training import score
from tests.monitor.steps.support import Faulty, Longer, Loop, fit, outcomes, places, said, watch_with
from tests.training import At, is_finite, loader, poison, trainer_for


def test_a_run_that_stops_saving_because_of_a_nan_is_an_error_while_it_trains(tmp_path, caplog, cli):
    class Validated(Faulty):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

        def val_dataloader(self):
            return loader(1)

    told = []
    saving = ModelCheckpoint(monitor="val_loss")
    looking = At(73, lambda *_: told.extend(said(caplog)))
    fit(tmp_path, watch := watch_with(), saving, looking, model=Validated("forward", 23), epochs=8)
    assert outcomes(watch.reports) == [(10, "ok"), (20, "ok")]
    assert "BAD STEP at step 23 (epoch 2, batch 3)" in told[0] and "is not known" in told[0]
    assert "non-finite" in told[1] and f"Resume from: {saving.best_model_path}" in told[1]
    assert said(caplog) == told

    outcome = cli("check", tmp_path, "--json")
    assert (outcome.status, outcome.json["verdict"]) == (1, "error")
    assert outcome.json["resume_from"] == {"step": 20, "path": saving.best_model_path}
    assert outcome.json["first_bad_step"] == outcome.json["live_checks"][0]["step"] <= 73
    (incident,) = outcome.json["incidents"]
    expected = {"step": 23, "epoch": 2, "batch": 3, "rank": 0, "phase": "forward", "layer": None}
    assert incident.items() >= {**expected, "action": "warn"}.items()


def test_on_error_acts_on_a_run_that_never_saves(tmp_path):
    trainer = trainer_for(tmp_path, watch_with({"on_error": "raise"}), epochs=9, enable_checkpointing=False)
    with pytest.raises(ckptwatch.BadCheckpointError, match="no save to resume from") as raised:
        trainer.fit(Faulty("backward", 5))
    assert trainer.global_step <= 55 and raised.value.resume_from is None


@pytest.mark.parametrize("action", ["stop", "raise"])
@pytest.mark.parametrize(("phase", "layer"), [("input", None), ("forward", "net.4"), ("backward", "net.4")])
def test_stop_and_raise_end_the_run_on_sound_weights(tmp_path, phase, layer, action, both_ways_of_measuring):
    class Noting(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            self.before = copy.deepcopy(module.state_dict())
            self.hooks = [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.net]

    model = Faulty(phase, 13)
    trainer = trainer_for(tmp_path, noting := Noting(), watch := watch_with({"on_bad_step": action}))
    if action == "raise":
        with pytest.raises(ckptwatch.BadCheckpointError, match=layer or "in sample 3") as raised:
            trainer.fit(model)
        assert raised.value.resume_from == watch.resume_from and watch.resume_from.path in str(raised.value)
    else:
        trainer.fit(model)
    assert places(watch) == places(ckptwatch.check(tmp_path)) == [(13, 3, phase, layer)]
    assert trainer.global_step == 14 and is_finite(watch.resume_from.path)
    torch.testing.assert_close(model.state_dict(), noting.before, rtol=0, atol=0)
    assert noting.hooks == [0, 0, 0, 0, 1] == [len(part._forward_hooks) for part in model.net]


def test_ignore_only_records(tmp_path, caplog):
    policy = {"on_bad_step": "ignore", "on_error": "ignore", "on_warning": "ignore"}
    fit(tmp_path, watch := watch_with(policy), model=Faulty("input", 3), epochs=1)
    assert places(watch) == [(3, 3, "input", None)] and said(caplog) == []


def test_without_the_trace_a_run_still_gets_a_verdict(tmp_path):
    watch = watch_with({"steps": {"enabled": False}})
    fit(tmp_path, watch, model=Faulty("input", 3), epochs=1, enable_checkpointing=False)
    assert watch.incidents == [] and outcomes(watch.live_checks) == [(10, "error")]


@pytest.mark.parametrize("keeps", [False, True])
def test_a_batch_is_written_only_if_the_policy_says_so(tmp_path, caplog, keeps):
    watch = watch_with({"steps": {"keep_batch": keeps}})
    fit(tmp_path, watch, model=Faulty("input", 5), enable_checkpointing=False)
    (incident,) = watch.incidents
    assert [str(file) for file in tmp_path.rglob("*.pt")] == ([incident.batch_file] if keeps else [])
    assert (incident.batch_file or "steps.keep_batch: true") in said(caplog)[1]
    if keeps:
        inputs, labels = torch.load(incident.batch_file, weights_only=True)
        assert inputs.isnan().nonzero().tolist() == [[3, 2]] and labels.shape == (16,)


def test_a_step_whose_nan_makes_the_user_s_own_code_raise(tmp_path):
    class Strict(Faulty):
        def on_after_backward(self):
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0, error_if_nonfinite=True)

    with pytest.raises(RuntimeError, match="non-finite"):
        fit(tmp_path, watch_with(), model=Strict("input", 13))
    assert places(ckptwatch.check(tmp_path)) == [(13, 3, "input", None)]


def test_batches_that_a_hook_cuts_short_hide_no_later_step(tmp_path):
    class Impatient(Faulty):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 and self.current_epoch < 3 else None

    fit(tmp_path, watch := watch_with(), model=Impatient("backward", 18), enable_checkpointing=False)
    assert places(watch) == [(18, 9, "backward", "net.4")]


def test_no_layer_is_named_where_compilation_hides_their_order(tmp_path):
    class Compiled(Longer):
        def training_step(self, batch, batch_idx):
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            return loss + (loss - loss.detach()).square().sqrt() if batch_idx == 5 else loss

    torch.compiler.reset()
    model = Compiled()
    model.net = torch.compile(model.net, backend="aot_eager")
    fit(tmp_path, watch := watch_with(), model=model, epochs=1)
    assert places(watch) == [(5, 5, "backward", None)] and "detect_anomaly" in watch.incidents[0].advice


def test_a_warm_up_and_a_restart_of_the_rate_are_no_incidents(tmp_path):
    class Restarting(Longer):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 10.0 ** (step % 7 - 6))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    fit(
        tmp_path,
        watch := watch_with({"on_bad_step": "raise"}),
        model=Restarting(),
        enable_checkpointing=False,
    )
    assert watch.incidents == []


SAMPLE = [case for case in CASES if not case.strategy][4::7]


@pytest.mark.parametrize("case", SAMPLE, ids=lambda case: case.name)
def test_some_cases_of_the_benchmark(tmp_path, case, both_ways_of_measuring):
    row = score(case, "warn", 0, tmp_path)
    assert row["exact"] and row["phase"] and not row["wrong layer"], row


@pytest.mark.parametrize("action", ["warn", "raise"])
def test_the_callback_and_the_trainer_can_be_copied_in_the_middle_of_a_run(tmp_path, action):
    def take_copies(trainer, module):
        copies.extend([copy.deepcopy(watch), pickle.loads(pickle.dumps(watch))])
        assert b"ckptwatch.monitor.steps" not in pickle.dumps((watch, trainer.optimizers, module.net))

    copies = []
    watch = watch_with({"on_bad_step": action})
    trainer = fit(tmp_path, watch, At(7, take_copies), epochs=1)
    trainer.callbacks.pop(1)
    copies += [copy.deepcopy(trainer).callbacks[0], pickle.loads(pickle.dumps(trainer)).callbacks[0]]
    assert [each.policy for each in copies] == [watch.policy] * 4
    fit(tmp_path / "again", copies[1], epochs=1)
    assert outcomes(copies[1].reports) == outcomes(watch.reports) == [(10, "ok")]


# A plain loop


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_loop_s_last_step_is_among_its_incidents(tmp_path, caplog, accumulation):
    watcher = Loop(tmp_path, accumulation=accumulation).train(24, bad_batch=23)
    assert places(watcher) == [(23 // accumulation, 3, "input", None)] and "BAD STEP" in said(caplog)[0]
    watcher.close()
    watcher.close()
    assert outcomes(watcher.live_checks) == [(24 // accumulation, "error")]
    assert places(ckptwatch.check(tmp_path)) == places(watcher) and len(watcher.incidents) == 1


def test_a_loop_that_breaks_before_the_update(tmp_path):
    loop = Loop(tmp_path)
    loop.train(12)
    loop.backward(is_bad=True)
    assert places(loop.watcher) == [(12, 2, "input", None)] and loop.watcher.incidents[0].applied is None


def test_reading_the_incidents_at_every_step_changes_nothing(tmp_path):
    loop = Loop(tmp_path)
    seen = []
    loop.optimizer.register_step_pre_hook(lambda *_: seen.append(len(loop.watcher.incidents)))
    watcher = loop.train(40, bad_batch=35)
    watcher.close()
    assert places(watcher) == [(35, 5, "input", None)] and watcher.live_checks[-1].step == 40
    assert seen == [0] * 35 + [1] * 5


def test_a_loop_is_told_within_fifty_steps_without_being_asked(tmp_path, caplog):
    Loop(tmp_path).train(55, bad_batch=5)
    bad_step, error = said(caplog)
    assert "BAD STEP at step 5" in bad_step and "non-finite" in error
    assert ckptwatch.check(tmp_path).verdict == "error"


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_loop_stops_or_raises_on_sound_weights(tmp_path, accumulation):
    loop = Loop(tmp_path / "stop", {"on_bad_step": "stop"}, accumulation=accumulation)
    assert places(loop.train(30, bad_batch=13)) == [(13 // accumulation, 3, "input", None)]
    assert loop.count == 14 and all(value.isfinite().all() for value in loop.net.state_dict().values())

    loop = Loop(tmp_path / "raise", {"on_bad_step": "raise"}, accumulation=accumulation)
    loop.train(13)
    loop.net[2].register_forward_hook(lambda module, inputs, output: output.log() * 0)
    with pytest.raises(ckptwatch.BadCheckpointError, match="2 was the first module"):
        loop.train(30)
    assert places(loop.watcher) == [(13 // accumulation, 3, "forward", "2")]


def test_a_watcher_without_a_model_tells_a_bad_loss(tmp_path):
    watcher = ckptwatch.Watcher(tmp_path)
    for loss in (1.0, 0.9, float("nan"), float("nan")):
        watcher.step(loss)
    watcher.close()
    assert places(watcher) == [(2, None, "forward", None)]
    assert places(ckptwatch.check(tmp_path)) == places(watcher) and ckptwatch.check(tmp_path).verdict != "ok"


def test_weights_that_were_broken_before_the_batch_get_their_own_advice(tmp_path):
    watch = watch_with({"on_bad_step": "stop"})
    fit(tmp_path, watch, At(6, poison), epochs=1)
    (incident,) = watch.incidents
    assert "These weights held NaN or Inf already" in incident.message
    assert incident.advice.startswith("The batch is not the cause.")


def test_the_file_to_resume_from_is_from_before_a_spike_that_has_ruined_the_moments(tmp_path):
    class Spiking(Longer):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1e6 if self.global_step == 25 else 1)

    fit(tmp_path, watch := watch_with(), model=Spiking(), epochs=5)
    assert [finding.rule for finding in watch.reports[-1].findings] == ["runaway-moments"]
    assert watch.resume_from.step == 20

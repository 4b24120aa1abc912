"""The callback in the real Trainer."""

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import EarlyStoppingCallback, Trainer

import ckptwatch
from ckptwatch.history import open_history
from ckptwatch.huggingface import CkptWatch
from tests.integrations.huggingface.trainers import (
    MLP,
    After,
    arguments,
    break_next_batch,
    have_same_weights,
    llama,
    lora,
    poison,
    rows,
    saves_in,
    train,
    trainer_for,
    verdicts,
)
from tests.versions.features import require

HEALTHY = [(4, "ok"), (8, "ok"), (12, "ok")]
EVALUATED = {"eval_strategy": "steps", "eval_steps": 4}


def rules_in(reports):
    return {finding.rule for report in reports for finding in report.findings if finding.severity != "note"}


@pytest.mark.parametrize("policy", ["default", "autopilot"])
def test_a_healthy_run_is_the_same_bit_for_bit_and_keeps_nothing(tmp_path, caplog, monkeypatch, policy):
    options = {"save_total_limit": 1, "gradient_accumulation_steps": 3, **EVALUATED}
    alone = train(tmp_path / "alone", **options)
    monkeypatch.setattr("ckptwatch.util.paths.duplicate", pytest.fail)
    watch = CkptWatch(policy, weights=f"{MLP}.weight", activations=MLP)
    watched = train(tmp_path / "run", watch, **options)

    assert have_same_weights(alone.model, watched.model)
    assert verdicts(watch) == HEALTHY and not watch.incidents and not watch.live_checks
    assert [report.not_checked for report in watch.reports[1:]] == [[], []]
    assert not [record for record in caplog.records if record.name == "ckptwatch"]
    assert saves_in(tmp_path / "run") == ["checkpoint-12"]
    assert watch.resume_from.path == str(tmp_path / "run/checkpoint-12")
    assert list(watch.reports[-1].metrics) == ["eval_loss"]
    assert watch.dirpath == str(tmp_path / "run/ckptwatch")
    exported = np.load(tmp_path / f"run/ckptwatch/weights/step=12/{MLP}.weight.npy")
    assert np.array_equal(exported, watched.model.get_submodule(MLP).weight.detach())
    assert np.load(tmp_path / f"run/ckptwatch/activations/step=12/{MLP}.npy").shape == (4, 8, 32)
    assert not {"training_step", "_save_checkpoint"} & vars(watched).keys()


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_trace_has_the_loss_of_each_step_and_its_gradient_before_clipping(tmp_path, accumulation):
    options = {"gradient_accumulation_steps": accumulation, "max_grad_norm": 0.01, "logging_steps": 1}
    trainer = train(tmp_path, CkptWatch(), max_steps=6, **options)
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    curves = open_history(tmp_path).trace().curves
    assert curves.step.tolist() == list(range(6)) and curves.grad_norm.min() > 0.1
    assert curves.loss == pytest.approx([entry["loss"] for entry in logged], abs=1e-4)
    assert curves.grad_norm == pytest.approx([entry["grad_norm"] for entry in logged], rel=1e-4)


def test_a_gradient_scaler_is_divided_out(tmp_path):
    trainer = trainer_for(tmp_path, CkptWatch(), max_steps=4, logging_steps=1)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate makes one only on a GPU.
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer)
    trainer.train()
    logged = [entry["grad_norm"] for entry in trainer.state.log_history if "loss" in entry]
    assert open_history(tmp_path).trace().curves.grad_norm == pytest.approx(logged, rel=1e-4)


def test_the_loss_is_that_of_a_subclass(tmp_path):
    class Shifted(Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(**inputs).loss + 100

    train(tmp_path, CkptWatch(), cls=Shifted, max_steps=4)
    assert open_history(tmp_path).trace().curves.loss.min() > 100


@pytest.mark.parametrize("make_model", [llama, lora])
def test_a_nan_run_with_one_save_resumes_from_the_kept_folder(tmp_path, cli, make_model):
    options = {"save_total_limit": 1, "max_steps": 16}
    sound = train(tmp_path / "sound", model=make_model(), **options)
    run = tmp_path / "run"
    train(run, After(10, poison), watch := CkptWatch(), model=make_model(), **options)
    assert verdicts(watch) == [(4, "ok"), (8, "ok"), (12, "error"), (16, "error")]
    assert saves_in(run) == ["checkpoint-16", "ckptwatch-step=8"]
    assert [incident.step for incident in watch.incidents] == [10]

    kept = ckptwatch.resume_from(run)
    checked = cli("check", run, "--json")
    assert kept == watch.resume_from.path == checked.json["resume_from"]["path"] and checked.status == 1
    assert cli("report", run, "-o", tmp_path / "report.html").status == 0

    resumed = train(run, watch := CkptWatch(), model=make_model(), resume=kept, **options)
    assert have_same_weights(resumed.model, sound.model)
    assert verdicts(watch) == [(12, "ok"), (16, "ok")] and watch.reports[0].not_checked == []
    assert (ckptwatch.check(run).verdict, ckptwatch.check(run).other_runs) == ("ok", [])
    assert ckptwatch.resume_from(run) == str(run / "checkpoint-16")


def test_a_resume_from_the_newest_folder_is_stopped_if_that_is_nan(tmp_path):
    train(tmp_path, After(6, poison), CkptWatch(), max_steps=8, save_total_limit=1)
    with pytest.raises(ckptwatch.BadCheckpointError, match=r"ckptwatch-step=4-\w+\.kept"):
        train(tmp_path, CkptWatch({"on_error": "raise"}), resume=True)


@pytest.mark.parametrize("was_watched", [True, False])
def test_a_resume_that_skips_a_layer_is_named(tmp_path, was_watched):
    class Forgetful(Trainer):
        def _load_from_checkpoint(self, *args):
            fresh = copy.deepcopy(self.model.get_submodule(MLP).state_dict())
            super()._load_from_checkpoint(*args)
            self.model.get_submodule(MLP).load_state_dict(fresh)

    train(tmp_path, *[CkptWatch()] * was_watched)
    train(tmp_path, watch := CkptWatch(), cls=Forgetful, resume=str(tmp_path / "checkpoint-8"))
    finding = watch.reports[0].findings[0]
    assert (finding.rule, finding.tensors) == ("resume-mismatch", [f"{MLP}.weight"])


def test_the_trainer_may_restore_its_callbacks(tmp_path):
    options = {"restore_callback_states_from_checkpoint": True, "load_best_model_at_end": True, **EVALUATED}
    train(tmp_path, CkptWatch(), EarlyStoppingCallback(3), **options)
    watch = CkptWatch("strict")
    train(tmp_path, watch, EarlyStoppingCallback(3), resume=str(tmp_path / "checkpoint-8"), **options)
    assert verdicts(watch) == [(12, "ok")]


def test_loading_the_best_model_is_no_rollback(tmp_path):
    best_is_first = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "per_device_train_batch_size": 16}
    stop = After(14, lambda _: setattr(trainer.control, "should_training_stop", True))
    watch = CkptWatch({"rules": {"wrong-direction": "off"}})
    trainer = trainer_for(tmp_path, stop, watch, max_steps=16, save_total_limit=1, **best_is_first, **options)
    trainer.train()
    trainer.save_model()
    assert verdicts(watch) == [*HEALTHY, (14, "ok")] and not watch.live_checks
    assert saves_in(tmp_path) == ["checkpoint-4"]
    assert ckptwatch.check(tmp_path).verdict == "ok"
    assert ckptwatch.resume_from(tmp_path) == str(tmp_path / "checkpoint-4")


def test_the_last_weights_are_judged_before_the_best_replace_them(tmp_path):
    def poison_and_stop(model):
        poison(model)
        trainer.control.should_training_stop = True

    watch = CkptWatch()
    trainer = trainer_for(
        tmp_path, After(6, poison_and_stop), watch, load_best_model_at_end=True, **EVALUATED
    )
    trainer.train()
    assert [(check.step, check.verdict) for check in watch.live_checks] == [(6, "error")]


def test_a_bad_batch_is_found_and_skipped_under_accumulation(tmp_path):
    watch = CkptWatch("autopilot")
    train(tmp_path, After(9, break_next_batch), watch, gradient_accumulation_steps=2)
    (incident,) = watch.incidents
    assert (incident.step, incident.epoch, incident.batch) == (9, 1, 2)
    assert (incident.phase, incident.layer, incident.action) == ("forward", MLP, "skip")
    assert verdicts(watch) == HEALTHY


@pytest.mark.parametrize("make_model", [llama, lora])
def test_autopilot_goes_back_to_the_last_good_save(tmp_path, make_model):
    watch = CkptWatch("autopilot")
    options = {"model": make_model(), "max_steps": 20, "save_total_limit": 1}
    trainer = train(tmp_path, After(12, poison), watch, **options)
    (recovery,) = [incident for incident in watch.incidents if incident.action == "recover"]
    assert "save at step 8" in recovery.message
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert ckptwatch.check(tmp_path).verdict == "ok" and saves_in(tmp_path) == ["checkpoint-20"]


def test_an_error_stops_the_run_at_its_save(tmp_path):
    trainer = train(tmp_path, After(8, poison), CkptWatch({"on_error": "stop"}))
    assert trainer.state.global_step == 8


def test_a_planned_change_is_a_note(tmp_path):
    def reinitialise(model):
        model.get_submodule(MLP).weight.normal_(std=0.5)

    surprised = CkptWatch()
    train(tmp_path / "surprised", After(18, reinitialise), surprised, max_steps=20)
    told = CkptWatch()
    train(
        tmp_path / "told",
        After(18, lambda model: (told.expect("reset"), reinitialise(model))),
        told,
        max_steps=20,
    )
    assert rules_in(surprised.reports) and not rules_in(told.reports)


def test_an_exception_leaves_a_verdict_and_the_trainer_as_it_was(tmp_path):
    def poison_and_raise(model):
        poison(model)
        raise ZeroDivisionError

    trainer = trainer_for(tmp_path, After(6, poison_and_raise), watch := CkptWatch())
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert [(check.step, check.verdict) for check in watch.live_checks] == [(6, "error")]
    assert "training_step" not in vars(trainer) and "backward" not in vars(trainer.accelerator)


@pytest.mark.parametrize(
    "part",
    ["session.SavedFolder", "session.Options.monitor", "trainer.live_model", "compat.checkpoint_folder"],
)
def test_a_failing_part_harms_no_run(tmp_path, monkeypatch, caplog, part):
    alone = train(tmp_path / "alone", max_steps=8)
    monkeypatch.setattr(f"ckptwatch.integrations.huggingface.{part}", None)
    watched = train(tmp_path / "run", watch := CkptWatch(), max_steps=8, save_total_limit=1)
    assert have_same_weights(alone.model, watched.model) and "could not" in caplog.text
    assert "checkpoint-8" in saves_in(tmp_path / "run")
    if part != "trainer.live_model":
        assert "ok" not in [report.verdict for report in watch.reports]


def test_the_events_go_to_the_trainers_tensorboard(tmp_path):
    train(tmp_path, CkptWatch(), report_to=["tensorboard"], logging_steps=4)
    (events,) = tmp_path.rglob("events.out.*")
    board = EventAccumulator(str(events)).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [4, 8, 12]
    assert [event.step for event in board.Scalars("ckptwatch/verdict")] == [4, 8, 12]


def test_a_callback_can_be_added_late_reused_and_pickled(tmp_path):
    watch = pickle.loads(pickle.dumps(CkptWatch()))
    trainer = trainer_for(tmp_path, max_steps=4)
    trainer.add_callback(watch)
    trainer.train()
    (first,) = watch.reports
    trainer.train()
    assert verdicts(watch) == [(4, "ok")] and watch.reports[0].id != first.id
    assert copy.deepcopy(watch).reports == []

    require("transformers", "5", "A Trainer that lets go of its model")
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None


def test_a_wrong_pattern_fails_before_the_first_batch(tmp_path):
    with pytest.raises(ckptwatch.PatternError, match="lm_head"):
        train(tmp_path, CkptWatch(weights="lm_haed.weight"))


def test_each_trainer_names_its_own_callback(tmp_path):
    from tests.training import fit

    with pytest.raises(ckptwatch.UsageError, match=r"use ckptwatch\.huggingface\.CkptWatch"):
        trainer_for(tmp_path, ckptwatch.CkptWatch())
    require("pytorch-lightning", "2.6", "A Trainer that lets a foreign callback speak")
    with pytest.raises(ckptwatch.UsageError, match=r"use ckptwatch\.CkptWatch"):
        fit(tmp_path, CkptWatch())


def test_trls_sft_trainer(tmp_path):
    trl = pytest.importorskip("trl")
    import datasets
    import peft
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    trainer = trl.SFTTrainer(
        llama(),
        trl.SFTConfig(**arguments(tmp_path, max_steps=16, save_total_limit=1, gradient_accumulation_steps=2)),
        train_dataset=datasets.Dataset.from_list(
            [{"input_ids": row["input_ids"].tolist()} for row in rows()]
        ),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0"),
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
        callbacks=[After(14, poison), watch := CkptWatch(activations="*.mlp")],
    )
    trainer.train()
    assert verdicts(watch) == [*HEALTHY, (16, "error")] and watch.reports[2].not_checked == []
    assert saves_in(tmp_path) == ["checkpoint-16", "ckptwatch-step=12"]


def test_an_interrupted_evaluation_leaves_no_profiling_function(tmp_path):
    def draw_or_interrupt(module, inputs):
        torch.rand(1)
        if sys.getprofile():
            raise KeyboardInterrupt

    model = llama()
    model.register_forward_pre_hook(draw_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, CkptWatch(), model=model, **EVALUATED)
    assert sys.getprofile() is None

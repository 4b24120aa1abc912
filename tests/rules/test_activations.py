"""Each rule on real layers' outputs: a fault, and what only looks like it."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from ckptwatch.activations.capture.arrays import CaptureWriter
from ckptwatch.activations.capture.isolation import undisturbed
from ckptwatch.activations.capture.layers import choose
from ckptwatch.activations.capture.observer import Observer
from ckptwatch.checkpoint.formats import live
from ckptwatch.policy import load_policy
from ckptwatch.rules.engine import judge
from ckptwatch.rules.past import Past
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.schema.findings import Report
from ckptwatch.schema.snapshot import Snapshot


class Apply(nn.Module):
    """Lets a test change activations and leave the weights alone."""

    def __init__(self):
        super().__init__()
        self.change = lambda x: x

    def forward(self, x):
        return self.change(x)


class Run:
    """Saves of `first -> spot -> gate -> last`, 100 steps apart."""

    def __init__(self, gate=nn.Identity, end=nn.Identity, policy=None, saves=3, dtype=torch.float32):
        torch.manual_seed(0)
        layers = {"first": nn.Linear(8, 40), "spot": Apply(), "gate": gate(), "last": nn.Linear(40, 4)}
        self.model, self.x = nn.Sequential(), torch.randn(32, 8).to(dtype)
        for name, layer in (layers | {"end": end()}).items():
            self.model.add_module(name, layer.to(dtype))
        self.settings, self.past, self.step, self.layers = load_policy(policy).settings, Past(), 0, "*"
        for _ in range(saves):
            assert not self.save()

    def save(self, change=None, **facts):
        """The findings, as `{rule: finding}`."""
        self.model.spot.change = change or self.model.spot.change
        self.step += 100
        observer = Observer(self.model, choose(self.model, self.layers), len(self.x))
        with undisturbed(self.model), observer.watching(CaptureWriter(None, 0, {})):
            observer.returned(self.model, self.model(self.x))
        with torch.no_grad():
            self.model.first.weight += 0.002  # Weights that stand still are a finding of their own.
        items = [Item(name, live.wrap(value)) for name, value in self.model.state_dict().items()]
        tensors = {stats.name: stats for stats in scan(items)}
        snapshot = Snapshot(self.step, tensors=tensors, capture=replace(observer.capture(), **facts))
        blank = Report(str(self.step), None, self.step, 0, None, "ok")
        self.report = judge(snapshot, self.past, self.settings, blank)
        self.past = self.past.after(snapshot, self.report)
        assert not [line for line in self.report.not_checked if "failed" in line]
        return {item.rule: item for item in self.report.findings if item.rule != "not-learning"}


def only(findings, rule, severity="warning"):
    assert [(item.rule, item.severity) for item in findings.values()] == [(rule, severity)]
    return findings[rule]


def fill(count, value):
    return lambda x: torch.where(torch.arange(40) < count, value, x)


@pytest.mark.parametrize("saves", [0, 2])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_first_non_finite_layer_is_named(value, saves):
    finding = only(Run(saves=saves).save(fill(1, value)), "non-finite-activation", "error")
    assert finding.tensors == ["spot"] and "not watched" not in finding.message


def test_a_source_that_is_not_watched_is_pointed_out():
    run = Run()
    run.layers = ["last", "end"]
    finding = only(run.save(fill(1, torch.nan)), "non-finite-activation", "error")
    assert finding.tensors == ["last"] and "not watched" in finding.message


def test_nan_weights_stay_one_error_and_the_layer_is_noted():
    run = Run()
    run.model.last.weight.data[0, 0] = torch.nan
    found = run.save()
    assert {rule: item.severity for rule, item in found.items()} == {
        "non-finite": "error",
        "non-finite-activation": "note",
    }
    assert found["non-finite-activation"].tensors == ["last"]


def test_masks_and_nan_that_the_model_always_discards_pass():
    masked = Run(gate=lambda: nn.Softmax(-1), saves=0)
    assert not masked.save(fill(9, -torch.inf)) and not masked.save()
    discarded = Run(gate=Apply, saves=0)
    discarded.model.gate.change = torch.nan_to_num
    assert not discarded.save(fill(1, torch.nan)) and not discarded.save()


def test_a_new_nan_that_does_not_reach_the_output_is_a_warning_for_as_long_as_it_lasts():
    run = Run(gate=Apply)
    run.model.gate.change = torch.nan_to_num
    for findings in (run.save(fill(1, torch.nan)), run.save(), run.save()):
        assert only(findings, "non-finite-activation").first_step == 400
    assert not run.save(lambda x: x)


def test_nan_in_the_probe_input_is_not_blamed_on_the_model():
    run = Run(saves=0)
    run.x[0, 0] = torch.nan
    assert not run.save(finite_input=False) and not run.save(finite_input=False)
    assert any("probe input itself" in line for line in run.report.not_checked)


@pytest.mark.parametrize("gate", [nn.ReLU, lambda: nn.ReLU(inplace=True), nn.GELU, nn.SiLU, nn.ReLU6])
@pytest.mark.parametrize("count", [24, 40])
def test_dead_units_are_one_finding_for_as_long_as_they_last(gate, count):
    run = Run(gate)
    finding = only(run.save(fill(count, -9.0)), "dead-units")
    assert finding.tensors[:2] == ["spot", "gate"] and f"{count} of the 40 units" in finding.message
    for _ in range(8):
        assert only(run.save(), "dead-units").first_step == 400
    assert "dead-units" not in run.save(lambda x: x)


def test_a_layer_that_is_wholly_dead_needs_no_past():
    only(Run(nn.ReLU, saves=0).save(fill(40, -1.0)), "dead-units")


def test_layers_that_were_always_sparse_or_thin_out_slowly_pass():
    sparse, slow = Run(nn.ReLU, saves=0), Run(nn.ReLU)
    assert not any(sparse.save(fill(34, -1.0)) for _ in range(3))
    assert not any(slow.save(fill(count, -1.0)) for count in range(4, 29, 4))
    assert not Run(nn.LeakyReLU).save(fill(24, -0.5))


def test_a_slow_death_is_caught_in_the_end():
    run = Run(nn.ReLU)
    assert [bool(run.save(fill(count, -1.0))) for count in (8, 16, 24, 31, 37)] == [False] * 4 + [True]


@pytest.mark.parametrize("gate", [nn.Tanh, nn.Sigmoid, nn.Hardtanh])
def test_saturation(gate):
    assert only(Run(gate).save(lambda x: x * 60), "saturation").tensors[0] == "spot"


def test_a_confident_final_sigmoid_and_slow_saturation_pass():
    confident, slow = (
        Run(end=nn.Sigmoid, policy={"rules": {"activation-jump": {"severity": "ignore"}}}),
        Run(nn.Tanh),
    )
    assert not confident.save(lambda x: x * 500)
    assert not any(slow.save(lambda x, by=by: x * by) for by in (2, 3, 4.5, 6, 8, 11))


def test_an_output_that_stops_depending_on_the_input():
    run = Run()
    finding = only(run.save(lambda x: x[:1] + 0.001 * x), "constant-output")
    assert finding.tensors[0] == "spot" and "last" in finding.tensors and "first" not in finding.tensors


def test_an_output_that_never_varied_or_dips_early_passes():
    fixed, early = Run(saves=0), Run(saves=1)
    assert not any(fixed.save(lambda x: x[:1].expand_as(x)) for _ in range(4))
    assert not early.save(lambda x: x[:1] + 0.001 * x) and not early.save(lambda x: x)


def test_a_dip_that_lasts_is_a_collapse():
    run = Run(saves=1)
    assert [bool(run.save(lambda x: x[:1] + 0.001 * x)) for _ in range(4)] == [False, False, True, True]


@pytest.mark.parametrize("by", [30, 1 / 30])
def test_a_jump_in_scale_names_the_first_layer_once(by):
    run = Run()
    assert only(run.save(lambda x: x * by), "activation-jump").tensors[0] == "spot"
    assert not run.save()


def test_fast_growth_early_on_and_growth_from_zero_pass():
    early, adapter = Run(saves=0), Run(saves=0)
    assert not any(early.save(lambda x, by=by: x * by) for by in (0.01, 0.3, 5, 20))
    assert not any(adapter.save(lambda x, by=by: x * by) for by in (0, 0, 1, 3))


def test_another_probe_input_starts_a_new_history_and_says_so():
    run = Run()
    assert not run.save(lambda x: x * 30, input="other")
    assert any("input has changed" in line for line in run.report.not_checked)


def test_float16_nearing_its_limit():
    run = Run(dtype=torch.float16)
    assert only(run.save(fill(1, 40000.0)), "float16-limit").tensors[0] == "spot"
    assert [run.save()["float16-limit"].severity for _ in range(6)][-1] == "note"


def test_float16_heading_for_its_limit():
    run = Run(dtype=torch.float16, saves=0)
    assert [bool(run.save(fill(1, peak))) for peak in (3000.0, 7000.0, 16000.0)] == [False, False, True]


def test_large_values_pass_in_other_dtypes_with_room_to_spare_and_in_masks():
    assert not Run(dtype=torch.bfloat16, saves=0).save(fill(1, 40000.0))
    roomy, masked = (
        Run(dtype=torch.float16, saves=0),
        Run(lambda: nn.Softmax(-1), dtype=torch.float16, saves=0),
    )
    assert not any(roomy.save(fill(1, 25872.0)) for _ in range(3))
    assert not masked.save(fill(9, -65504.0))


def test_an_override_silences_one_layer():
    policy = {"overrides": [{"layers": ["spot", "gate"], "rules": {"dead-units": {"severity": "ignore"}}}]}
    assert not Run(nn.ReLU, policy=policy).save(fill(24, -1.0))

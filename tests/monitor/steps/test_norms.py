"""The trace holds the true gradient norms: unscaled, before clipping and after accumulation."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from torch import nn

from tests.monitor.steps.support import EPOCH, Longer, Loop, fit, float16, trace_in, true_norm, watch_with
from tests.training import At, loader

pytestmark = pytest.mark.usefixtures("both_ways_of_measuring")


class Oracle(Callback):
    """Measures each batch straight after its first backward pass. The last of a step has the whole sum."""

    def __init__(self):
        self.norms = {}
        self.losses = collections.defaultdict(list)

    def on_train_batch_start(self, trainer, *_):
        self.is_new = True

    def on_before_backward(self, trainer, module, loss):
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scale = scaler.get_scale() if scaler else 1
        if self.is_new:
            self.losses[trainer.global_step].append(
                loss.item() / self.scale * trainer.accumulate_grad_batches
            )

    def on_after_backward(self, trainer, module):
        if self.is_new:
            self.norms[trainer.global_step] = true_norm(module.parameters()) / self.scale
        self.is_new = False

    def assert_matches(self, curves):
        assert curves.step.tolist() == list(self.norms)
        norms = [norm if math.isfinite(norm) else math.nan for norm in self.norms.values()]
        np.testing.assert_allclose(curves.grad_norm, norms, rtol=1e-5)
        np.testing.assert_allclose(curves.loss, [np.mean(each) for each in self.losses.values()], rtol=1e-5)


class Fused(Longer):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, fused=True)


class Closure(Longer):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)


class Sparse(Longer):
    """An index that comes twice in a batch has two entries in the gradient, which must be added first."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 8, sparse=True)

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] + self.table(batch[1]), batch[1]), batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Manual(Longer):
    """It clips by itself, and returns no loss."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.clip_gradients(self.optimizers(), 0.01, "norm")
        self.optimizers().step()


class ManualClosure(Manual, Closure):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := Longer.training_step(self, batch, batch_idx))
            return loss

        self.optimizers().step(closure)


OVERFLOWING = 2.0**21
SETUPS = {
    "plain": (Longer, dict),
    "clipped": (Longer, lambda: {"gradient_clip_val": 0.01}),
    "accumulated": (Longer, lambda: {"accumulate_grad_batches": 4, "gradient_clip_val": 0.01}),
    "scaled": (Longer, lambda: {"plugins": float16(OVERFLOWING), "gradient_clip_val": 0.01}),
    "scaled and accumulated": (Longer, lambda: {"plugins": float16(), "accumulate_grad_batches": 3}),
    "scaled and fused": (Fused, lambda: {"plugins": float16(OVERFLOWING)}),
    "bfloat16": (Longer, lambda: {"precision": "bf16-true"}),
    "float64": (Longer, lambda: {"precision": "64-true"}),
    "closure": (Closure, dict),
    "sparse": (Sparse, dict),
    "manual": (Manual, dict),
    "manual and scaled": (Manual, lambda: {"plugins": float16(OVERFLOWING)}),
    "manual closure": (ManualClosure, dict),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_the_norms_are_true_and_training_is_bit_identical(tmp_path, setup):
    model, options = SETUPS[setup]
    watch = watch_with({"live_checks": {"every_n_steps": 1}})
    ends = []
    for callbacks in ([watch, oracle := Oracle()], []):
        trainer = fit(tmp_path, *callbacks, model=model(), epochs=2, enable_checkpointing=False, **options())
        ends.append((trainer.lightning_module.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*ends, rtol=0, atol=0)

    curves = trace_in(tmp_path).curves
    oracle.assert_matches(curves)
    assert curves.applied.tolist() == [math.isfinite(norm) for norm in oracle.norms.values()]
    assert watch.incidents == [] and not curves.non_finite.any()
    assert curves.applied[0] == ("scaled" not in setup or "accumulated" in setup)
    assert len(watch.live_checks) == 2 and not any(check.not_checked for check in watch.live_checks)


def test_each_of_two_optimizers_counts_with_the_gradients_that_it_used(tmp_path):
    class Adversaries(Manual):
        def training_step(self, batch, batch_idx):
            norms = []
            for optimizer, sign in zip(self.optimizers(), (1, -3), strict=True):
                optimizer.zero_grad()
                self.manual_backward(sign * Longer.training_step(self, batch, batch_idx))
                norms.append(true_norm(optimizer.param_groups[0]["params"]))
                optimizer.step()
            expected.append(math.hypot(*norms))

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.01) for part in (self.net[0], self.net[4])]

    expected = []
    fit(tmp_path, watch := watch_with(), model=Adversaries(), epochs=1)
    curves = trace_in(tmp_path).curves
    np.testing.assert_allclose(curves.grad_norm, expected, rtol=1e-5)
    assert curves.step.tolist() == list(range(0, 2 * EPOCH, 2)) and set(curves.applied) == {2}
    assert watch.incidents == []


@pytest.mark.parametrize("is_held", [True, False], ids=["held by the optimizer", "added to it"])
def test_a_layer_that_is_unfrozen_later(tmp_path, is_held):
    class Probing(Longer):
        def configure_optimizers(self):
            self.net[0].requires_grad_(False)
            return torch.optim.Adam((self.net if is_held else nn.ModuleList(list(self.net)[1:])).parameters())

    def unfreeze(trainer, module):
        module.net[0].requires_grad_(True)
        if not is_held:
            trainer.optimizers[0].add_param_group({"params": module.net[0].parameters()})

    fit(tmp_path, watch_with(), oracle := Oracle(), At(7, unfreeze), model=Probing(), epochs=2)
    trace = trace_in(tmp_path)
    oracle.assert_matches(trace.curves)
    layers = trace.layer_norms
    assert np.isnan(layers.norms[:, layers.layers.index("net.0")]).tolist() == [True] * 7 + [False] * 13
    np.testing.assert_allclose(np.nansum(layers.norms**2, axis=1) ** 0.5, trace.curves.grad_norm, rtol=1e-5)


Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass
class Sample:
    pair: Pair
    extras: object


def test_a_batch_of_any_structure(tmp_path):
    class Nested(Longer):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.global_step == 6:
                batch[0][[2, 9], 1] = torch.inf
            extras = ["text", None, 3, np.ones(2), torch.eye(2).to_sparse(), torch.zeros(0), torch.tensor(1j)]
            mask = torch.tensor([0, -torch.inf])
            extras += [extras, torch.ones(3, dtype=torch.bool), torch.tensor(2.0), iter(loader())]
            return {"mask": mask, "views": [Sample(Pair(*batch), extras)]}

        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch["views"][0].pair, batch_idx)}

    fit(tmp_path, watch := watch_with(), model=Nested(), epochs=1)
    (incident,) = watch.incidents
    assert incident.message.startswith("batch['views'][0].pair.image held NaN or Inf in samples 2, 9,")
    assert not watch.reports[0].not_checked


def test_a_step_that_skips_its_batch(tmp_path):
    class Skipping(Longer):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 4 else super().training_step(batch, batch_idx)

    fit(tmp_path, watch := watch_with(), model=Skipping(), epochs=1)
    assert watch.incidents == [] and watch.reports[0].verdict == "ok"
    assert np.isnan(trace_in(tmp_path).curves.loss).tolist() == [index == 4 for index in range(EPOCH)]


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("fused", [False, True], ids=["", "fused"])
@pytest.mark.parametrize("scaler", ["none", "named", "unnamed"])
def test_a_plain_loop(tmp_path, scaler, fused, accumulation):
    given = None if scaler == "none" else torch.amp.GradScaler("cpu", init_scale=OVERFLOWING)
    loop = Loop(
        tmp_path, scaler=given, names_scaler=scaler != "unnamed", fused=fused, accumulation=accumulation
    )
    loop.train(45).close()
    curves = trace_in(tmp_path).curves
    finite = list(filter(math.isfinite, loop.true_norms))
    assert (len(finite) < len(loop.true_norms)) == (scaler != "none")
    np.testing.assert_allclose(curves.grad_norm[curves.applied > 0], finite, rtol=1e-5)
    assert loop.watcher.incidents == [] and not curves.non_finite.any()
    assert [check.verdict for check in loop.watcher.live_checks] == ["ok"]

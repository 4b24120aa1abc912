"""Keep a bad step away from the weights, and use the sound weights to find where it began."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from ckptwatch.activations.origin import Origin, find_origin
from ckptwatch.monitor.steps.buffers import BufferCopies
from ckptwatch.monitor.steps.finder import Sighting
from ckptwatch.monitor.steps.reader import StepReader
from ckptwatch.monitor.steps.records import Batch, Pass, PassValues
from ckptwatch.monitor.steps.skipping import Skipper
from ckptwatch.util.log import Failures
from ckptwatch.util.text import listing

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from ckptwatch.monitor.request import LiveModel

_UNHEARD_OF = 1e4
"""A first gradient has no past to be compared with. Its norm is a few units in most runs, and a few
thousand where the loss is a sum. A run whose gradients are always beyond this loses just that one step."""


class _Flags(NamedTuple):
    """What is known of a pass. Each is true if it is so on any rank."""

    is_bad: bool = False
    wants_rerun: bool = False
    has_broken_gradients: bool = False
    follows_bad_pass: bool = False
    """Whether it was added to the gradients of a bad pass, which are still waiting for their update."""


class Guard:
    """Looks at each pass before its update, which costs one wait for the device and one small collective.

    The gradients of a bad pass are zeroed at once. So clipping, a GradScaler and the user's hooks meet
    nothing unusual, and an accumulation's further passes are judged by themselves. The update is skipped.

    Args:
        model: The model in training.
        reader: Has the measurements, and gets the sightings.
        is_shared: Whether other ranks run this guard too, pass for pass.
        failures: Gets the failures that must not keep one rank from the collective.
    """

    def __init__(self, model: LiveModel, reader: StepReader, is_shared: bool, failures: Failures) -> None:
        self.buffers = BufferCopies(model.module)
        """The adapter has it remember them at a point at which they are sound."""
        self.bad_passes = 0
        """How many it has found. All ranks count alike."""
        self.latest_bad_step = 0
        self.on_skip: Callable[[int], object] = lambda number: None
        """Gets the number of each optimizer whose update is skipped."""
        self.doubts_first_step = False
        """Whether a vast first gradient counts as a spike. That is worth a skipped step, but not a stop."""
        self._model = model
        self._reader = reader
        self._is_shared = is_shared
        self._failures = failures
        self._skipper = Skipper()
        self._previous: PassValues | None = None
        self._is_doomed = False
        """Whether a bad pass has gone into the gradients that the next update would use."""
        self._zeroed: list[tuple[torch.Tensor, weakref.ref[torch.Tensor]]] = []
        """Each parameter with the gradient that was zeroed. A loop that skips by itself discards those."""

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Call this before each batch."""
        self._skipper.follow(optimizers)

    def inspect(self, batch: Batch, one: Pass, rerun: Callable[[], object] | None) -> None:
        """Call this once the pass's gradients have been measured, and again before its first update."""
        if one.is_inspected or self._reader.ranks.are_apart:
            return
        sighting = None
        flags = _Flags()
        with self._failures.guard("look at a step"):
            sighting, flags = self._look_at(batch)
        flags = self._on_any_rank(flags)
        # Only an update shows that no unknown GradScaler deals with an overflow, so that is looked at again.
        is_undecided = self._reader.finder.may_hide_scaler and flags.has_broken_gradients and not flags.is_bad
        one.is_inspected = bool(one.updates) or not is_undecided
        self._is_doomed = flags.is_bad or flags.follows_bad_pass
        if not flags.is_bad:
            return

        batch.is_bad = True
        self.bad_passes += 1
        self.latest_bad_step = one.step
        with self._failures.guard("undo a bad step"):
            self._zero_gradients()
            self.buffers.restore()
        if flags.wants_rerun:
            with self._failures.guard("run a batch again"):
                self._explain(sighting, rerun)
        self._reader.share_at_once(sighting, one.step, batch.number)

    def skip_if_bad(self, one: Pass, optimizer: Optimizer) -> bool:
        """Before an update: have it skipped if a bad pass has gone into it. Returns whether that is so."""
        if not self._is_doomed and not one.updates[0].is_skipped:  # Several optimizers may share a pass.
            return False
        self._is_doomed = False
        self._zeroed = []
        self._skipper.skip(optimizer)
        self.on_skip(one.updates[-1].optimizer)
        return True

    def go_back(self) -> None:
        """An earlier save has been restored."""
        self.buffers.remember()
        self._previous = None

    def _look_at(self, batch: Batch) -> tuple[Sighting | None, _Flags]:
        reader = self._reader
        if self._previous:
            reader.finder.note_updates(self._previous)
        reader.window.fetch()
        (values,) = reader.window.read([batch], len(reader.parameters.names))
        one = values.passes[-1]
        self._previous = one
        sighting = self._vast_first_gradient(one) or reader.finder.inspect(values, one, is_guarded=True)
        kind = sighting and (sighting.phase, sighting.kind)
        return sighting, _Flags(
            is_bad=sighting is not None,
            wants_rerun=kind == ("forward", "non-finite"),
            has_broken_gradients=not math.isfinite(one.norm or 0.0),
            follows_bad_pass=self._is_doomed and self._are_zeroed_gradients_in_use(),
        )

    def _vast_first_gradient(self, one: PassValues) -> Sighting | None:
        if not self.doubts_first_step or not one.is_finite or one.norm is None:
            return None
        self.doubts_first_step = False
        if one.norm < _UNHEARD_OF:
            return None
        batch = one.batch
        message = f"The first gradient had a norm of {one.norm:.3g}, and no earlier step shows what is usual."
        return Sighting(batch.number, one.step, batch.epoch, batch.index, "backward", "spike", message, False)

    def _zero_gradients(self) -> None:
        self._zeroed = []
        for parameter in self._reader.parameters.trained:
            if parameter.grad is not None:
                with torch.no_grad():
                    parameter.grad.zero_()
                self._zeroed.append((parameter, weakref.ref(parameter.grad)))

    def _are_zeroed_gradients_in_use(self) -> bool:
        """Where there were none to zero, as while FSDP2 accumulates, they are taken to be."""
        kept = (
            gradient() is not None and parameter.grad is gradient() for parameter, gradient in self._zeroed
        )
        return not self._zeroed or any(kept)

    def _on_any_rank(self, flags: _Flags) -> _Flags:
        if not self._is_shared:
            return flags
        device = next(self._model.module.parameters()).device
        if device.type == "cpu" and dist.get_backend() == dist.Backend.NCCL:  # The parameters are offloaded.
            device = torch.device("cuda", torch.cuda.current_device())
        votes = torch.tensor(flags, dtype=torch.int32, device=device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        return _Flags(*map(bool, votes.tolist()))

    def _explain(self, sighting: Sighting | None, rerun: Callable[[], object] | None) -> None:
        """Run the batch again, and add what that shows. The forward pass may need every rank to do so."""
        origin = Origin()
        if rerun is not None:
            origin = find_origin(self._model.module, self._model.forward_context, rerun)
        if sighting is not None and sighting.phase == "forward":
            sighting.layer = origin.module
            sighting.had_broken_weights = bool(origin.broken_weights)
            sighting.message += f" {_describe(origin)}"


def _describe(origin: Origin) -> str:
    if origin.broken_weights:
        return f"These weights held NaN or Inf already: {listing(origin.broken_weights)}."
    if origin.module and origin.before:
        return f"Run again, it began in the code of {origin.module}, before its call of {origin.before}."
    if origin.module:
        return f"Run again, {origin.module} was the first module whose output was not finite."
    if origin.before:
        return f"Run again, it began outside any submodule, before the call of {origin.before}."
    if origin.has_finished:
        return (
            "Run again, every submodule's output was finite. So it began after them, as in the loss, or it "
            "depends on chance."
        )
    return "The module in which it began is not known, because the batch could not be run again."

"""Gather the facts of a run's set-up from the readers of its parts."""

from __future__ import annotations

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.optim import Optimizer

from ckptwatch.monitor.parts import ModelParts, without_ties
from ckptwatch.monitor.replicas import is_shard
from ckptwatch.monitor.request import LiveModel
from ckptwatch.monitor.setup import compat, losses, resumes, saves, schedules, settings
from ckptwatch.monitor.setup.graph import LossGraph
from ckptwatch.monitor.setup.modes import LayerModes
from ckptwatch.monitor.setup.parameters import LossParameters, OptimizerMembers, members_of
from ckptwatch.monitor.setup.randomness import Randomness
from ckptwatch.monitor.setup.running_state import RunningState
from ckptwatch.monitor.setup.shadows import Shadows, held_tensors
from ckptwatch.monitor.setup.targets import TargetChecks, has_targets_to_check
from ckptwatch.monitor.setup.tensors import unregistered
from ckptwatch.monitor.setup.validation import ValidationModes
from ckptwatch.schema.setup import Average, Discontinuities, Miswiring, Omissions, Refusal, Schedule, Setup
from ckptwatch.schema.snapshot import Snapshot

_FIRST_STEPS = 2
"""Each of an optimizer's first steps is looked at, since it takes two looks to tell what stands still."""
_SURVEY_EVERY = 512
"""The most steps between two walks over all layers and parameters. One also follows each `read`."""
_MODES_EVERY = 8
"""The steps between two looks at the train flags of the layers that the last survey found."""
_GRAPH_EVERY = 512
"""The steps between two walks over the loss's graph, which cost a few percent of a step."""
_GRAPHS_PER_STEP = 2
"""One for each network of a GAN. The further batches of an accumulation would add nothing."""


@dataclass(slots=True)
class _OptimizerSteps:
    """How far one optimizer has come since this process began to train."""

    steps: int = 0
    latest_step: int | None = None
    """The run's count at the latest of them."""
    next_survey: int = 0
    """The step that follows the latest `read`."""
    rate: schedules.RateCourse = field(default_factory=schedules.RateCourse)


class SetupReader:
    """Follows how a run is put together. It changes nothing, sets no hook and talks to no other rank.

    It waits for the device when it is made, in `read`, and at the second step after a resume.

    Args:
        model: The model, before its first optimizer step.
        resumed: The save that it and its optimizers have been restored from, if any.
    """

    def __init__(self, model: LiveModel, resumed: Snapshot | None = None) -> None:
        self.randomness = Randomness(model.module)
        """An adapter tells it of the first batch of each epoch."""
        self.validation = ValidationModes(model.module)
        """An adapter tells it of the first batches of each validation."""
        self._model = model
        self._is_whole = not model.hides_parameters and not any(map(is_shard, model.module.parameters()))
        """Whether this process holds all values of each parameter. If not, none is sampled."""
        self._progress: dict[int, _OptimizerSteps] = defaultdict(_OptimizerSteps)
        """By the optimizer's number."""
        self._rounds = 0
        """The steps of the optimizer that has taken the most."""
        self._graphs_in_round = 0
        self._miswirings: dict[Miswiring, tuple[int, ...]] = {}
        self._targets = TargetChecks()
        self._class_counts: set[int | None] = set()
        self._layer_settings = list(settings.of_layers(model.module))
        self._loss_parameters = LossParameters()
        self._members = OptimizerMembers()
        self._modes = LayerModes()
        self._running_state = RunningState(model.module, model.first_attributes)
        self._shadows = Shadows()
        for number, optimizer in enumerate(model.optimizers):
            self._progress[number].rate.note_groups(optimizer)
        self._first_schedules: list[tuple[object, Schedule]] = []
        """Each scheduler, as it stood at the first step."""
        self._omissions = Omissions()
        self._refusal: Refusal | None = None
        self._resumed = resumed
        self._discontinuities: Discontinuities | None = None
        if resumed:
            self._go_on_from(resumed)
        if self._is_whole:  # Now, since a wrong update may soon take an average far from its model.
            members = {id(each) for optimizer in model.optimizers for each in members_of(optimizer)}
            named = model.module.named_parameters()
            trainable = {name: each for name, each in named if each.requires_grad and id(each) in members}
            self._shadows.search(model, trainable, 0)

    def see_loss(self, loss: object) -> None:
        """Call this with each loss that is backpropagated, before or after its backward pass."""
        self.randomness.after_forward()
        is_due = self._rounds < _FIRST_STEPS or self._rounds % _GRAPH_EVERY == 0
        if not is_due or self._graphs_in_round >= _GRAPHS_PER_STEP or not isinstance(loss, torch.Tensor):
            return
        self._graphs_in_round += 1
        graph = LossGraph(loss)
        # A later batch may be an epoch's last and shorter one, in which another axis has that length.
        batch_size = self._model.plan.batch_size if self._rounds == 0 else None
        self._miswirings.update(losses.miswirings(graph, batch_size))
        self._targets.look(graph)
        self._class_counts.add(losses.class_count(graph))
        if self._is_whole:
            self._loss_parameters.look(graph.leaves(), self._model.module, self._rounds)
        if self._rounds == 0:
            _warn_of_what_torch_hides(graph)

    def before_step(self, optimizers: Sequence[Optimizer], number: int, step: int) -> None:
        """Call this when the gradients are ready for the optimizer of that number. `step` is the run's."""
        progress = self._progress[number]
        if progress.latest_step == step:  # L-BFGS computes its gradients many times in one step.
            return
        progress.latest_step = step
        progress.steps += 1
        progress.rate.add(optimizers[number])
        module = self._model.module
        count = progress.steps
        is_due = count == progress.next_survey or count % _SURVEY_EVERY == 0
        if is_due or count <= _FIRST_STEPS or self._members.needs_second_look(number):
            self._members.look(module, optimizers, number)
            self._modes.survey(module, self._members.trained[number], number)
        self._members.before_step(number)
        if count <= _FIRST_STEPS or count % _MODES_EVERY == 0:
            self._modes.look(number, step)
        if count == 1:
            self._at_first_step(optimizers, number)
        if count > self._rounds:
            self._rounds = count
            self._graphs_in_round = 0
            self._running_state.before_step(count)
            self._shadows.before_step(count)
            if count == _FIRST_STEPS:
                self._check_resumed_averages()

    def read(
        self, model: LiveModel, saved: Mapping[str, object] | None = None, parts: ModelParts | None = None
    ) -> Setup:
        """The facts so far. This waits for the device.

        Args:
            model: The model as it is now.
            saved: What is being written, if this is for a save. Otherwise the latest save's facts stand.
            parts: Those of the model, if the caller has them already.
        """
        parts = parts or ModelParts(model.module)
        self._model = model
        for progress in self._progress.values():
            progress.next_survey = progress.steps + 1
        trained = self._trained_parameters(parts) if self._is_whole else {}
        if trained:
            self._shadows.search(model, trained, self._rounds)
        if trained and saved is not None:
            self._shadows.look_at_save(saved, model, trained, self._rounds)
        averages = self._shadows.read(model, trained)
        discontinuities = self._discontinuities
        if saved is not None:
            self._read_save(saves.SavedContent(saved), parts, trained, averages)
            if self._rounds >= _FIRST_STEPS:
                self._discontinuities = None
        return Setup(
            unregistered=self._loss_parameters.read(model.module, model.optimizers),
            membership=self._members.read(model.module, model.optimizers),
            miswirings=self._miswirings | self._targets.read(),
            classes=next(iter(self._class_counts)) if len(self._class_counts) == 1 else None,
            settings=[*dict.fromkeys(settings.of_optimizers(model.optimizers)), *self._layer_settings],
            reseeded_epochs=self.randomness.repeated_epochs,
            untied=saves.untied_pairs(parts) if self._is_whole else [],
            omissions=self._omissions,
            refusal=self._refusal,
            plan=model.plan,
            rates=[self._progress[number].rate.record() for number in range(len(model.optimizers))],
            schedules=self._schedules(model.optimizers),
            modes=replace(
                self._modes.read(),
                validated_in_train_mode=self.validation.in_train_mode,
                dropout_in_validation=self.validation.dropout,
            ),
            averages=averages,
            resume=discontinuities,
        )

    def _go_on_from(self, saved: Snapshot) -> None:
        moments = resumes.misplaced_moments(self._model.module, self._model.optimizers, saved)
        self._discontinuities = Discontinuities(saved.step or 0, moments=moments)
        for number, rate in enumerate(saved.setup.rates if saved.setup else ()):
            if rate:
                self._progress[number].rate.first = rate.first

    def _schedules(self, optimizers: Sequence[Optimizer]) -> list[Schedule]:
        found = []
        for live in self._model.schedulers:
            schedule = schedules.schedule_of(live, optimizers)
            first = next((first for each, first in self._first_schedules if each is live.scheduler), None)
            found.append(schedules.since(first, schedule) if first else schedule)
        return found

    def _at_first_step(self, optimizers: Sequence[Optimizer], number: int) -> None:
        now = [schedules.schedule_of(live, optimizers) for live in self._model.schedulers]
        for live, schedule in zip(self._model.schedulers, now, strict=True):
            if schedule.optimizer == number:
                self._first_schedules.append((live.scheduler, schedule))
        rate = self._progress[number].rate.record()
        if self._resumed and self._discontinuities and rate:
            restarted = resumes.restarted_rates(self._resumed, now, number, rate.latest)
            rates = [*self._discontinuities.rates, *restarted]
            self._discontinuities = replace(self._discontinuities, rates=rates)

    def _check_resumed_averages(self) -> None:
        """Not at the first step, since an average may only be made, or first be updated, after it."""
        if self._resumed and self._resumed.setup and self._discontinuities:
            averages = self._resumed.setup.averages
            lost = resumes.lost_averages(averages, held_tensors(self._model), self._model.module)
            self._discontinuities = replace(self._discontinuities, averages=lost)

    def _trained_parameters(self, parts: ModelParts) -> dict[str, torch.Tensor]:
        """The model's parameters that an optimizer had gradients for, by name."""
        ids = self._members.trained_ids()
        return {name: each for name, each in without_ties(parts.parameters).items() if id(each) in ids}

    def _read_save(
        self,
        content: saves.SavedContent,
        parts: ModelParts,
        trained: dict[str, torch.Tensor],
        averages: list[Average],
    ) -> None:
        model = self._model
        self._refusal = None
        if content.refused and not saves.loads_without_restriction():
            has_resumed_past_it = self._resumed is not None
            self._refusal = Refusal(content.refused, model.has_own_loader or has_resumed_past_it)
        self._omissions = Omissions()
        if not trained or not content.tensors:  # A file for the optimizer alone lies beside the weights'.
            return

        hidden = self._hidden_trained(trained)
        running = self._running_state.candidates()
        shadows = self._shadows.matrices([average.name for average in averages if average.is_continuous])
        everything = {**running, **shadows, **hidden, **without_ties(parts.parameters)}
        absent = set(content.lacks(everything | without_ties(parts.buffers)))
        absent_ids = {id(tensor) for name, tensor in everything.items() if name in absent}
        # One file for each network and its optimizer is a usual way to save a GAN.
        whole_networks = [
            {id(member) for member in members}
            for members in self._members.trained.values()
            if absent_ids.issuperset(map(id, members)) and content.optimizers < len(model.optimizers)
        ]
        elsewhere = set().union(*whole_networks)
        has_own_names = any(map(content.has_name, trained))
        self._omissions = Omissions(
            trained=[
                name
                for name, each in (trained | hidden).items()
                if name in absent and id(each) not in elsewhere
            ],
            running=self._running_state.building_up(absent - shadows.keys()),
            averages=[name for name in shadows if name in absent],
            is_extract=bool(elsewhere) or not (content.optimizers or has_own_names),
        )

    def _hidden_trained(self, trained: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What an optimizer trains in the model's plain attributes, such as the layers in a list."""
        ids = self._members.trained_ids() - set(map(id, trained.values()))
        if not ids:
            return {}
        ids &= self._loss_parameters.ids()  # The loss never reads an optimizer's master weights.
        hidden = {
            id(each): (place.name, each)
            for place, each in unregistered(self._model.module)
            if id(each) in ids
        }
        return dict(hidden.values())


def _warn_of_what_torch_hides(graph: LossGraph) -> None:
    """An older torch shows less of a graph. That concerns the installation, so it is a Python warning."""
    hidden = []
    if not compat.SHOWS_SHAPES:
        hidden.append("the loss's shapes and axes")
    if not compat.SHOWS_SAVED_TENSORS and has_targets_to_check(graph):
        hidden.append("the range and the shift of the loss's targets")
    if hidden:
        with contextlib.suppress(UserWarning):  # Some programs turn warnings into errors.
            warnings.warn(
                f"ckptwatch cannot check {', or '.join(hidden)}, because torch {torch.__version__} doesn't "
                "show them. All other checks run. With torch 2.10 or later, these do too.",
                stacklevel=1,
            )

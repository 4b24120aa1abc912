"""Verdicts for a training loop of your own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ckptwatch.checkpoint import Source
from ckptwatch.history import History, is_run_id, new_run_id
from ckptwatch.integrations.lightning.compat import without_fabric
from ckptwatch.integrations.loop.destinations import destination_for, holds_only_optimizer
from ckptwatch.integrations.loop.joins import Joins
from ckptwatch.integrations.loop.model import (
    ddp_in,
    live_model,
    optimizers_in,
    ranks_of,
    scaler_in,
    schedulers_in,
)
from ckptwatch.integrations.loop.requests import content_of, request_for
from ckptwatch.integrations.loop.restart import Restart, find_restart
from ckptwatch.integrations.loop.trainee import trainee_for
from ckptwatch.integrations.results import RunResults
from ckptwatch.monitor.monitor import Monitor
from ckptwatch.monitor.options import Options
from ckptwatch.monitor.ranks import Ranks, Topic
from ckptwatch.monitor.replicas import holds_shards
from ckptwatch.monitor.request import LiveModel, Occasion, Role, SaveRequest
from ckptwatch.monitor.stale import stale_files
from ckptwatch.monitor.training import Training
from ckptwatch.monitor.writers import Destination
from ckptwatch.outputs.console import OnReport
from ckptwatch.outputs.dashboards.output import add_dashboards
from ckptwatch.outputs.dashboards.runs import active_mlflow, active_wandb
from ckptwatch.outputs.defaults import default_outputs
from ckptwatch.policy import PolicySource
from ckptwatch.scan import backends
from ckptwatch.schema.findings import Report
from ckptwatch.schema.incidents import Incident
from ckptwatch.util import paths
from ckptwatch.util.errors import UsageError
from ckptwatch.util.log import Failures, say
from ckptwatch.util.names import Patterns

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.amp import GradScaler
    from torch.optim import Optimizer

    from ckptwatch.integrations.loop.steps import LoopSteps

T = TypeVar("T")

_MEETING_EVERY = 32
"""A loop has no boundary of epochs. So after so many batches, its ranks see if a live check is overdue."""


class Watcher(RunResults):
    """Does for a plain PyTorch or Fabric loop what `CkptWatch` does for a Trainer.

    Call `step` before each optimizer step, and let `save` and `remove` write and delete the checkpoints. If
    the model's weights at the first step are those of a save in `dirpath`, that save's run is continued.

    Args:
        dirpath: The history folder, as a path or a URL. With None, the verdicts stay in memory.
        policy: A preset's name, the path of a YAML file, a dict or a `DictConfig`.
        run: A name for the run. If the folder has a run of that name, it is continued.
        rules: Rules of your own, as classes, instances or `module:Class` names.
        on_report: A function that gets the report of each save and live check, on rank 0.
        model: The module as you call it, with any wrapper of `torch.compile` or DDP. In a distributed run,
            make a `Watcher` on every rank.
        optimizer: The model's optimizer, or a list of them.
        scheduler: The learning-rate scheduler, or a list of them, to check its pace and its resumes.
        scaler: The loop's `GradScaler`. Without it, call `step` only after `scaler.unscale_`.
        average: A module with an average of the weights, which is saved too. A recovery restores it.
        weights: Name patterns of the tensors to export as `.npy` files at each save.
        activations: Name patterns of the modules whose outputs to capture at each save.
        probe: A function that gets the module and runs its forward pass for `activations`. Without it, a
            remembered training batch is used.

    Raises:
        UsageError: An argument or the policy is not valid, or a pattern matches nothing.
    """

    def __init__(
        self,
        dirpath: paths.PathLike | None = None,
        policy: PolicySource = None,
        *,
        run: str | None = None,
        rules: Iterable[Any] = (),
        on_report: OnReport | None = None,
        model: nn.Module | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scheduler: object = None,
        scaler: GradScaler | None = None,
        average: nn.Module | None = None,
        weights: Patterns | None = None,
        activations: Patterns | None = None,
        probe: Callable[[Any], object] | None = None,
    ) -> None:
        if run is not None and not is_run_id(run):
            raise UsageError(f"{run!r} cannot name a run. Use up to 100 letters, digits, '_', '-' and '.'.")
        self._options = Options.checked(policy, rules, weights, activations, probe, on_report)
        if model is None and (optimizer is not None or self._options.probe):
            raise UsageError("optimizer= and activations= need the module too. Pass it as model=.")
        if scheduler is not None and optimizer is None:
            raise UsageError("scheduler= needs its optimizer too. Pass it as optimizer=.")
        if dirpath is None and self._options.weights:
            raise UsageError("weights= writes arrays into the history folder. Name one as dirpath.")
        self.policy = self._options.policy
        self.should_stop = False
        """Set, on every rank, once something has gone wrong for which the policy says `stop`."""

        self._failures = Failures()
        schedulers = schedulers_in(scheduler)
        self._model = None if model is None else live_model(model, optimizers_in(optimizer), schedulers)
        self._ranks = ranks_of(self._model, self._failures) if self._model else Ranks()
        self._joins = Joins(None if model is None else ddp_in(model), self._ranks)
        self._root = None if dirpath is None else paths.normal(dirpath)
        self._trainee = trainee_for(self.policy, self._model, average, self._root)
        self._run_name = run
        self._has_begun = False
        """Whether the weights have been looked for in the history."""
        self._doubtful_restart: Restart | None = None
        """The first save will tell whether it is one."""
        self._has_stepped = False
        """Whether `step` has ever been called."""
        self._has_trained = False
        """Whether a step has been taken since the latest save."""
        self._has_found_place = run is None
        """Whether it is settled which recorded save, if any, the next one follows."""
        self._scaler = scaler_in(scaler, optimizer)
        self._leader_run: str | None = None
        self._monitor = self._new_monitor(run or new_run_id())
        backends.chooser.prepare()
        if self._model:
            self._options.attach(self._model.module, self._failures, self._model.hides_parameters)
            self._steps.attach(self._model)
            self._listen_for_probe_input()

    @property
    def incidents(self) -> list[Incident]:
        """The steps of the run that went wrong, oldest first. Reading this waits for the device.

        In a distributed run it doesn't, and the last few dozen steps are known only after `save` or `close`.
        """
        if self._has_stepped and self._ranks.size == 1:
            self._monitor.catch_up(self._steps.step)
        return super().incidents

    def step(
        self,
        loss: torch.Tensor | float,
        batch: object = None,
        *,
        epoch: int | None = None,
        batch_index: int | None = None,
    ) -> None:
        """Take in one training step. Call this after the backward pass and before `optimizer.step()`.

        Call it before any clipping, and under accumulation after every backward pass. It waits for the device
        only if the policy's `on_bad_step` is `skip`, `stop` or `raise`.

        Args:
            loss: The step's loss, as a tensor with one element or as a number.
            batch: The step's batch, in any structure. Without it, a bad input cannot be told.
            epoch: The epoch, for an incident to give.
            batch_index: The batch's index in its epoch, for an incident to give.

        Raises:
            BadCheckpointError: A step, a live check or the resumed save calls for `raise` under the policy.
        """
        self._steps.run_uncompiled(self._take_step, loss, batch, epoch, batch_index)

    def expect(self, reason: str) -> None:
        """Announce a planned change to the model, its data or its loss. Call this on every rank.

        Until the next save, surprises are notes and a spike is no incident. NaN is still an error.

        Args:
            reason: What is being done, such as "merged the adapter". The notes quote it.
        """
        self._begin()
        self._monitor.training.expect(str(reason))

    def close(self) -> None:
        """Call this when training ends. It reads the last steps, and judges the weights if they are unsaved.

        Raises:
            BadCheckpointError: The policy says `raise` for what this finds.
        """
        if not self._has_stepped:
            self._monitor.finish_outputs()
            return
        step = self._joins.meet("close", self._steps.step)
        self._steps.end_batch(self._monitor.training)
        self._steps.count_from(step)
        self._monitor.check_at_end(step, self._live_request)
        with self._failures.guard("check the last save"), self._monitor.reading() as history:
            self._monitor.flag_stale_files(stale_files(history, step))
        self._from_leader(("closed", step), None)
        self._monitor.finish_outputs()
        self._monitor.autopilot.stand_down()
        try:
            self._act(step)
        finally:
            self._monitor.autopilot.end_training()

    def save(
        self,
        state: Mapping[str, Any] | nn.Module,
        path: paths.PathLike,
        step: int,
        *,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> Report:
        """Write a checkpoint, judge it, and keep the last good save if this one would replace it.

        Args:
            state: What you would give to `torch.save`: a `state_dict`, or a dict that holds one. Of a module,
                the `state_dict` is saved.
            path: The file, as a path or a URL. One that ends in `.safetensors` gets that format. In a
                distributed run, rank 0 writes it. A state with sharded tensors becomes a
                `torch.distributed.checkpoint` folder, which all ranks write.
            step: The number of optimizer steps so far.
            epoch: The epoch, if you count them.
            metrics: Numbers to record and judge with the save, such as `{"val_loss": 0.3}`.

        Returns:
            The verdict.

        Raises:
            BadCheckpointError: The policy says `raise` for this verdict. The file has been written.
            OSError: The file could not be written.
        """
        if hasattr(state, "named_parameters"):
            state = state.state_dict()  # type: ignore[union-attr]
        if not isinstance(state, Mapping):
            raise UsageError(f"Expected a state_dict, or a dict that holds one, not {type(state).__name__}.")
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"Expected a path, not {path!r}. The arguments of save are: state, path, step.")
        file = paths.normal(path)
        destination = destination_for(state, file, holds_shards(state), self._ranks)
        request = request_for(file, step, state, self._model, epoch, metrics)
        latest = self._monitor.history.latest
        if holds_only_optimizer(state):
            request.role = Role.SIDE_FILE
        elif latest and latest.step == request.step and latest.path != file and not self._has_trained:
            request.role = Role.FURTHER_FILE
        return self._judge(request, destination)

    def remove(self, path: paths.PathLike) -> None:
        """Delete a checkpoint. If it is the last good save, it stays under the name of a kept file.

        Args:
            path: The file or folder. Nothing happens if it is not there, or on another rank than 0.
        """
        if self._ranks.is_leader:
            file = paths.normal(path)
            self._monitor.saves.remove(file, functools.partial(paths.remove, file))
            self._monitor.announce()

    def observe(
        self,
        model: Source,
        step: int,
        *,
        path: paths.PathLike | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> Report:
        """Judge a save that you write yourself. Unlike `save`, this cannot keep what the write destroys.

        Call it after the write and give the `path`, or before it to learn whether the save is worth writing.

        Args:
            model: A module, a `state_dict`, a dict that holds one, or the path of a checkpoint.
            step: The number of optimizer steps so far.
            path: Where the save has been written.
            optimizer: An optimizer or a list of them, whose state is judged too. Together with a module,
                its learning rates and gradients are followed from then on.
            epoch: The epoch, if you count them.
            metrics: Numbers to record and judge with the save, such as `{"val_loss": 0.3}`.

        Returns:
            The verdict.

        Raises:
            BadCheckpointError: The policy says `raise` for this verdict.
        """
        optimizers = optimizers_in(optimizer)
        content = content_of(model, optimizers)
        live = self._model
        if isinstance(model, str | os.PathLike):
            path = model
        elif live is None and optimizers and hasattr(model, "named_parameters"):
            live = LiveModel(without_fabric(model), optimizers)  # type: ignore[arg-type]
            self._steps.attach(live)
        file = None if path is None else paths.normal(path)
        return self._judge(request_for(file, step, content, live, epoch, metrics), Destination(file))

    def _take_step(
        self, loss: torch.Tensor | float, batch: object, epoch: int | None, batch_index: int | None
    ) -> None:
        is_one_element = hasattr(loss, "numel") and loss.numel() == 1
        if not is_one_element and not isinstance(loss, numbers.Real):
            raise UsageError(
                "The loss must be one number. Pass its mean, or the value that you backpropagate."
            )
        if self._options.probe:
            with self._failures.guard("follow training"):
                self._options.probe.after_batch()
        if not self._has_stepped:
            self._has_stepped = True
            self._begin()
            self._monitor.expect_verdict()  # Only the leader knows whether it has resumed from a bad save.
            self._act(step=0)
        self._joins.before_step()
        steps = self._steps
        monitor = self._monitor
        steps.end_batch(monitor.training)
        steps.take_batch(loss, batch, epoch, batch_index)
        with self._failures.guard("check the weights in memory"):
            monitor.after_batch(self._live_request)
        if self._model and (self._ranks.size == 1 or steps.batches % _MEETING_EVERY == 0):
            monitor.check_if_overdue(steps.step, self._live_request)
        self._act(steps.step)

    def _judge(self, request: SaveRequest, destination: Destination) -> Report:
        self._begin()
        request.step = self._joins.meet("save", request.step)
        self._find_place_for(request.step)
        if self._has_stepped:
            self._steps.end_batch(self._monitor.training)
            self._settle_doubtful_restart(request.step - self._steps.step)
            self._steps.count_from(request.step)
        self._monitor.prepare(request)
        report = None
        try:
            report = self._monitor.saves.save(request, destination)
        finally:
            report = self._from_leader(("report", request.step), report)
        self._listen_for_probe_input()
        if report is None:
            # Rank 0 failed to write, or this is a signal handler's save, which is judged later.
            return Report("", None, request.step, request.epoch, request.path, "unchecked")
        self._act(request.step)
        return report

    def _from_leader(self, topic: Topic, value: T) -> T:
        """Rank 0's value. Once another rank has it, it can read from disk what rank 0 has recorded so far."""
        run = self._monitor.history.run if self._ranks.is_leader else self._leader_run
        self._leader_run, value = self._ranks.broadcast(topic, (run, value))
        return value

    def _act(self, step: int) -> None:
        reason = self._monitor.at_boundary(step)
        if reason is not None and not self.should_stop:
            self.should_stop = True
            if self._ranks.is_leader:
                say(f"training should stop, as {reason}")

    def _new_monitor(self, run: str) -> Monitor:
        history = History(self._root if self._ranks.is_leader else None, run)
        outputs = []
        if self._ranks.is_leader:
            outputs = default_outputs(self.policy, self._options.on_report, history.board_folder)
            if self._run_name:
                with self._failures.guard("continue the history"):
                    history.refresh()
        monitor = self._options.monitor(history, self._ranks, outputs, self._failures)
        monitor.autopilot.trainee = self._trainee
        return monitor

    def _begin(self) -> None:
        """At the first step or save, when the weights have been loaded: see whether this is a resume."""
        if self._has_begun:
            return
        self._has_begun = True
        if self._model and self._root and not self._model.hides_parameters:
            step = 0
            with self._failures.guard("continue the history"), self._ranks.at_work():
                found = find_restart(self._model, self._root, self._run_name, self._ranks)
                if found and found.may_be_fine_tuning:
                    self._doubtful_restart = found
                elif found:
                    self._monitor = self._new_monitor(found.run)
                    self._monitor.resume(found.resume, self._model, found.restored)
                    self._has_found_place = True
                    step = found.resume.step
            step = self._from_leader(("resumed", 0), step)
            self._monitor.judged_step = step
            self._steps.count_from(step)
        dashboards = itertools.chain(active_wandb(), active_mlflow())
        add_dashboards(self._monitor, dashboards, self.policy, self._failures)

    def _settle_doubtful_restart(self, first_step: int) -> None:
        """If the loop has counted on from that save, it becomes the first of this run, and so is kept."""
        found = self._doubtful_restart
        self._doubtful_restart = None
        if found and self._model and found.is_confirmed_by(first_step):
            with self._failures.guard("check the resume"):
                self._monitor.training.catch_up(self._steps.step, with_ranks=False)
                self._monitor.resume(replace(found.resume, state={}), self._model, found.restored)

    def _find_place_for(self, step: int) -> None:
        """A named run that restarts, and a run whose step goes back, go on from the save before `step`."""
        history = self._monitor.history
        if latest := history.latest:
            is_retry = step == latest.step and latest.verdict == "error" and self._has_trained
            has_gone_back = history.store and (step < latest.step or is_retry)
            if has_gone_back or not self._has_found_place:
                self._monitor.go_back_to(step - 1)
        self._has_found_place = True
        self._has_trained = False

    @functools.cached_property
    def _steps(self) -> LoopSteps:
        from ckptwatch.integrations.loop.steps import LoopSteps  # This imports torch.

        return LoopSteps(self._training, self._scaler)

    def _training(self) -> Training:
        """What is told of a step that is being taken."""
        self._begin()
        self._has_trained = True
        return self._monitor.training

    def _live_request(self) -> SaveRequest:
        steps = self._steps
        return SaveRequest(
            None, steps.step, None, steps.epoch, model=self._model, occasion=Occasion.LIVE_CHECK
        )

    def _listen_for_probe_input(self) -> None:
        """Only until the first step. In a compiled model, each further attempt would cost a compile."""
        if self._options.probe and self._model and not self._has_stepped:
            with self._failures.guard("capture activations"):
                self._options.probe.before_batch(self._model.module)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[History, int]]:
        """The other ranks read rank 0's history from disk."""
        if self._ranks.is_leader or self._leader_run is None:
            with self._monitor.reading() as history:
                yield history, 0
        else:
            yield History(self._root, self._leader_run).refresh(), 0

"""The Lightning callback. It decides which run an event belongs to, and passes it to that run's session."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch

from ckptwatch.history import FOLDER_NAME, History, new_run_id
from ckptwatch.integrations.lightning import compat, pickling, versions
from ckptwatch.integrations.lightning import trainer as facts
from ckptwatch.integrations.lightning.destinations import path_of
from ckptwatch.integrations.lightning.handover import Handover, RunAddress
from ckptwatch.integrations.lightning.hook import install
from ckptwatch.integrations.lightning.rehearsal import rehearse
from ckptwatch.integrations.lightning.session import Session
from ckptwatch.integrations.results import RunResults
from ckptwatch.monitor.options import Options
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.recovery.trainee import require_restorable
from ckptwatch.monitor.resume import Resume
from ckptwatch.monitor.setup.running_state import attribute_names
from ckptwatch.scan import backends
from ckptwatch.schema.findings import Report
from ckptwatch.util import paths
from ckptwatch.util.errors import UsageError
from ckptwatch.util.log import Failures


def _callback_classes() -> tuple[type, ...]:
    """A Trainer, and LightningCLI, accept only the `Callback` of their own package."""
    packages = ["pytorch_lightning"]
    if "lightning" in sys.modules or importlib.util.find_spec("lightning"):
        packages.append("lightning.pytorch")
    classes = []
    for package in packages:
        with contextlib.suppress(ImportError, AttributeError):
            classes.append(importlib.import_module(package).Callback)
    return tuple(dict.fromkeys(classes))


if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
    from pytorch_lightning import LightningModule, Trainer
    from torch.optim import Optimizer
else:
    _Callback = type("_Callback", _callback_classes(), {"__module__": __name__})


class CkptWatch(RunResults, _Callback):
    """A Lightning callback that judges every save against the ones before it, and keeps the last good one.

    Args:
        policy: A preset's name (`default`, `strict`, `finetune` or `autopilot`), the path of a YAML file, a
            dict or a `DictConfig`.
        weights: Name patterns of the tensors to export as `.npy` files at each save.
        activations: Name patterns of the modules whose outputs to capture at each save.
        probe: A function that gets the module and runs its forward pass for `activations`. Without it, a
            remembered training batch is used.
        dirpath: The history folder, as a path or a URL. By default it is `<log_dir>/ckptwatch`.
        rules: Rules of your own, as classes, instances or `module:Class` names.
        on_report: A function that gets the report of each save and live check, on rank 0.

    Raises:
        UsageError: An argument or the policy is not valid.
    """

    def __init__(
        self,
        policy: Any = None,
        *,
        weights: list[str] | str | None = None,
        activations: list[str] | str | None = None,
        probe: Callable[[Any], Any] | None = None,
        dirpath: str | Path | None = None,
        rules: list[Any] | None = None,
        on_report: Callable[[Report], Any] | None = None,
    ) -> None:
        super().__init__()
        self._options = Options.checked(policy, rules, weights, activations, probe, on_report)
        self.policy = self._options.policy
        self._dirpath = None if dirpath is None else paths.normal(dirpath)
        self._failures = Failures()
        self._handover = Handover()
        self._forget_trainer()

    def _forget_trainer(self) -> None:
        self._session: Session | None = None
        self._ranks = Ranks()
        self._next_history: History | None = None
        """Where a session that starts now would record."""
        self._earlier_saves = 0
        """How many of the run's saves came before those that this callback has seen."""
        self._leader_address: RunAddress | None = None
        self._originals: list[weakref.ref[CkptWatch]] = []
        """The callbacks that this one was copied from. Some libraries train with a copy."""
        self._address_of_copy: RunAddress | None = None
        """The run that a copy of this callback has begun last."""
        self._package: str | None = None
        """That of the Trainer: `pytorch_lightning` or `lightning.pytorch`."""
        self._is_stored_with_model = False
        self._loaded_state: dict[str, Any] = {}
        self._is_fit_starting = False
        self._first_attributes: frozenset[str] = frozenset()
        self._expected: str | None = None
        """A planned change that no session has been told of yet."""

    def __getstate__(self) -> dict[str, Any]:
        # A Trainer gives its callbacks `log` and `log_dict`, which would bring the whole model along.
        left_out = ("_session", "_ranks", "_next_history", "_originals", "log", "log_dict")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.unpacked(state))
        if "_probe" in state:  # Release 0.1.0 held the probe beside the options.
            self._options = replace(self._options, probe=vars(self).pop("_probe"))
        self._forget_trainer()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | pickling.Reduction:
        packages = (callback._package for callback in self._with_originals())
        package = next(filter(None, packages), "pytorch_lightning")
        state = {**self.__getstate__(), "_failures": Failures()}  # It holds other libraries' exceptions.
        special = pickling.reduction(type(self), state, int(protocol), package, self._is_stored_with_model)
        return special or super().__reduce_ex__(protocol)

    def __copy__(self) -> CkptWatch:
        return self._fill_copy(object.__new__(type(self)), self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> CkptWatch:
        blank = object.__new__(type(self))
        memo[id(self)] = blank
        return self._fill_copy(blank, copy.deepcopy(self.__getstate__(), memo))

    def _fill_copy(self, blank: CkptWatch, state: dict[str, Any]) -> CkptWatch:
        blank.__setstate__(state)
        blank._originals = [weakref.ref(callback) for callback in self._with_originals()]
        return blank

    def _with_originals(self) -> list[CkptWatch]:
        return [self, *filter(None, (reference() for reference in self._originals))]

    @property
    def dirpath(self) -> str | None:
        """The history folder, once it is known."""
        with self._reading() as (history, _):
            return history.root or (self._next_history and self._next_history.root) or self._dirpath

    def expect(self, reason: str) -> None:
        """Announce a planned change to the model, its data or its loss. Call this on every rank.

        Until the next save, surprises are notes and a spike is no incident. NaN is still an error.

        Args:
            reason: What is being done, such as "merged the adapter". The notes quote it.
        """
        if self._session and self._session.is_training() and not self._is_fit_starting:
            self._session.monitor.training.expect(str(reason))
        else:
            self._expected = str(reason)

    # Lightning's hooks

    state_key = "CkptWatch"

    def state_dict(self) -> dict[str, Any]:
        session = self._session
        if session and not self._loaded_state and session.monitor.history is self._next_history:
            return session.state()
        return self._loaded_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # In the middle of a run, this is a LearningRateFinder putting back what has not changed.
        if self._is_fit_starting or not (self._session and self._session.is_training()):
            self._loaded_state = dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded_state = {}
        self._package = versions.package_of(trainer)
        self._is_stored_with_model = pickling.stores_callbacks(pl_module)
        self._is_fit_starting = stage == "fit"
        if self._is_fit_starting and self.policy.recovers:
            require_restorable(facts.hides_parameters(trainer), ())
        self._ranks = facts.ranks_of(trainer, self._failures)
        earlier = install(trainer.strategy, "save_checkpoint", functools.partial(self._on_save, trainer))
        install(trainer.strategy, "remove_checkpoint", functools.partial(self._on_remove, trainer))
        if isinstance(earlier, functools.partial) and stage != "fit" and not self._session:
            # `configure_callbacks` makes a new callback for `test`, but a later save belongs to the run.
            self._take_over(earlier.func.__self__)  # type: ignore[attr-defined]
        if session := self._session_of(trainer):
            self._next_history = session.monitor.history
        elif self._ranks.is_leader:
            root = self._dirpath or paths.join(facts.log_dir(trainer), FOLDER_NAME)
            self._next_history = History(root, new_run_id())
        else:
            self._next_history = History(None, new_run_id())
        backends.chooser.prepare()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if session := self._session_of(trainer):
            session.monitor.announce(is_final=True)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.policy.recovers:
            require_restorable(facts.hides_parameters(trainer), trainer.optimizers)
        self._options.attach(pl_module, self._failures, facts.hides_parameters(trainer))
        with self._failures.guard("read how the run is put together"):
            self._first_attributes = attribute_names(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        session = self._current(trainer)
        session.monitor.training.tracker.sample_soon()
        session.check_if_overdue()
        session.at_boundary()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        session = self._current(trainer)
        if session.has_validated:
            session.check_if_overdue()
        session.at_boundary()
        with session.monitor.training:
            session.logger_step = compat.logger_step(trainer)
            if probe := self._options.probe:
                probe.before_batch(pl_module, functools.partial(rehearse, trainer, batch, batch_idx))
        session.steps.on_train_batch_start(pl_module, batch, batch_idx, session.logger_step)

    # A compiled training step or optimizer calls the next three, and must not compile them too.

    @torch.compiler.disable
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._session:
            self._session.steps.on_before_backward(loss)

    @torch.compiler.disable
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.steps.on_after_backward()

    @torch.compiler.disable
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._session:
            self._session.steps.on_before_optimizer_step(pl_module, optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._options.probe:
            with self._failures.guard("follow training"):
                self._options.probe.after_batch()
        if self._session:
            self._session.steps.on_train_batch_end(outputs)
            self._session.after_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            session = self._current(trainer)
            session.at_boundary()
            session.has_validated = True

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        session = self._session_of(trainer)
        if session and session.has_validated and dataloader_idx == 0:
            session.steps.on_validation_batch_start(batch, batch_idx)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if session := self._session_of(trainer):
            session.steps.on_validation_batch_end()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if session := self._session_of(trainer):
            session.check_final_weights(is_together=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._look_up_leader()  # Now, as the ranks may be disconnected when the results are asked for.
        if session := self._session_of(trainer):
            session.finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        with self._failures.guard("report a verdict"):
            if self._options.probe:
                self._options.probe.after_batch()
            if self._session:
                self._session.steps.on_validation_batch_end()  # It may be listening to that batch.
                # After a NaN, the user's own code often raises. An interrupt should not wait for this.
                if isinstance(exception, Exception) and self._session.is_in_fit():
                    self._session.check_final_weights(is_together=False)
                    self._session.monitor.finish_outputs()
                self._session.end_training()

    def _on_save(
        self, trainer: Trainer, method: Any, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        def write(content: object, other_path: str | None) -> None:
            method(content, other_path or filepath, *args, **kwargs)

        path = path_of(filepath)
        is_watched = isinstance(checkpoint, dict) and self in facts.callbacks_of(trainer)
        if not is_watched or (path and facts.is_temporary(path)):
            write(checkpoint, None)
            return
        # A hook may save before Lightning has restored the step of a resumed run.
        session = self._current(trainer, may_begin_fit=trainer.global_step > 0)
        session.save(checkpoint, path, write)

    def _on_remove(self, trainer: Trainer, method: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        delete = functools.partial(method, filepath, *args, **kwargs)
        session = self._session_of(trainer)
        path = path_of(filepath)
        if session and path:
            session.remove(path, delete)
        else:
            delete()

    # A Hugging Face Trainer calls one of these two first.

    def on_init_end(self, *args: object, **kwargs: object) -> None:
        raise UsageError(
            "ckptwatch.CkptWatch is the callback for Lightning. "
            "For the Trainer of Hugging Face, use ckptwatch.huggingface.CkptWatch."
        )

    on_train_begin = on_init_end

    # Which run is this?

    def _session_of(self, trainer: Trainer) -> Session | None:
        if self._session and self._session.trainer is trainer:
            return self._session
        return None

    def _current(self, trainer: Trainer, may_begin_fit: bool = True) -> Session:
        """The Trainer's session. A `fit` begins as late as it can, to see what hooks did to the weights."""
        session = self._session
        if self._is_fit_starting and may_begin_fit:
            session = self._begin_fit(trainer)
        elif session is None or session.trainer is not trainer:
            session = self._start_session(trainer, None)
        if self._expected is not None:
            session.monitor.training.expect(self._expected)
            self._expected = None
        return session

    def _begin_fit(self, trainer: Trainer) -> Session:
        session = self._session_of(trainer)
        resume = None
        if trainer.ckpt_path and not facts.is_temporary(str(trainer.ckpt_path)):
            resume = Resume(paths.normal(str(trainer.ckpt_path)), trainer.global_step, self._loaded_state)
        self._is_fit_starting = False
        self._loaded_state = {}
        if session and not resume and session.is_continued_by_fit():
            session.has_ended = False
            session.has_trained_to_end = False
            return session
        return self._start_session(trainer, resume)

    def _start_session(self, trainer: Trainer, resume: Resume | None) -> Session:
        assert self._next_history is not None
        run = self._next_history.run
        if resume and resume.run:
            run = resume.run
        elif self._session_of(trainer):
            run = new_run_id()
        is_same_run = self._session is not None and self._session.monitor.history.run == run
        history = History(self._next_history.root, run)
        self._next_history = history
        self._session = Session(trainer, history, self._options, self._ranks, self._failures, resume)
        self._session.steps.first_attributes = self._first_attributes
        if not is_same_run:
            self._earlier_saves = len(history.reports)
        if self._ranks.is_leader:
            address = RunAddress(history.root, run, self._earlier_saves)
            self._ranks.publish("address", address)
            self._tell_originals(address)
            with self._failures.guard("tell the parent process where the history is"):
                self._handover.write(address)
        return self._session

    def _tell_originals(self, address: RunAddress) -> None:
        for original in self._with_originals()[1:]:
            original._address_of_copy = address

    def _take_over(self, other: CkptWatch) -> None:
        self._session = other._session
        self._earlier_saves = other._earlier_saves

    def _look_up_leader(self) -> RunAddress | None:
        if self._session and not self._session.monitor.ranks.is_leader:
            address = self._session.monitor.ranks.look_up("address")
            if isinstance(address, RunAddress):
                self._leader_address = address
                self._tell_originals(address)
            return self._leader_address
        return None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[History, int]]:
        """The run's history, and how many saves it had before. Other processes read rank 0's from disk."""
        address = self._handover.read() or self._look_up_leader()
        if address is None and self._session is None:
            address = self._address_of_copy
        if address:
            yield History(address.root, address.run).refresh(), address.earlier_saves
        elif self._session:
            with self._session.reading() as history:
                yield history, self._earlier_saves
        else:
            yield History(None, ""), 0

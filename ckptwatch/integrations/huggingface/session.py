"""One call of `Trainer.train`, on one rank: the Trainer's events, translated for the monitor."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ckptwatch.checkpoint import Checkpoint
from ckptwatch.history import FOLDER_NAME, History, new_run_id
from ckptwatch.integrations.huggingface import compat, loggers
from ckptwatch.integrations.huggingface import trainer as facts
from ckptwatch.integrations.huggingface.hooks import calls_sent_to, removals_sent_to
from ckptwatch.integrations.huggingface.saves import SavedFolder
from ckptwatch.integrations.huggingface.steps import TrainerSteps
from ckptwatch.integrations.huggingface.trainee import HuggingFaceTrainee, require_recoverable
from ckptwatch.monitor.options import Options
from ckptwatch.monitor.outbox import Output
from ckptwatch.monitor.ranks import connect
from ckptwatch.monitor.request import Occasion, SaveRequest
from ckptwatch.monitor.resume import Resume
from ckptwatch.monitor.writers import Destination
from ckptwatch.outputs.dashboards.output import add_dashboards
from ckptwatch.util import paths
from ckptwatch.util.log import Failures, say
from ckptwatch.util.same_file import lies_in

if TYPE_CHECKING:
    from transformers import Trainer

STATE_FILE = "ckptwatch_state.json"
"""What a resume needs lies in each save. In the Trainer's own state, it would have the callback rebuilt."""


class TrainerSession:
    """Make it on every rank, once the Trainer has its optimizer and has loaded what it resumes from.

    Args:
        trainer: The Trainer.
        options: The user's arguments.
        dirpath: The history folder, if the user has named one.
        resumed: The folder that the Trainer has resumed from.
        failures: Gets ckptwatch's own failures.

    Raises:
        UsageError: A pattern matches nothing, or the policy recovers and this run could not.
    """

    def __init__(
        self, trainer: Trainer, options: Options, dirpath: str | None, resumed: str | None, failures: Failures
    ) -> None:
        args = trainer.args
        self._trainer = trainer
        self._policy = options.policy
        self._failures = failures
        if options.policy.recovers:
            require_recoverable(trainer)
        options.attach(trainer.model, failures, facts.hides_parameters(trainer))

        self._resume: Resume | None = None
        state: Mapping[str, object] = {}
        if resumed:
            state = self._state_in(resumed)
            opener = None if facts.is_partitioned(trainer) else self._open_resumed
            self._resume = Resume(resumed, trainer.state.global_step, state, opener)

        ranks = connect(args.process_index, args.world_size, None, failures)
        root = dirpath or paths.join(paths.normal(args.output_dir), FOLDER_NAME)
        run = (self._resume and self._resume.run) or new_run_id()
        self.root, self.run = ranks.broadcast(("run", 0), (root, run))
        self.earlier_saves = 0
        """How many of the run's saves came before this session's."""
        history = History(self.root if ranks.is_leader else None, self.run)
        outputs: list[Output] = []
        with failures.guard("write to a logger"):
            if ranks.is_leader:
                outputs = loggers.outputs_for(trainer, history, options, state.get("board"))
        self.monitor = options.monitor(history, ranks, outputs, failures)
        self._trainee = HuggingFaceTrainee(trainer)
        self.monitor.autopilot.trainee = self._trainee
        self.steps = TrainerSteps(trainer, self.monitor.training, options.probe)
        self._has_begun = False
        self._has_evaluated = False
        """An evaluation has ended, and no step has begun since."""
        self._has_final_check = False
        self._has_said_stopping = False
        if ranks.is_leader:
            self._warn_of_settings()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Stand around the Trainer's methods. Afterwards the Trainer is as it was."""
        trainer = self._trainer
        with (
            calls_sent_to(self.steps.training_step, trainer, "training_step"),
            calls_sent_to(self.steps.backward, trainer.accelerator, "backward"),
            calls_sent_to(self.steps.prediction_step, trainer, "prediction_step"),
            calls_sent_to(self._save, trainer, compat.SAVE_METHOD),
            calls_sent_to(self._load_best_model, trainer, compat.LOAD_BEST_METHOD),
            calls_sent_to(self._end_training, trainer.callback_handler, "on_train_end"),
            removals_sent_to(self._clean_up),
        ):
            yield

    def begin_epoch(self) -> None:
        self._begin()
        self.steps.begin_epoch()
        self._check_if_overdue()

    def begin_step(self) -> None:
        if self._has_evaluated:
            self._check_if_overdue()

    def end_batch(self) -> None:
        """Act at once on what the steps have shown, so that no further batch is trained."""
        self.steps.end_batch()
        with self._failures.guard("check the weights in memory"):
            self.monitor.after_batch(self._live_request)
        self.at_boundary()

    def note_evaluation(self, results: Mapping[str, object]) -> None:
        self._has_evaluated = True
        with self._failures.guard("read the metrics"):
            self._trainee.metrics.update(facts.metrics_of(self._trainer, results))

    def at_boundary(self) -> None:
        """Between batches."""
        reason = self.monitor.at_boundary(self._step)
        if reason is None:
            return
        self._trainer.control.should_training_stop = True
        if self.monitor.ranks.is_leader and not self._has_said_stopping:
            self._has_said_stopping = True
            say(f"stopping, as {reason}")

    def abort(self, error: BaseException) -> None:
        """An exception has ended training, and the other ranks may be anywhere."""
        with self._failures.guard("report a verdict"):
            # After a NaN, the user's own code often raises. An interrupt should not wait for a scan.
            if isinstance(error, Exception):
                self._check_final_weights(is_together=False)
                self.monitor.finish_outputs()
            self.monitor.end_training()

    @property
    def _step(self) -> int:
        return self._trainer.state.global_step

    # Saves

    def _save(
        self, method: Callable[..., object], model: object, trial: object, *args: Any, **kwargs: Any
    ) -> object:
        """Put off the deletion of older saves until this one is judged."""
        removals: list[tuple[str, Callable[[], object]]] = []
        with removals_sent_to(lambda path, delete: removals.append((path, delete))):
            result = method(model, trial, *args, **kwargs)
        with self._failures.guard("check a save"):
            self._judge_save(compat.checkpoint_folder(self._trainer, trial))
        for path, delete in removals:
            self.monitor.saves.remove(path, delete)
        return result

    def _judge_save(self, path: str) -> None:
        ranks = self.monitor.ranks
        # A save that the Trainer has not planned is made for a signal, perhaps in the middle of a step.
        is_planned = self._trainer.control.should_save
        ranks.gather(("written", self._step), None, is_required=is_planned)  # Every rank adds files.
        request = self._request(path, Occasion.TRAINING if is_planned else Occasion.EMERGENCY)
        request.content = {}
        if ranks.is_leader:
            with self._failures.guard("read a save", request.not_checked):
                self._add_files(request, path)
            with self._failures.guard("store its state in the checkpoint"):
                state = {
                    **self.monitor.state(),
                    "board": loggers.board_folder(self._trainer, self.monitor.history),
                }
                if paths.stat(path):
                    paths.write_bytes(paths.join(path, STATE_FILE), json.dumps(state).encode())
        self.monitor.prepare(request)
        self.monitor.saves.save(request, Destination(path))

    def _add_files(self, request: SaveRequest, path: str) -> None:
        is_whole = not facts.is_partitioned(self._trainer)
        folder = SavedFolder(path, self._trainer.model, is_whole)
        content: dict[str, object] = {}
        if is_whole:
            content["state_dict"] = folder.state_dict()
        written = folder.for_judging()
        if not is_whole and not written.optimizers and not self._trainer.args.save_only_model:
            content["lr_schedulers"] = []  # This says that the save can be resumed from all the same.
            request.not_checked.append("The optimizer's state was not scanned, because it is saved in parts.")
        request.content = content
        request.written = written

    def _clean_up(self, path: str, delete: Callable[[], object]) -> None:
        """At its end, the Trainer may delete all saves but the best. A sound run needs none of those."""
        if self.monitor.history.has_faults:
            self.monitor.saves.remove(path, delete)
        else:
            delete()

    # Resumes

    def _state_in(self, folder: str) -> Mapping[str, object]:
        """It is empty for a folder that was written without ckptwatch."""
        path = paths.join(folder, STATE_FILE)
        with self._failures.guard("read its state in the checkpoint"):
            if paths.stat(path):
                return dict(json.loads(paths.read_bytes(path)))
        return {}

    def _open_resumed(self, path: str) -> Checkpoint:
        return SavedFolder(path, self._trainer.model).for_judging()

    def _begin(self) -> None:
        """At the first epoch, to see what other callbacks have done to the resumed weights."""
        if self._has_begun:
            return
        self._has_begun = True
        if resume := self._resume:
            with self._failures.guard("check the resume"):
                self.monitor.check_and_resume(resume, facts.live_model(self._trainer))
            self.earlier_saves = self.monitor.ranks.broadcast(("saves", 0), len(self.monitor.history.reports))
        add_dashboards(self.monitor, loggers.dashboards_of(self._trainer), self._policy, self._failures)

    # Live checks, and the end

    def _check_if_overdue(self) -> None:
        """After an epoch or an evaluation, when the Trainer has had its chance to save."""
        self._has_evaluated = False
        self.monitor.check_if_overdue(self._step, self._live_request)
        self.at_boundary()

    def _load_best_model(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        self._check_final_weights(is_together=True)
        return method(*args, **kwargs)

    def _end_training(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """This comes before all callbacks, since those of the loggers close them."""
        self._check_final_weights(is_together=True)
        self.monitor.finish_outputs()
        self.monitor.ranks.broadcast(("ended", self._step), None)  # The others can now read the history.
        self.at_boundary()
        self.monitor.end_training()
        return method(*args, **kwargs)

    def _check_final_weights(self, is_together: bool) -> None:
        if self._has_final_check:
            return
        self._has_final_check = True
        if is_together:
            self._begin()  # A run that had already ended begins no epoch.
        if self._has_begun:
            self.monitor.autopilot.stand_down()
            self.monitor.check_at_end(self._step, self._live_request, is_together)

    def _live_request(self) -> SaveRequest:
        return self._request(None, Occasion.LIVE_CHECK)

    def _request(self, path: str | None, occasion: Occasion) -> SaveRequest:
        request = SaveRequest(
            path,
            self._step,
            None,
            epoch=self.steps.epoch,
            occasion=occasion,
            metrics=dict(self._trainee.metrics),
            has_all_metrics=True,
        )
        with self._failures.guard("read the state of training", request.not_checked):
            request.model = facts.live_model(self._trainer)
            request.progress = min(self._step / self._trainer.state.max_steps, 1.0)
        return request

    def _warn_of_settings(self) -> None:
        args = self._trainer.args
        if args.save_strategy == "no":
            say("this Trainer saves no checkpoint, so there will be none to resume from. Set save_strategy.")
        if args.push_to_hub and lies_in(self.root, paths.normal(args.output_dir)):
            say(
                "push_to_hub uploads all that is in output_dir, and so the history and any kept save too. "
                "To leave out the history, give CkptWatch a dirpath elsewhere."
            )

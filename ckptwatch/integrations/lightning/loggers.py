"""Send the verdicts to the Trainer's loggers, and word advice in Lightning's terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ckptwatch.history import History
from ckptwatch.integrations.lightning import compat
from ckptwatch.monitor.options import Options
from ckptwatch.monitor.outbox import Announcement, Output
from ckptwatch.outputs.dashboards.base import Dashboard
from ckptwatch.outputs.dashboards.mlflow import MlflowDashboard
from ckptwatch.outputs.dashboards.wandb import WandbDashboard
from ckptwatch.outputs.defaults import default_outputs
from ckptwatch.outputs.plots import overview
from ckptwatch.outputs.tensorboard import records
from ckptwatch.util import paths
from ckptwatch.util.classes import is_a

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from tensorboard.compat.proto.event_pb2 import Event

HINTS = {
    "non-finite-metric": "While it is not finite, ModelCheckpoint and EarlyStopping cannot rank saves by it.",
    "optimizer-reset": "fit(ckpt_path=...) restores the optimizer. load_from_checkpoint does not.",
    "resume-mismatch": (
        "In Lightning, look at strict_loading, on_load_checkpoint, and any weight set-up in on_fit_start or "
        "on_train_start."
    ),
    "stale-last": (
        "ModelCheckpoint refreshes last.ckpt only when it saves a new best. "
        "Give save_last=True to a second ModelCheckpoint that has no monitor."
    ),
}
"""What the console adds to a rule's own advice."""


def board_folder(trainer: Trainer, history: History) -> str | None:
    """Where the TensorBoard events go: with the user's own, if there are any."""
    logger = _tensorboard_logger(trainer)
    return paths.normal(logger.log_dir) if logger else history.board_folder


def outputs_for(trainer: Trainer, history: History, options: Options, earlier_board: object) -> list[Output]:
    """`earlier_board` is the folder that had the run's events before a resume."""
    logger = _tensorboard_logger(trainer)
    folder = board_folder(trainer, history)
    outputs = default_outputs(
        options.policy,
        options.on_report,
        folder,
        board_writer=_LoggerWriter(logger) if logger else None,
        board_has_past=folder == earlier_board,
        hints=HINTS,
    )
    return [*outputs, LoggersOutput(trainer, options.policy.dashboards)]


def dashboards_of(trainer: Trainer) -> Iterator[Dashboard]:
    """The runs of the Trainer's loggers for W&B and MLflow."""
    logger: Any
    for logger in trainer.loggers:
        if is_a(logger, "WandbLogger") and not logger.experiment.disabled:
            # A run that mirrors TensorBoard has that program's steps, and Lightning adds none of its own.
            is_mirror = getattr(logger.experiment.settings, "sync_tensorboard", False)  # Old W&B lacks it.
            yield WandbDashboard(
                logger.experiment,
                trainer_axis=None if is_mirror else "trainer/global_step",
                uploads_saves=compat.uploads_checkpoints(logger),
                prefix=compat.key_prefix(logger),
            )
        elif is_a(logger, "MLFlowLogger"):
            yield MlflowDashboard(
                logger.experiment,
                logger.run_id,
                uploads_saves=compat.uploads_checkpoints(logger),
                prefix=compat.key_prefix(logger),
            )


class LoggersOutput(Output):
    """Gives the other loggers the few numbers that sum up a save."""

    purpose = "write to a logger"

    def __init__(self, trainer: Trainer, has_dashboards: bool) -> None:
        self._trainer = trainer
        self._has_dashboards = has_dashboards

    def write(self, announcement: Announcement) -> None:
        report = announcement.report
        for logger in self._trainer.loggers:
            is_dashboard = self._has_dashboards and is_a(logger, "WandbLogger", "MLFlowLogger")
            if not is_dashboard and logger is not _tensorboard_logger(self._trainer):
                logger.log_metrics(overview(report), step=report.logger_step)

    def flush(self, is_final: bool) -> None:
        if is_final:
            for logger in self._trainer.loggers:
                logger.save()


class _LoggerWriter:
    """A TensorBoardLogger's writer. It is looked up each time, as Lightning closes and reopens it."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def add_event(self, event: Event) -> None:
        records.add_event(self._logger.experiment, event)

    def flush(self) -> None:
        self._logger.experiment.flush()


def _tensorboard_logger(trainer: Trainer) -> Any:
    return next((logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")), None)

"""Send the verdicts to where `report_to` sends the Trainer's logs, and word advice in the Trainer's terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ckptwatch.history import History
from ckptwatch.integrations.huggingface import compat
from ckptwatch.monitor.options import Options
from ckptwatch.monitor.outbox import Output
from ckptwatch.outputs.dashboards.base import Dashboard
from ckptwatch.outputs.dashboards.runs import active_mlflow, active_wandb
from ckptwatch.outputs.defaults import default_outputs
from ckptwatch.outputs.tensorboard import records
from ckptwatch.util import paths
from ckptwatch.util.classes import is_a

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from torch.utils.tensorboard import SummaryWriter
    from transformers import Trainer

_HINTS = {
    "non-finite": "The Trainer's own log does not show a NaN loss unless logging_nan_inf_filter is False.",
    "non-finite-metric": "While it is not finite, load_best_model_at_end cannot rank saves by it.",
    "optimizer-reset": "resume_from_checkpoint restores the optimizer, unless save_only_model was set.",
    "resume-mismatch": "The Trainer only warns of missing keys when it resumes, so look at its log.",
}
"""What the console adds to a rule's own advice."""


def board_folder(trainer: Trainer, history: History) -> str | None:
    """Where the TensorBoard events go: with the Trainer's own, if there are any."""
    writer = _summary_writer(trainer)
    return paths.normal(writer.get_logdir()) if writer else history.board_folder


def outputs_for(trainer: Trainer, history: History, options: Options, earlier_board: object) -> list[Output]:
    """`earlier_board` is the folder that had the run's events before a resume."""
    writer = _summary_writer(trainer)
    folder = board_folder(trainer, history)
    return default_outputs(
        options.policy,
        options.on_report,
        folder,
        board_writer=_SharedWriter(writer) if writer else None,
        board_has_past=folder == earlier_board,
        hints=_HINTS,
    )


def dashboards_of(trainer: Trainer) -> Iterator[Dashboard]:
    """The runs that the Trainer's callbacks for W&B and MLflow have begun."""
    if callback := _callback_of_class(trainer, "WandbCallback"):
        uploads_saves = compat.wandb_uploads_saves(callback)
        yield from active_wandb(trainer_axis="train/global_step", uploads_saves=uploads_saves)
    if callback := _callback_of_class(trainer, "MLflowCallback"):
        yield from active_mlflow(uploads_saves=compat.mlflow_uploads_saves(callback))


class _SharedWriter:
    """The writer of the Trainer's `TensorBoardCallback`."""

    def __init__(self, writer: SummaryWriter) -> None:
        self._writer = writer

    def add_event(self, event: Event) -> None:
        records.add_event(self._writer, event)

    def flush(self) -> None:
        self._writer.flush()


def _summary_writer(trainer: Trainer) -> SummaryWriter | None:
    callback = _callback_of_class(trainer, "TensorBoardCallback")
    return callback.tb_writer if callback else None


def _callback_of_class(trainer: Trainer, name: str) -> Any:
    return next((each for each in trainer.callback_handler.callbacks if is_a(each, name)), None)

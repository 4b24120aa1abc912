"""Read from the Trainer what the monitor needs, without side effects and without a collective."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ckptwatch.integrations.lightning import compat, setup
from ckptwatch.monitor.ranks import Ranks, connect
from ckptwatch.monitor.replicas import replicated_parameters
from ckptwatch.monitor.request import LiveModel
from ckptwatch.scan.training_facts import logged_metrics
from ckptwatch.schema.snapshot import Metric
from ckptwatch.util import paths
from ckptwatch.util.classes import is_a
from ckptwatch.util.errors import ModelError
from ckptwatch.util.log import Failures

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from torch.amp import GradScaler


def is_temporary(path: str) -> bool:
    """Whether this is a file that the Tuner saves and restores around its trials."""
    return paths.name(path).startswith((".lr_find_", ".scale_batch_size_"))


def is_requeue_save(path: str) -> bool:
    """Whether this is the file that Lightning's handler writes for a SLURM signal."""
    return paths.name(path).startswith("hpc_ckpt_")


def log_dir(trainer: Trainer) -> str:
    """The logs' folder, on rank 0. `trainer.log_dir` broadcasts, and so hangs unless all ranks ask."""
    folder = None
    if trainer.loggers:
        logger = trainer.loggers[0]
        folder = logger.log_dir if is_a(logger, "TensorBoardLogger", "CSVLogger") else logger.save_dir
        if folder and is_a(logger, "MLFlowLogger"):
            # MLflow takes each folder at the top of its store for an experiment, and complains of any other.
            folder = paths.join(folder, str(logger.name), str(logger.version))
    return paths.normal(folder or trainer.default_root_dir)


def ranks_of(trainer: Trainer, failures: Failures) -> Ranks:
    ranks_on_node = max(trainer.world_size // max(trainer.num_nodes, 1), 1)
    return connect(trainer.global_rank, trainer.world_size, ranks_on_node, failures)


def hides_parameters(trainer: Trainer) -> bool:
    """Whether the strategy flattens or partitions the parameters and their gradients."""
    return is_a(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy")


def live_model(trainer: Trainer) -> LiveModel:
    strategy: Any = trainer.strategy
    replicas = {}
    is_ddp = is_a(strategy, "DDPStrategy") and trainer.world_size > 1 and not hides_parameters(trainer)
    if is_ddp and not compat.averages_replicas_later(strategy):
        replicas = replicated_parameters(trainer.lightning_module)
    return LiveModel(
        module=trainer.lightning_module,
        optimizers=trainer.optimizers,
        replicas=replicas,
        hides_parameters=hides_parameters(trainer),
        forward_context=functools.partial(forward_context, trainer),
        uses_float16=str(trainer.precision).startswith("16"),
        schedulers=setup.schedulers(trainer),
        companions=[each for each in callbacks_of(trainer) if not is_a(each, "CkptWatch")],
        plan=setup.plan(trainer),
        has_own_loader=setup.has_own_loader(trainer),
        settings=setup.settings(trainer),
    )


@contextlib.contextmanager
def forward_context(trainer: Trainer) -> Iterator[None]:
    """The run's precision, with `self.log` switched off. The caller restores the modules' attributes."""
    if is_a(trainer.strategy, "FSDPStrategy"):
        raise ModelError("Under FSDP1 the model cannot be run outside a step. FSDP2 works.")
    for module in trainer.lightning_module.modules():
        if hasattr(type(module), "log_dict"):
            vars(module).update(log=_ignore, log_dict=_ignore)
    with trainer.precision_plugin.forward_context():
        yield


def scaler_of(trainer: Trainer) -> GradScaler | None:
    scaler = getattr(trainer.strategy.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def metrics(trainer: Trainer) -> dict[str, Metric]:
    """The logged metrics. Those that a callback monitors come with its direction."""
    modes = {}
    for callback in callbacks_of(trainer):
        monitor = getattr(callback, "monitor", None)
        mode = getattr(callback, "mode", None)
        if isinstance(monitor, str) and mode in ("min", "max"):
            modes[monitor] = mode
    logged = logged_metrics(compat.logged_values(trainer))
    return {name: Metric(metric.value, modes.get(name)) for name, metric in logged.items()}


def progress(trainer: Trainer) -> float | None:
    """The share of the planned steps or epochs that is done."""
    shares = []
    if trainer.max_steps > 0:
        shares.append(trainer.global_step / trainer.max_steps)
    if trainer.max_epochs and trainer.max_epochs > 0:
        epochs: float = trainer.fit_loop.epoch_progress.current.completed
        if 0 < trainer.num_training_batches < math.inf:
            epochs += trainer.fit_loop.epoch_loop.batch_progress.current.ready / trainer.num_training_batches
        shares.append(epochs / trainer.max_epochs)
    return min(max(shares), 1.0) if shares else None


def callbacks_of(trainer: Trainer) -> list[object]:
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def averages_weights(trainer: Trainer) -> bool:
    return any(is_a(callback, "WeightAveraging") for callback in callbacks_of(trainer))


def swaps_weights_at_end(trainer: Trainer) -> bool:
    """Whether a callback puts averaged weights into the model when training ends."""
    return any(is_a(each, "WeightAveraging", "StochasticWeightAveraging") for each in callbacks_of(trainer))


def holds_swa_average(trainer: Trainer) -> bool:
    """Whether SWA has put its average into the model. With BatchNorm, one more epoch follows that."""
    averagers: list[Any] = [each for each in callbacks_of(trainer) if is_a(each, "StochasticWeightAveraging")]
    return any(
        each.n_averaged is not None and 0 <= each.swa_end < trainer.current_epoch for each in averagers
    )


def partitions_optimizer(trainer: Trainer) -> bool:
    """Whether rank 0 holds only its own part of the optimizer's state, as under ZeRO."""
    return is_a(trainer.strategy, "DeepSpeedStrategy") and trainer.world_size > 1


def last_checkpoint_paths(trainer: Trainer) -> list[str]:
    """The files that `save_last` has written."""
    found = [getattr(callback, "last_model_path", None) for callback in trainer.checkpoint_callbacks]
    return [paths.normal(path) for path in found if path]


def why_no_saves(trainer: Trainer) -> str | None:
    """Why the Trainer will not save by itself, if that is so."""
    if getattr(trainer, "fast_dev_run", False):
        return "fast_dev_run turns checkpointing off."
    if not trainer.checkpoint_callbacks:
        return "Set enable_checkpointing=True, or call trainer.save_checkpoint()."
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_top_k", None) != 0 or getattr(callback, "save_last", None):
            return None
    return "Give ModelCheckpoint save_last=True, or a save_top_k other than 0."


def _ignore(*args: object, **kwargs: object) -> None:
    pass

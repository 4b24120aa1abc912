"""Read what the monitor needs from a model and its optimizers, whatever they are wrapped in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckptwatch.checkpoint import compat
from ckptwatch.integrations.lightning.compat import without_fabric
from ckptwatch.monitor.ranks import Ranks, connect
from ckptwatch.monitor.replicas import is_shard, replicated_parameters
from ckptwatch.monitor.request import LiveModel, LiveScheduler
from ckptwatch.util.errors import UsageError
from ckptwatch.util.log import Failures

if TYPE_CHECKING:
    from torch import nn
    from torch.amp import GradScaler
    from torch.optim import Optimizer


def optimizers_in(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """One optimizer, several or none, as a list, and without wrappers such as Fabric's or Lookahead."""
    if given is None:
        return []
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    return [_unwrapped(getattr(item, "optimizer", item)) for item in items]


def _unwrapped(optimizer: Any) -> Optimizer:
    """A wrapper that has not run `Optimizer.__init__` takes no hooks, but the optimizer inside it does."""
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(f"Expected an optimizer or a list of them, not {type(optimizer).__name__}.")
    candidates = (optimizer, *getattr(optimizer, "__dict__", {}).values())
    return next(filter(compat.takes_step_hooks, candidates), optimizer)  # type: ignore[no-any-return]


def schedulers_in(given: object) -> list[LiveScheduler]:
    """One scheduler, several or none, as a list."""
    if given is None:
        return []
    items = given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not hasattr(item, "step") or hasattr(item, "zero_grad"):
            raise UsageError(f"Expected a scheduler or a list of them, not {type(item).__name__}.")
    return [LiveScheduler(item) for item in items]


def live_model(
    model: nn.Module, optimizers: list[Optimizer], schedulers: Sequence[LiveScheduler] = ()
) -> LiveModel:
    """The model inside the wrappers of Fabric and DDP."""
    from ckptwatch.monitor.setup.running_state import attribute_names  # This imports torch.

    if not hasattr(model, "named_parameters"):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    module = without_fabric(model)
    replicas = {}
    if ddp := ddp_in(model):
        module = ddp.get_submodule("module")
        replicas = replicated_parameters(module)
    hides_parameters = _part_of_class(model, "FullyShardedDataParallel") is not None
    return LiveModel(
        module,
        optimizers,
        replicas,
        hides_parameters,
        schedulers=schedulers,
        first_attributes=attribute_names(module),
    )


def ddp_in(model: nn.Module) -> nn.Module | None:
    """The model's DDP wrapper, if it has one."""
    return _part_of_class(model, "DistributedDataParallel")


def ranks_of(model: LiveModel, failures: Failures) -> Ranks:
    """The processes that train this model together. With any other model, each process is on its own."""
    import torch.distributed as dist

    is_shared = model.replicas or model.hides_parameters or any(map(is_shard, model.module.parameters()))
    if is_shared and dist.is_initialized():
        return connect(dist.get_rank(), dist.get_world_size(), None, failures)
    return Ranks()


def scaler_in(
    given: GradScaler | None, optimizer: Optimizer | Sequence[Optimizer] | None
) -> GradScaler | None:
    """The GradScaler that the user has named, or that Accelerate's optimizer holds, if it is enabled."""
    if given is not None and not hasattr(given, "unscale_"):
        raise UsageError(f"scaler must be a torch.amp.GradScaler, not {type(given).__name__}.")
    first = optimizer[0] if isinstance(optimizer, list | tuple) and optimizer else optimizer
    scaler = given or getattr(first, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def _part_of_class(model: nn.Module, class_name: str) -> nn.Module | None:
    """The wrapper of that class, if all of the model's parameters are inside one."""
    count = len(list(model.parameters()))
    for module in model.modules():
        if any(cls.__name__ == class_name for cls in type(module).__mro__):
            return module if len(list(module.parameters())) == count else None
    return None

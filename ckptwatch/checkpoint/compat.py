"""torch's private names. tests/checkpoint/test_compat.py has a test for each.

Commands on files never load torch, so this module must not import it at the top.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.amp import GradScaler
    from torch.autograd.graph import Node
    from torch.distributed import Store
    from torch.distributed.tensor import DTensor
    from torch.optim import Optimizer
    from torch.utils.tensorboard import SummaryWriter

CALL_OVERRIDE = "_compiled_call_impl"
"""A function in this attribute of a module runs in place of the module's whole call, hooks included.

It is where `Module.compile` puts the compiled function.
"""


# Tensors


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse COO tensor. The public methods need a coalesced copy."""
    return tensor._indices(), tensor._values()


def shard_offsets(tensor: DTensor) -> tuple[int, ...]:
    """Where this rank's shard begins in the whole tensor, as torch's own checkpoints record it."""
    if not hasattr(tensor, "__create_chunk_list__"):  # It came with torch 2.5.
        helpers = importlib.import_module("torch.distributed._tensor._utils")
        locate = helpers.compute_local_shape_and_global_offset
        return tuple(locate(tensor.shape, tensor.device_mesh, tensor.placements)[1])
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The finished result, if `tensor` stands for a collective that is under way. Otherwise `tensor`."""
    if hasattr(tensor, "trigger_wait"):
        return tensor.trigger_wait()
    return tensor


def storage_id(tensor: torch.Tensor) -> int:
    """A number that tensors have in common if they share a storage.

    The storage's address would not do, because it is zero for every tensor on the meta device.
    """
    return tensor.untyped_storage()._cdata


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which `tensor` is a view, or `tensor` itself if it is not a view."""
    base = tensor._base
    return tensor if base is None else base


def write_count(tensor: torch.Tensor) -> int:
    """A counter that rises whenever `tensor` is changed in place.

    A tensor that was made in inference mode has no counter, and always gives zero.
    """
    if tensor.is_inference():
        return 0
    return tensor._version


def torch_functions_disabled() -> AbstractContextManager[None]:
    """A context in which neither a `TorchFunctionMode` nor a tensor subclass sees torch's functions."""
    import torch

    return torch._C.DisableTorchFunction()


def norms(tensors: list[torch.Tensor], widen: bool) -> tuple[torch.Tensor, ...]:
    """Each tensor's L2 norm, in one fused call. With `widen` they are float32, whatever the tensors are."""
    import torch

    return torch._foreach_norm(tensors, 2, dtype=torch.float32 if widen else None)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source to its target, in one fused call."""
    import torch

    torch._foreach_copy_(targets, sources)


def takes_step_hooks(optimizer: object) -> bool:
    """Whether `register_step_pre_hook` works on it."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


# Mixed precision


def gradient_scale(scaler: GradScaler) -> torch.Tensor | None:
    """The scale, once a loss has been scaled. The scaler's own method would wait for the device."""
    return getattr(scaler, "_scale", None)


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether the scaler has unscaled this optimizer's gradients since its last update."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name == "UNSCALED"


# Schedulers


def inner_schedulers(scheduler: object) -> list[object]:
    """Those that a `SequentialLR` or a `ChainedScheduler` is made of. Any other scheduler has none."""
    return list(getattr(scheduler, "_schedulers", ()))


# Autograd


def creation_order(node: Node) -> int:
    """A number that is higher for the nodes that the forward pass made later."""
    return node._sequence_nr()


def is_in_backward_pass() -> bool:
    """Whether autograd is running a backward pass on this thread."""
    import torch

    return torch._C._current_graph_task_id() != -1


def is_approximate(node: Node) -> bool:
    """Whether an autograd node stands for an approximation, such as `gelu(x, approximate="tanh")`."""
    return getattr(node, "_saved_approximate", "none") != "none"


# Modules


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The mapping in which a module keeps its own parameters. Writing to it runs no registration hook."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The mapping in which a module keeps its own buffers. Writing to it runs no registration hook."""
    return module._buffers


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set & module._buffers.keys()


def with_module_versions(values: Mapping[str, object], state_dict: Mapping[str, object]) -> dict[str, object]:
    """`values`, marked with the version that `state_dict` records for each module.

    Without the versions, `load_state_dict` takes the names for those of an old release and converts them.
    """
    marked = OrderedDict(values)
    marked._metadata = getattr(state_dict, "_metadata", None)  # type: ignore[attr-defined]
    return marked


def has_custom_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` would run a hook of this module, or a method from outside `torch.nn`."""
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        return True
    return not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")


def call_with_hooks(module: nn.Module) -> Callable[..., object]:
    """The function that runs a module's hooks and its `forward`, and disregards `CALL_OVERRIDE`."""
    return module._call_impl


# torch.compile


def is_compiler_loaded() -> bool:
    """Whether anything may have been compiled. The compiler takes seconds to import, so ask this first."""
    return "torch._dynamo" in sys.modules


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` made `function`."""
    return callable(function) and hasattr(function, "_torchdynamo_orig_callable")


def compiled_code_disabled() -> AbstractContextManager[object]:
    """A context in which whatever `torch.compile` made runs as the Python code that it was made from."""
    import torch

    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return _frame_hook_disabled()


@contextlib.contextmanager
def _frame_hook_disabled() -> Iterator[None]:
    """Before torch 2.6, keep compiled functions on this thread from switching on the compiler's hook."""
    from torch._dynamo import eval_frame

    name = "_maybe_set_eval_frame" if hasattr(eval_frame, "_maybe_set_eval_frame") else "set_eval_frame"
    set_hook = getattr(eval_frame, name)
    thread = threading.get_ident()

    def set_hook_on_other_threads(hook: object) -> object:
        return None if threading.get_ident() == thread else set_hook(hook)

    setattr(eval_frame, name, set_hook_on_other_threads)
    try:
        yield
    finally:
        setattr(eval_frame, name, set_hook)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or `module` itself if it is not such a wrapper."""
    return getattr(module, "_orig_mod", module)


# Distributed runs


def dtensor_api() -> ModuleType:
    """The module that has `distribute_tensor`. It has been public since torch 2.5."""
    import torch.distributed.tensor as public

    return public if hasattr(public, "DTensor") else importlib.import_module("torch.distributed._tensor")


def loaded_fsdp2_api() -> ModuleType | None:
    """The module that has `FSDPModule`, if anything has imported it. It has been public since torch 2.6."""
    for name in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
        if hasattr(sys.modules.get(name), "FSDPModule"):
            return sys.modules[name]
    return None


def default_store() -> Store | None:
    """The key-value store through which the job's processes found each other, while they are connected."""
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store() if dist.is_initialized() else None


def latest_join(ddp: nn.Module) -> object | None:
    """An object that is new for each `Join` that DDP has been put in, or None if there has been none."""
    config = ddp._join_config
    return config if config.enable else None  # type: ignore[union-attr]


def ignored_by_ddp(module: nn.Module) -> set[str]:
    """The names of the parameters and buffers that DDP has been told not to synchronise."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


# TensorBoard


def add_event(writer: SummaryWriter, event: object) -> None:
    """Queue a finished `Event` in the file of torch's, or tensorboardX's, `SummaryWriter`."""
    writer._get_file_writer().event_writer.add_event(event)


def replace_record_writer(writer: SummaryWriter, old: type, new: type) -> None:
    """If the writer's thread frames its events with an `old`, give it a `new` for the same file."""
    queue = getattr(writer._get_file_writer().event_writer, "_async_writer", None)
    thread = getattr(queue, "_worker", None)
    if thread is not None and type(getattr(thread, "_record_writer", None)) is old:
        thread._record_writer = new(thread._record_writer._writer)

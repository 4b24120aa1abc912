"""Each of torch's private names that ckptwatch uses, against the installed torch."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from tensorboard.compat.proto.event_pb2 import Event
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.tensorboard import SummaryWriter

from ckptwatch.checkpoint import compat
from tests.training import scalars

dtensor = compat.dtensor_api()


@pytest.fixture
def mesh():
    """A mesh over a gloo group that consists of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield init_device_mesh("cpu", (1,))
    finally:
        dist.destroy_process_group()


def test_coo_parts_are_the_stored_ones_and_not_coalesced():
    tensor = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,))
    indices, values = compat.coo_parts(tensor)
    assert indices.tolist() == [[2, 0, 2]]
    assert values.tolist() == [1.0, 2.0, 3.0]


@pytest.mark.parametrize("placement", [dtensor.Shard(0), dtensor.Shard(1), dtensor.Replicate()])
def test_the_only_shard_begins_at_the_origin(mesh, placement):
    tensor = dtensor.distribute_tensor(torch.ones(5, 3), mesh, [placement])
    assert compat.shard_offsets(tensor) == (0, 0)


def test_a_later_shard_begins_after_the_rows_of_the_earlier_ones():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # torch's own stand-in for a group lets this process be the second of two ranks.
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        whole = {"shape": torch.Size((5, 3)), "stride": (3, 1), "run_check": False}
        tensor = dtensor.DTensor.from_local(torch.ones(2, 3), mesh, [dtensor.Shard(0)], **whole)
        assert compat.shard_offsets(tensor) == (3, 0)
    finally:
        dist.destroy_process_group()


def test_a_pending_collective_becomes_a_plain_tensor(mesh):
    from torch.distributed._functional_collectives import all_reduce

    plain = torch.arange(3.0)
    pending = all_reduce(plain, "sum", mesh)
    assert type(pending) is not torch.Tensor
    result = compat.awaited(pending)
    assert type(result) is torch.Tensor
    assert torch.equal(result, plain)
    assert compat.awaited(plain) is plain


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_storage_ids_tell_shared_storage_from_separate(device):
    tensor = torch.empty(4, device=device)
    other = torch.empty(4, device=device)
    assert compat.storage_id(tensor) == compat.storage_id(nn.Parameter(tensor[1:]))
    assert compat.storage_id(tensor) != compat.storage_id(other)


def test_the_base_of_a_view_of_a_view():
    tensor = torch.ones(2, 3)
    assert compat.view_base(tensor.T[0]) is tensor
    assert compat.view_base(tensor) is tensor


def test_only_a_change_in_place_raises_the_write_count():
    tensor = torch.ones(3)
    before = compat.write_count(tensor)
    tensor.add(1)
    assert compat.write_count(tensor) == before
    tensor[1:].add_(1)
    assert compat.write_count(tensor) > before
    with torch.inference_mode():
        assert compat.write_count(torch.ones(3)) == 0


def test_a_mode_sees_nothing_while_torch_functions_are_disabled():
    seen = []

    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    tensor = torch.ones(2)
    with Listing():
        with compat.torch_functions_disabled():
            torch.sin(tensor)
        torch.cos(tensor)
    assert seen == [torch.cos]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_inside_the_backward_pass(reentrant):
    seen = []

    def block(x):
        seen.append(compat.is_in_backward_pass())
        return x.sin()

    x = torch.ones(2, requires_grad=True)
    torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert seen == [False, True]
    assert not compat.is_in_backward_pass()


def test_only_the_tanh_form_of_gelu_is_approximate():
    x = torch.ones(2, requires_grad=True)
    assert compat.is_approximate(functional.gelu(x, approximate="tanh").grad_fn)
    assert not compat.is_approximate(functional.gelu(x).grad_fn)
    assert not compat.is_approximate(functional.relu(x).grad_fn)


def test_the_parameter_table_is_the_module_s_own_and_writable():
    layer = nn.Linear(2, 2, bias=False)
    assert compat.parameter_table(layer) == {"weight": layer.weight, "bias": None}
    assert not compat.parameter_table(nn.Sequential(layer))
    replacement = nn.Parameter(torch.zeros(2, 2))
    compat.parameter_table(layer)["weight"] = replacement
    assert layer.weight is replacement


def test_the_buffer_table_is_the_module_s_own_and_writable():
    layer = nn.BatchNorm1d(2)
    assert list(compat.buffer_table(layer)) == ["running_mean", "running_var", "num_batches_tracked"]
    assert not compat.buffer_table(nn.Sequential(layer))
    replacement = torch.ones(2)
    compat.buffer_table(layer)["running_mean"] = replacement
    assert layer.running_mean is replacement


def test_non_persistent_buffers_are_those_that_the_state_dict_lacks():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    assert compat.non_persistent_buffer_names(layer) == {"cache"}
    assert "cache" not in layer.state_dict()


def test_values_with_module_versions_are_not_taken_for_an_old_checkpoint():
    layer = nn.BatchNorm1d(2)
    state = layer.state_dict()
    values = {name: value for name, value in state.items() if name != "num_batches_tracked"}
    # torch adds the counter by itself only to a checkpoint that is older than the counter.
    assert layer.load_state_dict(values, strict=False).missing_keys == []
    marked = compat.with_module_versions(values, state)
    assert layer.load_state_dict(marked, strict=False).missing_keys == ["num_batches_tracked"]


@pytest.mark.parametrize(
    "register", ["register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"]
)
def test_a_hook_is_custom_loading(register):
    layer = nn.BatchNorm1d(2)
    assert not compat.has_custom_loading(layer)
    # The first of the two has been public since torch 2.5.
    getattr(layer, register if hasattr(layer, register) else f"_{register}")(lambda *arguments: None)
    assert compat.has_custom_loading(layer)


def test_an_overridden_loading_method_is_custom_loading():
    calls = []

    class Custom(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            calls.append(self)

    layer = Custom(2, 2)
    layer.load_state_dict(layer.state_dict())
    assert calls == [layer]
    assert compat.has_custom_loading(layer)
    assert not compat.has_custom_loading(nn.Linear(2, 2))


def test_the_call_override_replaces_the_call_and_its_hooks():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    vars(layer)[compat.CALL_OVERRIDE] = lambda x: 10 * x
    assert layer(2) == 20
    assert compat.call_with_hooks(layer)(2) == 3


def test_compiling_in_place_sets_the_call_override():
    layer = nn.Identity()
    assert compat.CALL_OVERRIDE not in vars(layer)
    layer.compile(backend="eager")
    assert compat.is_compiled(vars(layer)[compat.CALL_OVERRIDE])


def test_a_compiled_function_is_told_from_a_plain_one():
    def double(x):
        return 2 * x

    assert compat.is_compiled(torch.compile(double, backend="eager"))
    assert not compat.is_compiled(double)
    assert not compat.is_compiled(None)


def test_the_module_inside_a_compiled_one():
    layer = nn.Linear(2, 2)
    compiled = torch.compile(layer, backend="eager")
    assert compiled is not layer
    assert compat.uncompiled(compiled) is layer
    assert compat.uncompiled(layer) is layer


def test_with_compiled_code_disabled_late_hooks_fire_and_nothing_is_compiled_again():
    def backend(graph, inputs):
        events.append("compile")
        return lambda *inputs: (events.append("run"), graph(*inputs))[1]

    events = []
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    compiled = torch.compile(model, backend=backend)
    compiled(torch.ones(2))
    with model[0].register_forward_hook(lambda *_: events.append("hook")), compat.compiled_code_disabled():
        compiled(torch.ones(2))
    compiled(torch.ones(2))
    assert events == ["compile", "run", "hook", "run"]


def test_fsdp2_is_found_once_it_is_imported():
    from torch.distributed._composable.fsdp import FSDPModule

    assert compat.loaded_fsdp2_api().FSDPModule is FSDPModule


def test_the_compiler_is_loaded_by_compiling_and_not_before():
    script = """
import sys
from ckptwatch.checkpoint import compat
assert "torch" not in sys.modules
import torch
assert not compat.is_compiler_loaded()
torch.compile(lambda x: x, backend="eager")
assert compat.is_compiler_loaded()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_inner_schedulers():
    schedulers = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD([torch.zeros(1)])
    parts = [schedulers.ConstantLR(optimizer), schedulers.StepLR(optimizer, 2)]
    assert compat.inner_schedulers(parts[0]) == []
    assert compat.inner_schedulers(schedulers.SequentialLR(optimizer, parts, [3])) == parts
    assert compat.inner_schedulers(schedulers.ChainedScheduler(parts)) == parts


def test_default_store(tmp_path):
    assert compat.default_store() is None
    given = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=given, rank=0, world_size=1)
    try:
        keys_before = given.num_keys()
        compat.default_store().set("key", "value")
        assert compat.default_store().get("key") == b"value" and given.num_keys() == keys_before + 1
    finally:
        torch.distributed.destroy_process_group()


def test_ignored_by_ddp():
    module = torch.nn.Linear(2, 2)
    assert compat.ignored_by_ddp(module) == set()
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    assert compat.ignored_by_ddp(module) == {"bias"}


def test_latest_join(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        assert compat.latest_join(model) is None
        with model.join():
            first = compat.latest_join(model)
        assert compat.latest_join(model) is first
        with model.join():
            second = compat.latest_join(model)
        assert second is not None and second is not first
    finally:
        torch.distributed.destroy_process_group()


def test_add_event(tmp_path):
    event = Event(step=7)
    event.summary.value.add(tag="ours", simple_value=2.0)
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("theirs", 1.0, 3)
        compat.add_event(writer, event)
    assert scalars(tmp_path) == {"theirs": {3: 1.0}, "ours": {7: 2.0}} and len(list(tmp_path.iterdir())) == 1


def test_norms():
    small = torch.tensor([3.0, 4.0])
    assert compat.norms([small, 2 * small], widen=False) == (5, 10)
    (wide,) = compat.norms([torch.full([4], 60_000, dtype=torch.float16)], widen=True)
    assert wide == 120_000 and wide.dtype is torch.float32


def test_copy_all():
    targets = [torch.zeros(2), torch.tensor(0)]
    compat.copy_all(targets, [torch.ones(2), torch.tensor(7)])
    assert [target.tolist() for target in targets] == [[1, 1], 7]


@pytest.mark.parametrize("fused", [False, True])
def test_the_stages_of_a_grad_scaler(fused):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight], fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert compat.gradient_scale(scaler) is None
    scaler.scale(weight.sum()).backward()
    assert compat.gradient_scale(scaler) == 8 and not compat.has_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert compat.has_unscaled(scaler, optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert not compat.has_unscaled(scaler, optimizer)

    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(compat.has_unscaled(scaler, optimizer)))
    scaler.step(optimizer)
    assert seen == [not fused]  # A fused optimizer unscales by itself.


def test_creation_order():
    first = torch.ones(1, requires_grad=True).exp()
    second = first.sin()
    assert compat.creation_order(first.grad_fn) < compat.creation_order(second.grad_fn)


def test_takes_step_hooks():
    assert compat.takes_step_hooks(torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1))
    assert not compat.takes_step_hooks(object.__new__(torch.optim.SGD))

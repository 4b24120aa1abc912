"""A save's tensors are opened as columns where they are ordinary, and the snapshot is the same either way."""

import pytest
import torch

from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.checkpoint.host_state import HostState
from ckptwatch.checkpoint.tensors.memory import HostTensors
from ckptwatch.scan.snapshots import measure, snapshot_of

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "nadam": torch.optim.NAdam,
    "adagrad": torch.optim.Adagrad,
}


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


UNUSUAL = {
    "transposed": lambda: torch.arange(6.0).view(2, 3).T,
    "negated": lambda: torch.tensor([2j]).conj().imag,
    "sparse": lambda: torch.eye(3).to_sparse(),
    "complex": lambda: torch.ones(3, dtype=torch.complex64),
    "empty": lambda: torch.empty(0),
    "meta": lambda: torch.empty(3, device="meta"),
    "freed": freed,
    "parameter": lambda: torch.nn.Parameter(torch.ones(3)),
    "list": lambda: [torch.ones(3)],
    "absent": lambda: None,
}


def trained(build_optimizer):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(40)))
    optimizer = build_optimizer(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}


def both_ways(content):
    """Whether the state was packed, and the snapshots with and without packing."""
    checkpoints = [open_checkpoint(content, packs_state=packs) for packs in (True, False)]
    is_packed = isinstance(checkpoints[0].optimizers[0].state, HostState)
    return is_packed, *(snapshot_of(measure(checkpoint)) for checkpoint in checkpoints)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_ordinary_state_is_packed_and_gives_what_its_file_gives(tmp_path, optimizer):
    content = trained(OPTIMIZERS[optimizer])
    is_packed, packed, plain = both_ways(content)
    assert is_packed and repr(packed) == repr(plain)

    torch.save(content, tmp_path / "save.pt")
    from_file = snapshot_of(measure(open_checkpoint(tmp_path / "save.pt")))
    assert len(packed.optimizer_state) == 80
    assert repr(packed.optimizer_state) == repr(from_file.optimizer_state)
    assert repr(packed.tensors) == repr(from_file.tensors)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_one_unusual_slot_is_never_read_by_its_address(kind):
    content = trained(torch.optim.Adam)
    content["optimizer_states"][0]["state"][7]["exp_avg"] = UNUSUAL[kind]()
    is_packed, packed, plain = both_ways(content)
    assert not is_packed and repr(packed) == repr(plain)
    assert HostTensors.of([torch.ones(3), UNUSUAL[kind]()]) is None


def test_a_nan_in_a_packed_slot_is_found_under_its_parameter():
    content = trained(torch.optim.Adam)
    content["optimizer_states"][0]["state"][7]["exp_avg_sq"][1] = torch.nan
    is_packed, packed, _ = both_ways(content)
    states = packed.optimizer_state
    ((name, stats),) = states.slots_where(states.slots.non_finite > 0)
    assert is_packed and (name, stats.name, stats.nan) == (states.names[7], "exp_avg_sq", 1)


def test_the_memory_outlives_a_tensor_that_is_given_other_data():
    tensor = torch.arange(100_000.0)
    tensors = HostTensors.of([tensor])
    tensor.data = torch.zeros(1)
    torch.full((100_000,), -1.0)  # This would take over the memory, if it had been freed.
    assert tensors[0].read(99_999, 1, None).tolist() == [99_999]

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from ckptwatch.monitor.clearing import LostPasses
from tests.versions.features import needs_fsdp2


@needs_fsdp2
def test_passes_that_fsdp_adds_up_out_of_sight_are_not_lost(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.Linear(2, 2)
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        optimizers = [torch.optim.SGD(model.parameters())]
        passes = LostPasses()
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)  # As Accelerate does.
            loss = model(torch.ones(2)).sum()
            if is_last:
                passes.before_further_pass(loss, optimizers, None, is_new_batch=True)
            loss.backward()
        passes.before_step(None)
        assert passes.steps == 0
    finally:
        torch.distributed.destroy_process_group()

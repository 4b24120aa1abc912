"""Two-rank runs for test_ranks.py, in one job. Each rank writes what it saw."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_lightning import strategies
from torch.distributed import fsdp

import ckptwatch
from tests.monitor.steps.support import QUICK, Faulty, outcomes, trace_in, watch_with
from tests.monitor.steps.test_cost import CountWaits
from tests.monitor.steps.test_norms import Oracle
from tests.training import Net, loader, trainer_for
from tests.versions.features import HAS_FSDP2


class OnRank1(Faulty):
    def __init__(self, strategy, phase=None, step=None, batches=24):
        super().__init__(phase if dist.get_rank() == 1 else None, step)
        self.is_sharded = strategy == "fsdp2"
        self.batches = batches

    def configure_model(self):
        if self.is_sharded:
            fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return loader(2 * self.batches)


class Validated(OnRank1):
    def validation_step(self, batch, batch_idx):
        self.net(batch[0])

    def val_dataloader(self):
        return loader(2)


def fit(folder, model, *callbacks, **options):
    strategy = strategies.ModelParallelStrategy(2, 1) if model.is_sharded else "ddp"
    options |= {"strategy": strategy, "devices": 2, "logger": False, "enable_checkpointing": False}
    trainer = trainer_for(folder, *callbacks, epochs=1, **options)
    try:
        trainer.fit(model)
    except ckptwatch.BadCheckpointError as error:
        return {"step": trainer.global_step, "error": str(error)}
    return {"step": trainer.global_step}


def origins(source):
    return [[item.step, item.batch, item.rank, item.phase, item.layer] for item in source.incidents]


def norms(folder, strategy):
    fit(folder, Validated(strategy), watch := watch_with(), oracle := Oracle(), accumulate_grad_batches=2)
    dist.barrier()
    trace = trace_in(folder)
    return {
        "true": list(oracle.norms.values()),
        "traced": trace.curves.grad_norm.tolist(),
        "layers": trace.layer_norms.layers,
        "checks": [[check.step, check.verdict, check.not_checked] for check in watch.live_checks],
    }


def added_waits(folder, strategy):
    counts = []
    weights = []
    for callbacks in ([watch_with()], []):
        model = OnRank1(strategy, batches=CountWaits.STEPS.stop + 1)
        with mock.patch("ckptwatch.monitor.steps.host.address_of", lambda tensor: 0):  # As on a device.
            fit(folder, model, counting := CountWaits(), *callbacks)
        counts.append(counting.waits.counts)
        weights.append([p.to_local() if model.is_sharded else p for p in model.parameters()])
    return {
        "added": sorted(counts[0] - counts[1]),
        "has_collectives": any("reduce" in name for _, name in counts[1]),
        "is_identical": all(map(torch.equal, *weights)),
    }


def incident(folder, strategy, phase, policy):
    seen = fit(folder, OnRank1(strategy, phase, 7, batches=70), watch := watch_with(policy))
    dist.barrier()
    return seen | {"incidents": origins(watch), "checks": [check.verdict for check in watch.live_checks]}


def slow_loop(folder):
    """Between two updates the ranks keep no pace, and the one with the bad batch is far behind."""
    model = torch.nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    watcher = ckptwatch.Watcher(folder, QUICK, model=model, optimizer=optimizer)
    for index, (inputs, labels) in enumerate(loader(60)):
        if dist.get_rank() == 1 and index == 12:
            inputs[0, 0] = torch.nan
        model.require_backward_grad_sync = index % 15 == 14
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        if dist.get_rank() == 1 and index == 33:
            time.sleep(0.5)
        watcher.step(loss, inputs, batch_index=index)
        if index % 15 == 14:
            optimizer.step()
            optimizer.zero_grad()
    watcher.close()
    dist.barrier()
    return {"incidents": origins(watcher), "checks": outcomes(watcher.live_checks)}


def main(root):
    dist.init_process_group("gloo")
    seen = {"slow loop": slow_loop(root / "loop")}
    for strategy in ("ddp", "fsdp2") if HAS_FSDP2 else ("ddp",):
        folder = root / strategy
        seen[strategy] = {
            "norms": norms(folder / "norms", strategy),
            "waits": added_waits(folder / "waits", strategy),
            "input": incident(folder / "input", strategy, "input", {"on_error": "stop"}),
            "forward": incident(folder / "forward", strategy, "forward", {"on_bad_step": "raise"}),
            "backward": incident(folder / "backward", strategy, "backward", {"on_bad_step": "stop"}),
        }
    (root / f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Plain loops on two ranks. They run inside the job of tests/integrations/lightning/ranks.py."""

import contextlib
import logging

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict

from ckptwatch import Watcher
from tests.training import Net, loader, rules_of
from tests.versions.features import HAS_FSDP2


def drift(model):
    model.module[1].weight += 1e-4


def poison(model):
    model.module[0].weight[0, 0] = torch.nan


def poison_shard(model):
    model[0].weight.to_local()[0, 0] = torch.nan


def take_step(model, optimizer, watcher, inputs, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    watcher.step(loss)
    optimizer.step()


def train(folder, wrap, fault=None, at=None, saving_ranks=(0, 1)):
    torch.manual_seed(0)
    model = wrap(Net())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    weights = None if isinstance(model, nn.parallel.DistributedDataParallel) else "0.weight"
    watcher = Watcher(
        folder / "history", {"on_error": "stop"}, model=model, optimizer=optimizer, weights=weights
    )
    step, rules = 0, []
    while step < 16 and not watcher.should_stop:
        for inputs, labels in loader():
            take_step(model, optimizer, watcher, inputs, labels)
            step += 1
            if step == at and dist.get_rank() == 1:
                with torch.no_grad():
                    fault(model)
        weights, moments = get_state_dict(model, optimizer)
        if dist.get_rank() in saving_ranks:
            report = watcher.save(
                {"model": weights, "optimizer": moments, "step": step}, folder / "last", step
            )
            rules.append(rules_of(report))
    dist.barrier()
    if len(saving_ranks) == 1:
        return {"step": step}
    return {"step": step, "rules": rules, "last_good": watcher.last_good.path}


def listen_for_stalls():
    unanswered = []
    logging.getLogger("ckptwatch").addFilter(
        lambda record: unanswered.append("no answer" in record.getMessage()) or True
    )
    return unanswered


def uneven(folder):
    """Rank 1 has more batches, and each rank passes its own count of steps."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    watcher = Watcher(folder / "history", "autopilot", model=model, optimizer=optimizer)
    unanswered = listen_for_stalls()
    step = 0
    reports = []
    for _ in range(2):
        with model.join():
            for inputs, labels in loader(30 + 5 * dist.get_rank()):
                take_step(model, optimizer, watcher, inputs, labels)
                step += 1
        reports.append(watcher.save(model.module, folder / "last.pt", step))
    watcher.close()
    return {"saves": [[each.step, each.verdict] for each in reports], "has_stalled": any(unanswered)}


def drifting(folder, cause):
    """At step 6 come a `teacher` that only rank 0 moves, `unshared` gradients, or one rank's `skip`."""
    torch.manual_seed(0)
    pair = nn.ModuleDict({"student": nn.Linear(8, 3), "teacher": nn.Linear(8, 3).requires_grad_(False)})
    pair.forward = pair.student.forward
    model = nn.parallel.DistributedDataParallel(pair)
    optimizer = torch.optim.Adam(pair.student.parameters(), lr=0.01)
    policy = {"on_warning": "recover", "rules": {"frozen-changed": "ignore"}}
    watcher = Watcher(folder / "history", policy, model=model, optimizer=optimizer)
    torch.manual_seed(dist.get_rank())
    for step, (inputs, labels) in enumerate(loader(16), 1):
        optimizer.zero_grad()
        with model.no_sync() if cause == "unshared" and step >= 6 else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
        watcher.step(loss)
        if (cause, step, dist.get_rank()) != ("skip", 6, 1):
            optimizer.step()
        if cause == "teacher" and step >= 6 and dist.get_rank() == 0:
            pair.teacher.weight.mul_(0.999)
        if step % 4 == 0:
            state = {"model": pair.state_dict(), "optimizer": optimizer.state_dict()}
            report = watcher.save(state, folder / "last.pt", step)
    watcher.close()
    return {"rules": rules_of(report), "actions": [incident.action for incident in watcher.incidents]}


def mishaps(folder):
    """Each leaves one rank without the other's answer, unless that is provided for."""
    model = nn.parallel.DistributedDataParallel(Net())
    watcher = Watcher(folder / "history", {"on_error": "stop"}, model=model)
    unanswered = listen_for_stalls()
    if dist.get_rank() == 0:
        watcher.save(model, folder / "first.pt", 100)
    watcher.step(1.0)
    with contextlib.suppress(OSError):
        watcher.save(model, folder / "first.pt/not-a-folder.pt", 101)
    verdict = watcher.save(model, folder / "last.pt", 102).verdict
    sharded = fsdp.fully_shard(Net())
    nested = Watcher(None, model=sharded).save(
        {"state": {"model": sharded.state_dict()}}, folder / "nested", 1
    )
    return {"verdicts": [verdict, nested.verdict], "has_stalled": any(unanswered)}


def run_cases(root):
    dist.init_process_group("gloo")
    ddp = nn.parallel.DistributedDataParallel
    seen = {
        "ddp-drift": train(root / "ddp-drift", ddp, drift, at=8),
        "ddp-nan": train(root / "ddp-nan", ddp, poison, at=10),
        "ddp-saved-by-0": train(root / "ddp-saved-by-0", ddp, saving_ranks=[0]),
        "uneven": uneven(root / "uneven"),
        **{cause: drifting(root / cause, cause) for cause in ("teacher", "unshared", "skip")},
    }
    if HAS_FSDP2:
        seen["mishaps"] = mishaps(root / "mishaps")
        seen["fsdp-nan"] = train(root / "fsdp-nan", fsdp.fully_shard, poison_shard, at=12)
    return seen

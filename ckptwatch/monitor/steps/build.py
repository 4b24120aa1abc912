"""Put the parts of this package together for one run on one rank."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.steps.advice import incident_of
from ckptwatch.monitor.steps.batches import BatchCopies
from ckptwatch.monitor.steps.guard import Guard
from ckptwatch.monitor.steps.log import StepLog
from ckptwatch.monitor.steps.parameters import Parameters
from ckptwatch.monitor.steps.reader import StepReader
from ckptwatch.monitor.steps.tracer import OnLoss, Tracer
from ckptwatch.policy import Policy
from ckptwatch.schema.incidents import Incident
from ckptwatch.schema.trace import Curves
from ckptwatch.util.log import Failures, say

if TYPE_CHECKING:
    from ckptwatch.monitor.request import LiveModel


def build_tracer(
    model: LiveModel | None,
    policy: Policy,
    ranks: Ranks,
    failures: Failures,
    *,
    folder: str | None,
    may_hide_scaler: bool,
    on_loss: OnLoss,
    on_incident: Callable[[Incident], object],
    on_steps: Callable[[Curves, np.ndarray], object],
) -> Tracer:
    """Every rank must call this.

    Args:
        model: The model in training. Without one or its optimizers, only the loss and the batches are traced.
        policy: Says what to do about a bad step.
        ranks: This process's place in the run.
        failures: Gets ckptwatch's own failures.
        folder: The run's folder in the history, on the leader.
        may_hide_scaler: Whether the loop may have a GradScaler that ckptwatch is not told of.
        on_loss: Gets each batch's loss, and what the trainer has divided it by.
        on_incident: Gets each incident, on the leader.
        on_steps: Gets the new rows of the curves and the logger's step for each, on the leader.
    """
    visible = model if model and model.optimizers and not model.hides_parameters else None
    parameters = Parameters(visible.module if visible else None, ranks.size)
    is_guarded = policy.guards_steps and visible is not None
    if is_guarded and ranks.size > 1:
        is_guarded = ranks.all_agree(("guard", 0), True)
    if policy.guards_steps and not is_guarded and ranks.is_leader:
        say(
            f"on_bad_step is {policy.on_bad_step}, but a bad step will reach the weights before it is found. "
            "To keep it from them, ckptwatch must see the optimizer's gradients, and run on every rank, "
            "with as many batches on each."
        )

    log = None
    if ranks.is_leader:
        describe = functools.partial(incident_of, policy=policy, is_guarded=is_guarded)
        log = StepLog(parameters, ranks, describe, on_incident, on_steps)
    copies = None
    if policy.steps.keep_batch:
        copies = BatchCopies(ranks.rank, ranks.broadcast(("batch folder", 0), folder))
    reader = StepReader(parameters, ranks, log, copies, may_hide_scaler, failures)
    guard = Guard(visible, reader, ranks.size > 1, failures) if visible and is_guarded else None
    return Tracer(reader, guard, on_loss)

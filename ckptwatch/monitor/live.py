"""Live checks, which judge the weights in memory as if they were being saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptwatch.monitor import replicas
from ckptwatch.monitor.judge import Judgement
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.recorder import Recorder
from ckptwatch.monitor.request import LiveModel, SaveRequest
from ckptwatch.monitor.scanner import SaveScan, with_facts
from ckptwatch.monitor.schedule import CheckSchedule
from ckptwatch.monitor.turns import Turns
from ckptwatch.policy import Policy
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import StatsTable
from ckptwatch.util.log import Failures

if TYPE_CHECKING:
    from torch.optim import Optimizer


class LiveChecker:
    """The leader checks alone, unless the weights are sharded.

    Args:
        recorder: Judges and records the checks.
        policy: The rules.
        ranks: This process's place in the run.
        turns: Guards the history.
        failures: Gets ckptwatch's own failures.
    """

    def __init__(
        self, recorder: Recorder, policy: Policy, ranks: Ranks, turns: Turns, failures: Failures
    ) -> None:
        self.schedule = CheckSchedule(ranks)
        self._recorder = recorder
        self._policy = policy
        self._ranks = ranks
        self._turns = turns
        self._failures = failures
        self._screened: set[tuple[str, str]] = set()
        """The rule and the advice of each finding that a screening has had."""

    def screen(self, request: SaveRequest) -> None:
        """On the leader: run the rules that need no weights, and call for a check on any new finding."""
        with self._failures.guard("screen the set-up"), self._turns.exclusive():
            outline = _outline_of(request.model) if request.model else Snapshot()
            tip = self._recorder.judge.history.tip
            self._screened.update((finding.rule, finding.advice) for finding in (tip.findings if tip else ()))
            for finding in self._recorder.judge.screen(with_facts(outline, request)):
                if finding.severity != "note" and (finding.rule, finding.advice) not in self._screened:
                    self._screened.add((finding.rule, finding.advice))
                    self.schedule.call_for_check()

    def check(
        self, request: SaveRequest, prepare: Callable[[SaveRequest], None], is_together: bool
    ) -> Judgement | None:
        """Returns the judgement, on the leader. `is_together` says that every rank should be here."""
        model = request.model
        shows_weights = model is not None and not model.hides_parameters
        if not shows_weights and not self._has_news_without_weights():
            return None
        is_sharded = model is not None and shows_weights and _is_sharded(model)
        # A run that can recover must also find damage to another rank's replica.
        compares_replicas = self._policy.recovers and is_together and bool(model and model.replicas)
        if model and not compares_replicas:
            request.model = replace(model, replicas={})
        if is_sharded and not (is_together and self._ranks.all_agree(("live check", request.step), True)):
            return None
        if not (is_sharded or compares_replicas or self._ranks.is_leader):
            return None

        request.content = {"state_dict": {}}
        with self._failures.guard("read the weights in memory", request.not_checked):
            request.content = _content_of(model)
        prepare(request)
        with self._turns.inside(), self._ranks.at_work():
            with SaveScan(
                request, self._ranks, is_beside_write=False, known=self._recorder.known_layers
            ) as scan:
                pass
            snapshot = scan.snapshot(self._policy.spectra, self._failures)
            if not self._ranks.is_leader:
                return None
            with self._turns.exclusive():
                judgement = self._recorder.record_live(snapshot, request.logger_step)
                self._recorder.write_trace(request.live.trace)
        self.schedule.note_check()
        return judgement

    def _has_news_without_weights(self) -> bool:
        """Such a check cannot be `ok`, so a run that is judged at its saves gets none without a cause."""
        history = self._recorder.judge.history
        return self.schedule.is_wanted or bool(history.pending_incidents) or history.tip is None


def _is_sharded(model: LiveModel) -> bool:
    """After a forward pass without a backward one, FSDP2 may leave whole parameters in the model."""
    has_fsdp = any(hasattr(type(module), "reshard") for module in model.module.modules())
    return has_fsdp or any(map(replicas.is_shard, model.module.parameters()))


def _content_of(model: LiveModel | None) -> dict[str, object]:
    """What a full save would hold. Hidden parameters are left out, as they need a collective."""
    if model is None or model.hides_parameters:
        return {"state_dict": {}}
    content: dict[str, object] = {"state_dict": model.module.state_dict()}
    if model.optimizers:
        content["optimizer_states"] = [_state_of(optimizer) for optimizer in model.optimizers]
    return content


def _outline_of(model: LiveModel) -> Snapshot:
    """A snapshot with the tensors' names, shapes and types, for which no value is read."""
    tensors = {}
    if not model.hides_parameters:
        for name, tensor in (
            *model.module.named_parameters(remove_duplicate=False),
            *model.module.named_buffers(),
        ):
            dtype = str(tensor.dtype).removeprefix("torch.")
            tensors[name] = TensorStats(name, tuple(tensor.shape), dtype, tensor.numel())
    return Snapshot(tensors=StatsTable.of(tensors))


def _state_of(optimizer: Optimizer) -> dict[str, object]:
    """Like its `state_dict`, which some optimizers refuse or answer with a collective."""
    numbers: dict[int, int] = {}
    groups = []
    for group in optimizer.param_groups:
        members = [numbers.setdefault(id(parameter), len(numbers)) for parameter in group["params"]]
        groups.append({**group, "params": members})
    state = {numbers[id(key)]: value for key, value in optimizer.state.items() if id(key) in numbers}
    return {"state": state, "param_groups": groups}

"""Scan a save while it is being written, and make its snapshot."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import replace
from types import TracebackType

from ckptwatch.checkpoint import Checkpoint, open_checkpoint
from ckptwatch.checkpoint.settings import flat_settings
from ckptwatch.monitor import replicas
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.request import Occasion, SaveRequest
from ckptwatch.scan.hyperparameters import recordable
from ckptwatch.scan.items import Item
from ckptwatch.scan.quantized import KnownLayers
from ckptwatch.scan.snapshots import Measurement, Results, damage_records, measure, snapshot_of
from ckptwatch.scan.source import scan_source
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import StatsTable
from ckptwatch.util.errors import CheckpointError
from ckptwatch.util.log import Failures
from ckptwatch.util.progress import Meter
from ckptwatch.util.threads import is_confined_to_one_thread


class SaveScan:
    """This rank's scan of one save. It runs on a thread of its own for as long as the `with` body does.

    The leader scans the content. Another rank scans its shards of it, or else its replicas of the parameters.
    With a device that must not be driven from two threads, such as MPS, the scan follows the body instead.
    A failure is held back until the snapshot is asked for, so that it cannot disturb the write.
    """

    def __init__(self, request: SaveRequest, ranks: Ranks, is_beside_write: bool, known: KnownLayers) -> None:
        self._known = known
        self._request = request
        self._ranks = ranks
        # The write takes longer than the scan, and needs a core to itself.
        self._threads = max(ranks.threads - 1, 1) if is_beside_write else ranks.threads
        self._replicas = request.model.replicas if request.model and request.content is not None else {}
        self._measurement: Measurement | None = None
        self._results: Results = {}
        """What another rank than the leader sends to it."""
        self._replica_items: list[Item] = []
        self._error: Exception | None = None
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._run, name="ckptwatch-scan")
        self.checkpoint: Checkpoint | None = None
        self.has_optimizer = False
        """Whether the save holds what a resume needs besides the weights."""
        if request.content is not None and (ranks.is_leader or request.live.is_sharded):
            self._open(request.content)  # Now, because a sharded write takes the content apart.
        elif self._replicas:
            self._open_replicas()  # On this thread, whose CUDA stream may still be writing them.
        self._follows_body = is_confined_to_one_thread()

    def __enter__(self) -> SaveScan:
        if self._follows_body:
            return self
        try:
            self._thread.start()
        except RuntimeError:  # No thread can be started while the interpreter shuts down.
            self._run()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """The scan reads the live weights, so it must end before training goes on."""
        self._is_cancelled = error is not None
        if self._follows_body and error is None:
            self._run()
        try:
            if self._thread.is_alive():
                self._thread.join()
        except BaseException:
            self._is_cancelled = True
            self._thread.join()
            raise

    def snapshot(self, spectra: bool, failures: Failures) -> Snapshot:
        """Every rank must call this. It is empty on all but the leader, and there if the scan has failed."""
        request = self._request
        others = self._exchange()
        reasons: list[str] = []
        with failures.guard("check a save", reasons):
            if self._error:
                raise self._error
            if self._ranks.is_leader:
                return self._whole_snapshot(others, spectra)
        return Snapshot(request.step, request.epoch, not_checked=[*reasons, *request.not_checked])

    def _whole_snapshot(self, others: list[Results | str] | None, spectra: bool) -> Snapshot:
        if self._measurement is None:
            assert self._request.path is not None  # A request without content names a file.
            training = self._request.live.training
            self.checkpoint, snapshot = scan_source(
                self._request.path,
                spectra=spectra,
                known=self._known,
                on_open=training.name_state if training else None,
            )
            self.has_optimizer = snapshot.optimizer_state is not None
        else:
            snapshot = self._merged(self._measurement, others, spectra)
        if written := self._request.written:
            snapshot = replace(snapshot, damage=[*snapshot.damage, *damage_records(written.verify())])
        return with_facts(snapshot, self._request)

    def _open(self, content: Mapping[str, object]) -> None:
        try:
            self.checkpoint = self._request.written or open_checkpoint(content, packs_state=True)
            # A trainer that writes the optimizer by other means still leaves the schedulers in the content.
            self.has_optimizer = bool(self.checkpoint.optimizers) or "lr_schedulers" in content
        except Exception as error:
            self._error = error

    def _open_replicas(self) -> None:
        try:
            self._replica_items = replicas.open_replicas(self._replicas)
        except Exception as error:
            self._error = error

    def _run(self) -> None:
        try:
            if self.checkpoint:
                meter = Meter(cancelled=lambda: self._is_cancelled)
                self._measurement = measure(self.checkpoint, self._threads, meter, self._known)
                if not self._ranks.is_leader:
                    self._results = self._measurement.results()
            elif self._replica_items:
                self._results = replicas.measure_replicas(self._replica_items, self._threads)
        except Exception as error:
            self._error = error

    def _exchange(self) -> list[Results | str] | None:
        """What each other rank measured, or why it could not. None if they did not take part."""
        request = self._request
        if request.content is None or not (request.live.is_sharded or self._replicas):
            return []
        if request.occasion is Occasion.EMERGENCY:
            return None if self._ranks.size > 1 else []
        own: Results | str = self._results
        if self._error:
            own = f"The scan failed on rank {self._ranks.rank} with {self._error!r}."
        if request.live.is_sharded:
            return self._ranks.gather(("shards", request.step), own, is_required=True)
        return self._ranks.gather(("replicas", request.step), own)

    def _merged(
        self, measurement: Measurement, others: list[Results | str] | None, spectra: bool
    ) -> Snapshot:
        live = self._request.live
        failures = [item for item in others or () if isinstance(item, str)]
        parts = [item for item in others or () if not isinstance(item, str)]
        if live.training:
            live.training.name_state(measurement.plan.checkpoint)

        if live.is_sharded:
            if failures:
                raise CheckpointError(failures[0])
            snapshot = snapshot_of(measurement, parts, spectra)
            if others is None:
                return _as_unscanned(
                    snapshot, "The other ranks took no part in this save, so their shards were not scanned."
                )
            return snapshot

        snapshot = snapshot_of(measurement, spectra=spectra)
        remarks = [f"Not all replicas were compared. {failure}" for failure in failures]
        if others is None:
            remarks.append("The replicas were not compared, as the other ranks took no part in this save.")
        drifted = None
        if live.replica_names and parts:
            drifted = replicas.drifted(snapshot, live.replica_names, parts)
        return replace(snapshot, drifted=drifted, not_checked=[*snapshot.not_checked, *remarks])


def with_facts(snapshot: Snapshot, request: SaveRequest) -> Snapshot:
    """Add what the content does not tell."""
    live = request.live
    if live.training:
        snapshot = live.training.added_to(snapshot)
    if request.model and request.model.hides_parameters and _has_placeholders(snapshot):
        snapshot = _as_unscanned(
            snapshot,
            "ckptwatch could not scan the weights, because they are sharded out of its sight. "
            "Run 'ckptwatch check' on the folder of the saves.",
        )
    metrics = request.metrics if request.has_all_metrics else snapshot.metrics | request.metrics
    settings = recordable(flat_settings(request.model.settings)) if request.model else {}
    return replace(
        snapshot,
        step=request.step,
        epoch=snapshot.epoch if request.epoch is None else request.epoch,
        averaged=snapshot.averaged or request.averaged,
        reloaded=request.reloaded,
        metrics=metrics,
        loss=live.loss,
        steps=live.steps,
        expected=live.expected,
        is_final=request.is_final,
        mirrors_model=snapshot.mirrors_model and not (snapshot.averaged or request.averaged),
        setup=live.setup or snapshot.setup,
        progress=snapshot.progress if request.progress is None else request.progress,
        hyperparameters=settings | snapshot.hyperparameters,
        capture=live.capture,
        resume_mismatch=live.resume_mismatch,
        not_checked=[*snapshot.not_checked, *request.not_checked],
    )


def _has_placeholders(snapshot: Snapshot) -> bool:
    """Whether empty tensors, or none at all, stand for weights that are written by other means."""
    tensors = snapshot.tensors.values()
    return not tensors or any(not stats.numel or not stats.scanned for stats in tensors)


def _as_unscanned(snapshot: Snapshot, reason: str) -> Snapshot:
    """The buffers alone must not make a save count as checked, so only tensors with NaN or Inf are kept."""
    tensors = {}
    for name, stats in snapshot.tensors.items():
        if stats.non_finite:
            tensors[name] = stats
        else:
            tensors[name] = TensorStats(name, stats.shape, stats.dtype, stats.numel)
    return replace(snapshot, tensors=StatsTable.of(tensors), not_checked=[reason, *snapshot.not_checked])

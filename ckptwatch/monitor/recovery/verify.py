"""Make sure that a file still holds the very save that was judged."""

from __future__ import annotations

from ckptwatch.checkpoint import Checkpoint
from ckptwatch.scan.snapshots import measure, snapshot_of
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.errors import CheckpointError
from ckptwatch.util.text import listing


def require_as_recorded(checkpoint: Checkpoint, recorded: Snapshot) -> None:
    """Read every value, and raise CheckpointError unless the digests are those of the snapshot.

    A snapshot that has been thinned out has none. Then only the format's own checksums protect the values.
    """
    found = snapshot_of(measure(checkpoint))
    # The ranks' buffers may differ, and a distributed checkpoint takes each from whichever rank it likes.
    arbitrary = recorded.buffers if checkpoint.contents.format == "torch-distributed" else frozenset()
    changed = []
    for now, then in ((found.tensors, recorded.tensors), (found.other_weights, recorded.other_weights)):
        for name in sorted(now.keys() & then.keys() - arbitrary):
            if then[name].scanned and now[name].digest != then[name].digest:
                changed.append(name)

    # A file has no names for an optimizer's state, so its digests are compared as a whole.
    if found.optimizer_state is not None and not _optimizer_digests(recorded) <= _optimizer_digests(found):
        changed.append("the optimizer's state")
    if changed:
        raise CheckpointError(f"It no longer holds the values that were saved in {listing(changed)}.")


def _optimizer_digests(snapshot: Snapshot) -> set[str]:
    states = snapshot.optimizer_state
    return set(filter(None, states.slots["digest"].tolist())) if states else set()

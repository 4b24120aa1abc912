"""Under DDP's `join()`, a rank may run out of batches before the others, and each counts its own steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptwatch.checkpoint import compat
from ckptwatch.monitor.ranks import Ranks

if TYPE_CHECKING:
    from torch import nn


class Joins:
    """From the first join on, the ranks are apart while they train, and meet only to save and to close.

    Args:
        ddp: The model's DDP wrapper, if it has one.
        ranks: The processes that train it.
    """

    def __init__(self, ddp: nn.Module | None, ranks: Ranks) -> None:
        self._ddp = ddp
        self._ranks = ranks
        self._latest: object = None
        self._count = 0
        """How many joins there have been. Unlike the steps, all ranks count these alike."""

    def before_step(self) -> None:
        self._look()
        self._ranks.are_apart = self._ranks.are_uneven

    def meet(self, occasion: str, step: int) -> int:
        """The step that all ranks go by from here on, which is rank 0's."""
        self._look()
        self._ranks.are_apart = False
        return self._ranks.broadcast((occasion, self._count), step) if self._count else step

    def _look(self) -> None:
        latest = compat.latest_join(self._ddp) if self._ddp is not None and self._ranks.size > 1 else None
        if latest is not None and latest is not self._latest:
            self._latest = latest
            self._count += 1
            self._ranks.are_uneven = True

"""What the processes of a distributed run tell each other.

The messages go through the key-value store of the job, never through a collective. A collective that one
rank misses hangs the others, or pairs up with the next collective of training. A message that is missing
only costs its sender's part of a check.

The leader, rank 0, judges the saves. It waits for the others only briefly, because a program may save on
rank 0 alone. The others wait for it as long as it is at work on a save, and otherwise for a minute.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from ckptwatch.checkpoint import compat
from ckptwatch.util.log import Failures, say
from ckptwatch.util.threads import default_threads

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")
Answer = TypeVar("Answer")

Topic = tuple[str, int]
"""What an exchange is about, and at which step. Repeats of a topic are told apart by counting them."""

_TIME_LIMIT = 1800.0
"""The seconds to wait for a rank that is known to be on its way. torch's collectives wait as long."""
_FIRST_PATIENCE = 5.0
"""The seconds to wait for a rank that may not be taking part. Each absence cuts this to a tenth."""
_USUAL_PATIENCE = 1.0
"""What the patience goes back to when all ranks take part again."""
_FOLLOWER_PATIENCE = 60.0
"""The seconds to wait for a leader that is not at work. It often has duties that the others don't."""
_LONGEST_PAUSE = 0.05
_CHUNK_BYTES = 4 << 20
"""torch's store refuses values of more than 8 MB."""

_channel_numbers = itertools.count()


class Ranks:
    """This process's place in the run. This base class serves one process, or several with no connection."""

    def __init__(self, rank: int = 0, size: int = 1, ranks_on_node: int | None = None) -> None:
        self.rank = rank
        self.size = size
        self.is_leader = rank == 0
        self.threads = default_threads(ranks_on_node)
        """This rank's share of the cores."""
        self.are_uneven = False
        """Whether the ranks may have seen different numbers of batches."""
        self.are_apart = False
        """While this is set, the ranks may be at different steps. Each exchange then goes as if alone."""

    def gather(self, topic: Topic, value: T, *, is_required: bool = False) -> list[T] | None:
        """Send `value` to the leader, without waiting.

        The leader gets the other ranks' values, or None if one is absent. With `is_required`, the ranks are
        known to be at this point together, and it waits much longer.
        """
        return [] if self.size == 1 else None

    def broadcast(self, topic: Topic, value: T, *, is_required: bool = False) -> T:
        """The leader's value. A rank that cannot get it keeps its own."""
        return value

    def agree(self, topic: Topic, value: T, decide: Callable[[list[T] | None], Answer]) -> Answer:
        """The leader's `decide` of the others' values, or of None unless all of them will get the answer.

        A rank that gets no answer returns its own `decide(None)`.
        """
        return decide([] if self.size == 1 else None)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """While the leader is in here, the others go on waiting for it."""
        yield

    def publish(self, name: str, value: object) -> None:
        """On the leader: leave a value for the others to look up at any time."""

    def look_up(self, name: str) -> object:
        """The value that the leader published last, or None."""
        return None

    def post(self, value: object) -> None:
        """On another rank than the leader: send it a value, for whenever it next calls `receive`."""

    def receive(self) -> list[object]:
        """On the leader: the values that have been posted since the last call. It doesn't wait for any."""
        return []

    def all_agree(self, topic: Topic, is_ready: bool) -> bool:
        """Whether every rank is here and ready. All get the same answer."""
        return self.agree(topic, is_ready, lambda others: is_ready and others is not None and all(others))


class ConnectedRanks(Ranks):
    """The ranks of the default process group. A failure or a timeout leaves each with what it knows."""

    def __init__(self, rank: int, size: int, ranks_on_node: int | None, failures: Failures) -> None:
        super().__init__(rank, size, ranks_on_node)
        self._failures = failures
        # The store can outlive a restart of the job, and may serve several runs in a row.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"ckptwatch/{attempt}/{next(_channel_numbers)}"
        self._counts: Counter[tuple[str, Topic]] = Counter()
        self._posts: Counter[int] = Counter()
        """How many of each rank's posts this one has sent or received."""
        self._patience = _FIRST_PATIENCE
        self._joining_ends = time.monotonic() + _FIRST_PATIENCE
        with self._failures.guard("reach the other ranks"):
            if store := compat.default_store():
                store.set(self._member_key(rank), "")

    def gather(self, topic: Topic, value: T, *, is_required: bool = False) -> list[T] | None:
        if self.are_apart:
            return None
        key = self._next_key("gather", topic)
        with self._failures.guard("reach the other ranks"):
            store = compat.default_store()
            if store and self.is_leader:
                return self._collect(store, key, is_required)
            if store and self._has_leader(store):
                _put(store, f"{key}/{self.rank}", value)
        return None

    def broadcast(self, topic: Topic, value: T, *, is_required: bool = False) -> T:
        if self.are_apart:
            return value
        key = self._next_key("broadcast", topic)
        with self._failures.guard("reach the other ranks"):
            store = compat.default_store()
            if store and self.is_leader:
                self._send_to_all(store, key, value)
            elif store and self._has_leader(store) and self._await(store, key, is_required):
                return _take(store, f"{key}/{self.rank}")  # type: ignore[return-value]
        return value

    def agree(self, topic: Topic, value: T, decide: Callable[[list[T] | None], Answer]) -> Answer:
        if self.are_apart:
            return decide(None)
        # A rank that is tired of waiting withdraws its question. The first to count up the claim has it, so
        # the leader never counts on a rank that has left.
        question = self._next_key("question", topic)
        answer = f"{question}/answer"
        if self.is_leader:
            others: list[T] | None = None
            with self._failures.guard("reach the other ranks"):
                if store := compat.default_store():
                    others = self._collect_and_claim(store, question)
            decision = decide(others)
            with self._failures.guard("reach the other ranks"):
                if store := compat.default_store():
                    self._send_to_all(store, answer, decision)
            return decision

        with self._failures.guard("reach the other ranks"):
            store = compat.default_store()
            if store and self._has_leader(store):
                claim = f"{question}/claim/{self.rank}"
                _put(store, f"{question}/{self.rank}", value)
                is_answered = self._await(store, answer, is_required=False)
                if not is_answered and store.add(claim, 1) > 1:
                    is_answered = self._await(store, answer, is_required=True)
                if is_answered:
                    store.delete_key(claim)
                    return _take(store, f"{answer}/{self.rank}")  # type: ignore[return-value]
        return decide(None)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        self._count_work(1)
        try:
            yield
        finally:
            self._count_work(-1)

    def publish(self, name: str, value: object) -> None:
        with self._failures.guard("reach the other ranks"):
            if store := compat.default_store():
                _put(store, f"{self._prefix}/published/{name}", value)

    def look_up(self, name: str) -> object:
        key = f"{self._prefix}/published/{name}"
        with self._failures.guard("reach the other ranks"):
            store = compat.default_store()
            if store and store.check([key]):
                return _read(store, key)
        return None

    def post(self, value: object) -> None:
        with self._failures.guard("reach the other ranks"):
            store = compat.default_store()
            if store and self._has_leader(store):
                _put(store, self._post_key(self.rank), value)
                self._posts[self.rank] += 1

    def receive(self) -> list[object]:
        values = []
        with self._failures.guard("reach the other ranks"):
            store = compat.default_store()
            for rank in range(1, self.size):
                while store and store.check([self._post_key(rank)]):
                    values.append(_take(store, self._post_key(rank)))
                    self._posts[rank] += 1
        return values

    def _post_key(self, rank: int) -> str:
        return f"{self._prefix}/post/{rank}/{self._posts[rank]}"

    def _collect(self, store: Store, key: str, is_required: bool) -> list[T] | None:
        others = range(1, self.size)
        if not self._have_joined(store, others):
            return None
        keys = [f"{key}/{rank}" for rank in others]
        if _wait(lambda: store.check(keys), _TIME_LIMIT if is_required else self._patience):
            self._patience = max(self._patience, _USUAL_PATIENCE)
            return [_take(store, key) for key in keys]  # type: ignore[misc]
        self._patience /= 10
        return None

    def _collect_and_claim(self, store: Store, question: str) -> list[T] | None:
        values: list[T] | None = self._collect(store, question, is_required=False)
        if values is None:
            return None
        claims = [store.add(f"{question}/claim/{rank}", 1) for rank in range(1, self.size)]
        return values if set(claims) == {1} else None

    def _send_to_all(self, store: Store, key: str, value: object) -> None:
        for rank in range(1, self.size):
            _put(store, f"{key}/{rank}", value)

    def _await(self, store: Store, key: str, is_required: bool) -> bool:
        """On another rank than the leader: wait for its message. Returns whether that has come."""

        def has_come() -> bool:
            return bool(store.check([f"{key}/{self.rank}"]))

        deadline = time.monotonic() + _TIME_LIMIT
        was_at_work = False
        while not _wait(has_come, _FOLLOWER_PATIENCE) and time.monotonic() < deadline:
            is_at_work = store.add(f"{self._prefix}/at work", 0) > 0
            if not (is_required or is_at_work or was_at_work):
                break
            was_at_work = is_at_work  # Its work may have ended just now, with the message still to come.
        if not has_come():
            say(f"rank {self.rank} got no answer from rank 0, and goes on without it.")
        return has_come()

    def _count_work(self, change: int) -> None:
        with self._failures.guard("reach the other ranks"):
            store = compat.default_store()
            if store and self.is_leader:
                store.add(f"{self._prefix}/at work", change)

    def _has_leader(self, store: Store) -> bool:
        return self._have_joined(store, range(1))

    def _have_joined(self, store: Store, ranks: range) -> bool:
        """Whether those ranks run ckptwatch at all. They get a moment after this one has started."""
        keys = [self._member_key(rank) for rank in ranks]
        return _wait(lambda: store.check(keys), self._joining_ends - time.monotonic())

    def _member_key(self, rank: int) -> str:
        return f"{self._prefix}/member/{rank}"

    def _next_key(self, kind: str, topic: Topic) -> str:
        self._counts[kind, topic] += 1
        name, step = topic
        return f"{self._prefix}/{kind}/{name}/{step}/{self._counts[kind, topic]}"


def connect(rank: int, size: int, ranks_on_node: int | None, failures: Failures) -> Ranks:
    """The ranks of a run with `size` processes. Every rank that runs ckptwatch must call this as often."""
    import torch.distributed as dist

    if size > 1 and dist.is_available() and dist.is_initialized() and dist.get_world_size() == size:
        return ConnectedRanks(rank, size, ranks_on_node, failures)
    return Ranks(rank, size, ranks_on_node)


def _wait(is_done: Callable[[], bool], seconds: float) -> bool:
    """The store's own `wait` would lock out this process's other threads, and logs every timeout."""
    deadline = time.monotonic() + seconds
    pause = _LONGEST_PAUSE / 256
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


def _put(store: Store, key: str, value: object) -> None:
    """Store the value in chunks. `key` itself is set last, to their number."""
    data = pickle.dumps(value)
    starts = range(0, len(data), _CHUNK_BYTES)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", data[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def _chunk_keys(store: Store, key: str) -> list[str]:
    return [f"{key}/{index}" for index in range(int(store.get(key)))]


def _read(store: Store, key: str) -> object:
    # Like torch's object collectives, this unpickles what another rank of the same job has sent.
    return pickle.loads(b"".join(map(store.get, _chunk_keys(store, key))))


def _take(store: Store, key: str) -> object:
    value = _read(store, key)
    for used in (*_chunk_keys(store, key), key):
        store.delete_key(used)
    return value

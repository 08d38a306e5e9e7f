"""Messages between ranks, on a group of the auditor's own and under a time limit.

Nothing here touches the job's process groups, so a rank that gives up leaves none of them in the
middle of a collective. Sending never waits. Receiving waits for at most the limit, and meanwhile
answers what other ranks ask for. There is no thread, and a channel lasts for one audited step.
"""

import contextlib
import datetime
import json
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad._torch import distributed

LIMIT = "PHANTOMGRAD_RANK_TIMEOUT"
_DEFAULT_SECONDS = 30.0
_HEADER_BYTES = 512
_HEADER, _BODY = 1, 2  # tags
_ASK, _QUIT = "?", "!"
_POLL_SECONDS = 0.05


class Unreachable(Exception):
    """A rank did not take part. The message says which, and why."""


def configured() -> float | None:
    """The user's time limit, in seconds."""
    if not (text := os.environ.get(LIMIT)):
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{LIMIT} must be a positive number of seconds, not {text!r}")


def time_limit(patience: float = 0.0) -> float:
    """The seconds that a rank waits for another. A slow step may ask for more `patience`.

    Meanwhile a third may be waiting for it in one of the job's collectives, which must not expire.
    """
    return min(configured() or max(_DEFAULT_SECONDS, patience), distributed.shortest_timeout() / 4)


class Channel:
    """Connects `ranks`, which must all open it in the same corner of the store, and close it."""

    def __init__(self, store: Any, ranks: Sequence[int], patience: float = 0.0) -> None:
        self.ranks, self.rank = tuple(ranks), distributed.rank()
        self.answer: Callable[[str], Tensor | None] = lambda _: None
        """Gives what another rank has asked for by name."""
        self.bytes_sent = 0
        self._seconds = time_limit(patience)
        self._places = {rank: place for place, rank in enumerate(self.ranks)}
        self._inbox: dict[tuple[int, str], deque[Tensor | None]] = defaultdict(deque)
        self._in_flight: dict[int, deque[tuple[int, Any]]] = defaultdict(deque)
        self._sent: dict[int, int] = defaultdict(int)
        self._received: dict[int, int] = defaultdict(int)
        self._group: Any = None
        if len(self.ranks) > 1:
            with _failing_as("the ranks could not connect (is GLOO_SOCKET_IFNAME set?)"):
                self._group = self._connect(store)

    def close(self, error: BaseException | None = None) -> None:
        """Let the last messages arrive or, after an error, tell the others to stop waiting."""
        if self._group is None:
            return
        if error is None:
            with contextlib.suppress(RuntimeError):
                for sends in self._in_flight.values():
                    for _, work in sends:
                        work.wait(datetime.timedelta(seconds=self._seconds))
        else:
            why = str(error) if isinstance(error, Unreachable) else f"rank {self.rank} gave up"
            for peer in self.ranks:
                with contextlib.suppress(Unreachable):
                    self.send(peer, _QUIT + why, None)
            time.sleep(_POLL_SECONDS)  # A rank that is listening takes the message at once.
        self._group = None
        self._in_flight.clear()
        self._inbox.clear()

    def send(self, peer: int, key: str, tensor: Tensor | None) -> None:
        """Send a tensor, which must not be written afterwards."""
        if peer == self.rank:
            self._inbox[peer, key].append(tensor)
            return
        form = None if tensor is None else (str(tensor.dtype).removeprefix("torch."), tensor.shape)
        header = json.dumps([key, form, self._received[peer]]).encode().ljust(_HEADER_BYTES)
        parts = [(_HEADER, _from_bytes(header))]
        if tensor is not None and tensor.numel():
            parts.append((_BODY, tensor.detach().cpu().contiguous()))
        self._sent[peer] += 1
        with _failing_as(f"rank {peer} has left"):
            for tag, part in parts:
                work = self._group.send([part], self._places[peer], tag)
                self._in_flight[peer].append((self._sent[peer], work))
                self.bytes_sent += part.nbytes

    def receive(self, peer: int, key: str) -> Tensor | None:
        """The next tensor that a rank has sent under this key. It is on the host."""
        while not self._inbox[peer, key]:
            with _failing_as(f"rank {peer} left, or was silent for {self._seconds:g} s"):
                self._listen()
        tensor = self._inbox[peer, key].popleft()
        if not self._inbox[peer, key]:
            del self._inbox[peer, key]
        return tensor

    def ask(self, peers: Sequence[int], name: str) -> list[Tensor | None]:
        """What each of these ranks gives for a name, the next time that it waits for anything."""
        for peer in peers:
            if peer != self.rank:
                self.send(peer, _ASK + name, None)
        return [self.answer(name) if p == self.rank else self.receive(p, name) for p in peers]

    def decide(self, mine: Any, judge: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Have the first rank call `judge` on what each rank brings, and give each its reply.

        No rank returns before all have called this. The data travels as JSON.
        """
        leader = self.ranks[0]
        self._send_json(leader, "case", mine)
        if self.rank == leader:
            replies = judge([self._receive_json(peer, "case") for peer in self.ranks])
            for peer, reply in zip(self.ranks, replies, strict=True):
                self._send_json(peer, "reply", reply)
        return self._receive_json(leader, "reply")

    def barrier(self) -> None:
        """Go on answering until no rank has anything more to ask."""
        self.decide(None, list)

    def _send_json(self, peer: int, key: str, data: Any) -> None:
        self.send(peer, key, _from_bytes(json.dumps(data, separators=(",", ":")).encode()))

    def _receive_json(self, peer: int, key: str) -> Any:
        data = self.receive(peer, key)
        assert data is not None
        return json.loads(data.numpy().tobytes())

    def _listen(self) -> None:
        """Take one message from any rank."""
        limit = datetime.timedelta(seconds=self._seconds)
        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8, device="cpu")
        work = self._group.recv_anysource([header], _HEADER)
        work.wait(limit)
        place = distributed.sender_of(work)
        peer, (key, form, confirmed) = self.ranks[place], json.loads(header.numpy().tobytes())
        tensor = None
        if form is not None:
            tensor = torch.empty(form[1], dtype=getattr(torch, form[0]), device="cpu")
            if tensor.numel():
                self._group.recv([tensor], place, _BODY).wait(limit)
        self._received[peer] += 1
        # gloo cannot be asked whether a send is over, so the peer says how many it has taken.
        while self._in_flight[peer] and self._in_flight[peer][0][0] <= confirmed:
            self._in_flight[peer].popleft()[1].wait(limit)
        if key.startswith(_QUIT):
            raise Unreachable(key.removeprefix(_QUIT))
        if key.startswith(_ASK):
            self.send(peer, name := key.removeprefix(_ASK), self.answer(name))
        else:
            self._inbox[peer, key].append(tensor)

    def _connect(self, store: Any) -> Any:
        """Meet in the store, connect, and have the last rank through delete the keys."""
        size = len(self.ranks)
        try:
            if absent := self._roll_call(store):
                raise Unreachable(
                    f"{_listed(absent)} did not reach the audit within {self._seconds:g} s: "
                    "late, ended, or not watched"
                )
            return distributed.private_group(store, self._places[self.rank], size, self._seconds)
        finally:
            if store.add("through", 1) == size:
                for key in distributed.keys_in(store):
                    store.delete_key(key)

    def _roll_call(self, store: Any) -> list[int]:
        """The ranks that did not come. The first to write that down decides it for all.

        So a rank that comes late learns at once that the others have gone on.
        """

        def absent() -> list[int]:
            return sorted(set(self.ranks) - set(map(int, store.get("here").split())))

        store.append("here", f"{self.rank} ")
        deadline, pause = time.monotonic() + self._seconds, _POLL_SECONDS / 64
        if absent():
            while not store.check(["absent"]) and time.monotonic() < deadline:
                time.sleep(pause := min(2 * pause, _POLL_SECONDS))
        decided: list[int] = json.loads(store.compare_set("absent", "", json.dumps(absent())))
        return decided


def _from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:4]))}{more}"


@contextlib.contextmanager
def _failing_as(reason: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # which is all that gloo and the stores raise
        raise Unreachable(reason) from error

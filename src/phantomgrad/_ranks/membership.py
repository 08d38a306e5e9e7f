"""One watch's corner of the job's key-value store, from its first step until the ranks part."""

import contextlib
import hashlib
import secrets
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from phantomgrad._torch import distributed

_PARTING_SECONDS, _POLL_SECONDS = 5.0, 0.005
_watches: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
"""How many watches have joined each job. Ranks number their corners alike by it."""


class Membership:
    """Joining waits for no other rank."""

    def __init__(self, home: str = "") -> None:
        """Ranks with the same `home` have their reports merged by some other means."""
        self.rank, self.size, self._home = distributed.rank(), distributed.world_size(), home
        self._number = _watches[dist.group.WORLD] = _watches.get(dist.group.WORLD, 0) + 1
        store = self.store()
        self.secret = bytes.fromhex(store.compare_set("secret", "", secrets.token_hex()).decode())
        """Random, and the same on all ranks."""
        store.add("joined", 1)
        if self.rank == 0:
            store.set("home", home)

    @property
    def name(self) -> str:
        """Tells this job from any other, and gives nothing of the secret away."""
        return hashlib.blake2b(self.secret, digest_size=6).hexdigest()

    def store(self, name: str = "") -> Any:
        """Do not keep it: that would keep the job's store open after the job has closed it."""
        return distributed.store(f"{self._number}/{name}" if name else str(self._number))

    def leave(self, report: Callable[[], str]) -> dict[int, str]:
        """The first rank gets the reports of those from other homes, and deletes every key.

        It waits a few seconds for the others, since the store may end with its process.
        """
        reports = {}
        with contextlib.suppress(RuntimeError, ValueError):  # The store or the job has gone.
            store = self.store()
            if self._home and store.check(["home"]) and store.get("home").decode() != self._home:
                store.set(f"report/{self.rank}", report())
                store.append("reported", f"{self.rank} ")
            store.add("left", 1)
            if self.rank != 0:
                return {}
            deadline = time.monotonic() + _PARTING_SECONDS
            while (staying := store.add("joined", 0) - store.add("left", 0)) and (
                time.monotonic() < deadline
            ):
                time.sleep(_POLL_SECONDS)
            reported = store.get("reported").split() if store.check(["reported"]) else ()
            for rank in map(int, reported):
                reports[rank] = store.get(f"report/{rank}").decode()
            for key in () if staying else distributed.keys_in(store):
                store.delete_key(key)
        return reports

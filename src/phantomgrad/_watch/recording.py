"""Record one step for a full audit, and learn on the way which line made each node."""

import bisect
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from phantomgrad._frames import Trace, capture, locate
from phantomgrad._record import budget
from phantomgrad._step import StepAudit
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import dispatch, loop_hooks, loop_ranks
from phantomgrad._torch.loop_hooks import unseen
from phantomgrad._torch.loop_nodes import next_number, storage_of
from phantomgrad._watch import trails

_CHECK_EVERY = 16


@dataclass(frozen=True)
class Limits:
    """How much may be recorded before any graph is built, and how much after."""

    idle_operations: float = 4000
    idle_bytes: float = 1 << 28
    bytes: float = float("inf")
    restarts: bool = False
    """Whether to begin again at a limit, where the usual thing is to give up."""


@dataclass(frozen=True)
class Guarded:
    """Memory whose writers are wanted."""

    notify: Callable[[FrameType], None]
    shape: tuple[int, ...] | None = None
    """The weight's shape, if the memory is a weight's."""


class Recording:
    """A `StepAudit`, and above it a light mode that keeps it within `Limits`."""

    def __init__(self, limits: Limits, guarded: Mapping[int, list[Guarded]]) -> None:
        self.audit = StepAudit()
        self.limits, self._guarded = limits, guarded
        self.first = self._latest = next_number()
        """The number of the first node that was recorded."""
        self.operations = self._idle = 0
        self.is_over = False
        self.upkeep: set[tuple[str | None, int | None]] = set()
        """Lines that copy or average whole weights before the forward pass begins."""
        self._numbers: list[int] = []
        self._sites: list[Trace] = []
        self._interned: dict[Trace, Trace] = {}
        self._thread = threading.get_ident()
        self._pause = contextlib.ExitStack()
        self._is_paused = False
        self._mode = dispatch.Mode(self._dispatch)
        self._is_analysing = False
        self._kept: dict[int, int] = {}
        self._room = budget.for_tape()
        self.failure: str | None = None
        """Why it was given up, if that is worth saying."""
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(loop_hooks.freeing_asked(self._may_free))
        # Each mode goes beneath those before it.
        self._mode.install()
        self.audit.start()

    @property
    def is_running(self) -> bool:
        return not (self.is_over or self._is_paused) and self._thread == threading.get_ident()

    @property
    def has_graph(self) -> bool:
        return bool(self._numbers)

    def stop(self) -> None:
        """End it. From another thread this takes effect at the recorded thread's next operation."""
        self.is_over = True
        if self._thread == threading.get_ident():
            self._pause.close()
            self.audit.stop()
            self._mode.remove()
        self._patches.close()

    def pause(self) -> None:
        """Record nothing until `resume`."""
        if self.is_running:
            self._is_paused = True
            self._mode.remove()
            self._pause.enter_context(self.audit.paused())

    def resume(self) -> None:
        if self._is_paused and not self.is_over:
            self._is_paused = False
            self._mode.install()
            self._pause.close()
            self._latest = next_number()

    @contextlib.contextmanager
    def untraced(self) -> Iterator[StepAudit]:
        """The audit alone, for its analysis."""
        self._mode.remove()
        self._is_analysing = True
        try:
            yield self.audit
        finally:
            self._is_analysing = False
            self.pause()
            self.resume()

    def nudge(self) -> None:
        """Training is about to begin, so what has been waited through so far does not count."""
        self._idle = 0

    def site(self, number: int) -> Trace:
        """The stack that made a node, or an empty one if that was not recorded."""
        place = bisect.bisect_left(self._numbers, number)
        return self._sites[place] if number >= self.first and place < len(self._sites) else ()

    def _may_free(self, storage: torch.UntypedStorage, frame: FrameType) -> bool:
        """The tape points into memory that sharding frees under its tensors.

        FSDP2 does not mind if that is put off until its next step. Anything else ends the tape.
        """
        if self.is_over or self._is_paused or not self.audit.operations:
            return True
        self._kept[storage.data_ptr()] = storage.nbytes()
        fits = self._room is None or sum(self._kept.values()) < self._room
        if self._is_analysing or (fits and loop_ranks.is_fully_shard(frame)):
            return False
        self.failure = "the step was not audited: memory that its record needs was freed"
        self.stop()
        return True

    def _dispatch(self, op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_over:
            self._leave()
        elif self._thread == threading.get_ident():
            # Whatever goes wrong here costs a line number, and must not cost the user's step.
            with contextlib.suppress(Exception):
                self._observe(op, args, kwargs)
        return op(*args, **kwargs)

    def _observe(self, op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operations += 1
        # Autograd has made this operation's node by the time that a mode is called.
        if (number := next_number()) != self._latest:
            self._latest, trace = number, capture()
            self._numbers.append(number - 1)
            self._sites.append(self._interned.setdefault(trace, trace))
        if written := dispatch.written_arguments(op):
            named = dispatch.named_arguments(op, args, kwargs)
            for _, guarded in self._watching([named[name] for name in written]):
                guarded.notify(sys._getframe())
        if not self._numbers:
            self._idle += 1
            self._note_upkeep(op, args)
        if self.operations % _CHECK_EVERY == 0 and self._is_too_long():
            if self.limits.restarts:
                self.audit.stop()
                self.audit = StepAudit()
                self.audit.start()
            else:
                self.is_over = True
                self._leave()

    def _watching(self, arguments: object) -> list[tuple[Tensor, Guarded]]:
        with unseen():
            keys = [(tensor, storage_of(tensor)) for tensor in tensors_in(arguments)]
        return [(t, guarded) for t, key in keys if key for guarded in self._guarded.get(key, ())]

    def _note_upkeep(self, op: dispatch.Op, args: tuple[Any, ...]) -> None:
        name = dispatch.name_of(op)
        if name in ("copy", "clone", "detach", "_to_copy") or name.startswith("_foreach_"):
            is_elementwise = True
        else:
            is_elementwise = dispatch.has_tag(op, torch.Tag.pointwise)
        if is_elementwise and any(t.shape == g.shape for t, g in self._watching(args)):
            trace = capture()
            if not trails.calls(trace, "torch.nn.modules.module", "_call_impl"):
                where = locate(trace)
                self.upkeep.add((where.file, where.line))

    def _is_too_long(self) -> bool:
        limits, held = self.limits, self.audit.bytes_held
        if self._numbers:
            return held > limits.bytes
        return held > limits.idle_bytes or self._idle > limits.idle_operations

    def _leave(self) -> None:
        """Stop from inside an operation.

        A mode cannot take itself off the stack while it runs, so a profile function does that at
        the first call or return afterwards.
        """
        self.audit.stop()
        if sys.getprofile() is None:
            sys.setprofile(self._take_off)

    def _take_off(self, _frame: FrameType, _event: str, _argument: object) -> None:
        if self._mode.active:
            sys.setprofile(None)
            self._mode.remove()

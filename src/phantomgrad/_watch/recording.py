"""Record a step whose forward pass has no marked beginning, and give up where it is no step."""

import bisect
import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from phantomgrad._frames import Trace, capture, locate
from phantomgrad._step import StepAudit
from phantomgrad._tape.model import tensors_in
from phantomgrad._torch import dispatch, loop_nodes, loop_patches
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.loop_events import Access
from phantomgrad._torch.loop_nodes import next_number, storage_of, unseen
from phantomgrad._torch.sharding import GatheredWeights
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.sites import goes_through

OnWrite = Callable[[Access, TrackedParameter, FrameType], None]
_Line = tuple[str | None, int | None]

_CHECK_EVERY = 16


@dataclass(frozen=True)
class Limits:
    """When a recording has run into an evaluation or a rollout, and is given up."""

    idle_operations: float = 4000
    idle_bytes: float = 1 << 28
    """These two hold until a graph is built."""
    bytes: float = float("inf")
    restarts: bool = False
    """Whether to begin again at a limit."""


class _Averages:
    """Finds the lines that copy or average whole weights before the forward pass begins.

    A teacher or a target network is data. To the tape it looks like a detached weight.
    """

    def __init__(self) -> None:
        self._averaging: set[_Line] = set()
        self._reducing: set[_Line] = set()
        self._reading: dict[TrackedParameter, set[_Line]] = defaultdict(set)

    @property
    def lines(self) -> set[_Line]:
        return self._averaging - self._reducing

    def observe(self, op: dispatch.Op, args: Any, weights: list[TrackedParameter]) -> None:
        """`weights` are those whose memory the operation reads."""
        name, shapes = dispatch.info_of(op).name, [tuple(t.shape) for t in tensors_in(args)]
        whole = [weight for weight in weights if weight.shape in shapes]
        is_copy = name in ("copy", "clone") or name.startswith("_foreach_")
        is_elementwise = name in ("detach", "_to_copy") or dispatch.info_of(op).is_pointwise
        is_reduction = name in ("sum", "mean", "norm", "linalg_vector_norm", "std", "var")
        if not (whole or self._reading or self._averaging) or not (
            is_copy or is_elementwise or is_reduction
        ):
            return
        if goes_through(trace := capture(), "torch.nn.modules.module", "_call_impl"):
            return
        line = (where := locate(trace)).file, where.line
        if is_reduction:
            self._reducing.add(line)
            return
        for weight in whole:
            self._reading[weight].add(line)
        for weight in list(self._reading):
            if shapes.count(weight.shape) > (0 if is_copy else 1):
                self._averaging |= self._reading.pop(weight) | {line}


class BoundedRecording:
    """A `StepAudit` that stays within its limits, and learns which line made each node."""

    def __init__(self, limits: Limits, on_write: OnWrite, gathered: GatheredWeights) -> None:
        self._gathered = gathered
        self.audit = StepAudit(None, self._observe, self._gathered)
        self.limits, self._on_write = limits, on_write
        self.first = self._latest = next_number()
        """The number of the first node that was recorded."""
        self.operations = self.idle_operations = 0
        self.is_over = False
        self.on_start: Callable[[dispatch.Mode], None] = lambda _: None
        """Called before its dispatch mode is installed, each time."""
        self.failure: str | None = None
        """Why it was given up, if that is worth saying."""
        self.averages = _Averages()
        self._guarded: dict[int, list[tuple[Access, TrackedParameter]]] = defaultdict(list)
        self.first_reads: dict[int, Trace] = {}
        self._numbers: list[int] = []
        self._sites: list[Trace] = []
        self._thread = threading.get_ident()
        self._pause: contextlib.ExitStack | None = None
        self.is_analysing = False
        self._patches = loop_patches.asking_before_freeing(self._may_free)

    @property
    def is_running(self) -> bool:
        return not (self.is_over or self._pause) and self._thread == threading.get_ident()

    @property
    def has_graph(self) -> bool:
        return bool(self._numbers)

    def start(self) -> None:
        self._patches.install()
        self.on_start(self.audit.recorder.operations.mode)
        self.audit.start()

    def stop(self) -> None:
        """End it. From another thread this takes effect at the recorded thread's next operation."""
        self.is_over = True
        self._patches.remove()
        if self._thread == threading.get_ident():
            self.resume()
            self.audit.stop()

    def pause(self) -> None:
        if self.is_running:
            self._pause = contextlib.ExitStack()
            self._pause.enter_context(self.audit.paused())

    def resume(self) -> None:
        pause, self._pause = self._pause, None
        if pause is not None:
            self.on_start(self.audit.recorder.operations.mode)
            pause.close()
        self._latest = next_number()

    def guard(self, access: Access, parameter: TrackedParameter, memory: Tensor | None) -> None:
        """Tell of each operation that writes to this memory, through whatever alias."""
        with unseen():
            if memory is not None and (key := storage_of(memory)) is not None:
                self._guarded[key].append((access, parameter))

    def site(self, number: int) -> Trace:
        place = bisect.bisect_left(self._numbers, number)
        return self._sites[place] if number >= self.first and place < len(self._sites) else ()

    def _may_free(self, storage: torch.UntypedStorage) -> bool:
        """Emptying a storage that the tape points into ends it, or is put off during an audit."""
        if self.is_over or not self.audit.recorder.builder.memory.points_into(storage):
            return True
        if self.is_analysing:
            return False
        self.failure = "the step was not audited: memory that its record needs was freed"
        self.stop()
        return True

    def _observe(self, op: dispatch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._thread != threading.get_ident() or self.is_analysing:
            return
        self.operations += 1
        # Whatever goes wrong here costs a line number, and must not cost the user's step.
        with contextlib.suppress(Exception):
            # Autograd has made this operation's node by the time that a mode is called.
            if (number := next_number()) != self._latest:
                self._latest = number
                self._numbers.append(number - 1)
                self._sites.append(capture())
            if written := dispatch.info_of(op).written:
                named = dispatch.named_arguments(op, args, kwargs)
                for access, parameter in self._guarding([named[name] for name in written]):
                    self._on_write(access, parameter, sys._getframe())
            for read in args if torch.is_grad_enabled() else ():
                if type(read) is Parameter and id(read) not in self.first_reads:
                    self.first_reads[id(read)] = capture()
            if not self._numbers:
                self.idle_operations += 1
                weights = [p for access, p in self._guarding(args) if access is Access.WEIGHT]
                self.averages.observe(op, args, weights)
        # A mode cannot leave the stack while it runs, so a profile function takes it off at the
        # first call or return afterwards.
        is_due = self.is_over or (self.operations % _CHECK_EVERY == 0 and self._is_too_long())
        if is_due and sys.getprofile() is None:
            sys.setprofile(self._give_up)

    def _guarding(self, arguments: object) -> list[tuple[Access, TrackedParameter]]:
        with unseen():
            keys = [storage_of(tensor) for tensor in tensors_in(arguments)]
        return [guarded for key in keys if key for guarded in self._guarded.get(key, ())]

    def _is_too_long(self) -> bool:
        limits, held = self.limits, self.audit.bytes_held
        if self._numbers:
            return held > limits.bytes
        return held > limits.idle_bytes or self.idle_operations > limits.idle_operations

    @uncompiled
    def _give_up(self, _frame: FrameType, _event: str, _argument: object) -> None:
        if loop_nodes.is_between_operations():
            sys.setprofile(None)
            if self.limits.restarts and not self.is_over:
                self.audit.stop()
                self.audit = StepAudit(None, self._observe, self._gathered)
                self.start()
            else:
                self.stop()

"""Start, pause and stop recording, and hand over the tape."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from phantomgrad import _frames
from phantomgrad._record import collectives, collector
from phantomgrad._record.builder import TapeBuilder
from phantomgrad._record.compiled import CompiledCalls
from phantomgrad._record.escapes import Escapes
from phantomgrad._record.function_calls import FunctionCalls
from phantomgrad._record.methods import TensorMethods
from phantomgrad._record.operations import Operations
from phantomgrad._record.undo import Undo
from phantomgrad._tape.model import Tape
from phantomgrad._torch import dispatch, dynamo
from phantomgrad._torch.distributed import arrived
from phantomgrad._torch.patches import Patch, PatchSet
from phantomgrad._torch.sharding import GatheredWeights


class Recorder:
    """Writes the tape. If it cannot go on, `builder.failure` says why; nothing is raised."""

    def __init__(
        self,
        undo: Undo | None = None,
        on_operation: dispatch.Handler | None = None,
        gathered: GatheredWeights | None = None,
    ) -> None:
        self.trains = undo is None
        """The backward pass is the user's own, and not a dry run."""
        self.builder = TapeBuilder(gathered or GatheredWeights())
        self._escapes = escapes = Escapes(self.builder)
        self.operations = Operations(self.builder, escapes, undo, on_operation)
        self.methods = TensorMethods(self.builder, escapes, self.operations)
        functions = FunctionCalls(self.builder, escapes, self.operations, self.methods)
        self.compiled = CompiledCalls(self.builder, self.methods, self.operations.mode, undo)
        self._patches = PatchSet(
            [*self.methods.patches(), *functions.patches(), *collectives.patches()]
        )
        self._installed = contextlib.ExitStack()
        self._until_closed: contextlib.ExitStack | None = None

    def start(self) -> None:
        if self._until_closed is None:
            self._until_closed = stack = contextlib.ExitStack()
            stack.enter_context(collector.slowed())
            # This patch stays while paused, since a backward may empty memory too.
            stack.enter_context(PatchSet([Patch(torch.UntypedStorage, "resize_", self._rescuing)]))
        self._installed.enter_context(self._patches)
        handler = functools.partial(self.compiled.call, self.paused)
        self._installed.enter_context(dynamo.intercepting(handler, self.paused))
        self._installed.enter_context(self.operations.installed())

    def stop(self) -> None:
        self._installed.close()

    def close(self) -> None:
        """Stop, and free every tensor now: the parts refer to each other, so the collector would
        get to them only much later."""
        self.stop()
        if self._until_closed is not None:
            self._until_closed.close()
        self.builder.abandon("it was over")
        for table in (self._escapes, self.operations.draws):
            table.clear()
        self.methods.hook_tables.clear()
        self.compiled.runs.clear()

    def _rescuing(self, resize: Callable[..., Any]) -> Callable[..., Any]:
        """Copy the tape's numbers out of a storage that is emptied, as reversible layers do."""

        def resize_(storage: torch.UntypedStorage, size: int) -> Any:
            builder = self.builder
            if size < storage.nbytes() and (block := builder.memory.block_of(storage)):
                with self.methods.event():
                    builder.memory.release(block)
                    builder.outside_writes.end(block)
            return resize(storage, size)

        return resize_

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        running = self.operations.mode.active
        if running:
            self.stop()
        try:
            yield
        finally:
            if running:
                self.start()

    def register(self, parameters: Iterable[Tensor]) -> None:
        """Judge the loss as a function of these tensors as they are now."""
        for parameter in parameters:
            if not (is_lazy(parameter) or dispatch.is_wrapper(parameter)):
                self.builder.pin(parameter)

    def tape(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> Tape:
        """What has been recorded, as the history of `roots`. Call it while paused."""
        builder = self.builder
        builder.trace = _frames.capture()
        with torch.enable_grad():
            values = [builder.read(root) for root in roots]
        pairs = [
            (
                builder.memory.keep(value, root),
                torch.ones_like(root) if seed is None else arrived(seed).detach(),
            )
            for value, root, seed in zip(values, map(arrived, roots), seeds, strict=True)
        ]
        hazards = (*builder.hazards, *builder.saving.values())
        return Tape(tuple(builder.entries), pairs, hazards, dict(builder.foreign))

"""Reverse passes over the tape: the true derivative, and the one that autograd was told of."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._tape import operators, references, replay, synthetic
from phantomgrad._tape.model import Backward, Entry, HookEdit, ObservedBackward, Seeds, Tape, Value
from phantomgrad._tape.numerics import dense, digest, epsilon, norm, tolerance, widen
from phantomgrad._torch import dispatch

Adjoints = Sequence[Tensor | None]


class GradientQueue:
    """Gradients on their way back. Iterating yields each entry once its results' are complete."""

    def __init__(self, tape: Tape, seeds: Seeds, floor: int = 0) -> None:
        self.waiting: dict[Value, Tensor] = {}
        """In the end, the gradients of values made before the entry at `floor`."""
        self._entries, self._floor = tape.entries, floor
        self._queue: list[int] = []
        self.send(seeds)

    def send(self, seeds: Seeds) -> None:
        for value, grad in seeds:
            if value in self.waiting:
                self.waiting[value] = dense(self.waiting[value]) + dense(grad)
                continue
            self.waiting[value] = grad
            if value.maker >= self._floor:
                heapq.heappush(self._queue, -value.maker)

    def __iter__(self) -> Iterator[tuple[Entry, Adjoints]]:
        while self._queue:
            entry = self._entries[-heapq.heappop(self._queue)]
            adjoints = [self.waiting.pop(result, None) for result in entry.results]
            if any(adjoint is not None for adjoint in adjoints):
                yield entry, adjoints


def paired(values: Sequence[Value | None], grads: Adjoints) -> list[tuple[Value, Tensor]]:
    pairs = zip(values, grads, strict=False)
    return [(value, grad) for value, grad in pairs if value is not None and grad is not None]


def step_back(entry: Entry, adjoints: Adjoints) -> Seeds:
    """The gradients that an entry passes to its inputs. Raises if it has no derivative."""
    return paired(entry.call.inputs, replay.backward(entry, adjoints))


def try_step_back(entry: Entry, adjoints: Adjoints) -> Seeds:
    """`step_back` for the true gradient. An operator without a derivative is a constant."""
    call = entry.call
    if call.name == "normal" and adjoints[0] is not None:
        named = dispatch.named_arguments(call.op, call.args, call.kwargs)
        return references.pathwise(entry, named, adjoints[0])
    try:
        return step_back(entry, adjoints)
    except Exception:  # a custom backward may raise anything
        return ()


def pull_back(
    tape: Tape,
    seeds: Seeds,
    floor: int = 0,
    back: Callable[[Entry, Adjoints], Seeds] = try_step_back,
) -> dict[Value, Tensor]:
    """The true gradient at the leaves: through every break, and past no hook or custom backward."""
    flow = GradientQueue(tape, seeds, floor)
    for entry, adjoints in flow:
        flow.send(back(entry, adjoints))
    return flow.waiting


def wide_back(entries: Sequence[Entry]) -> Callable[[Entry, Adjoints], Seeds]:
    """A `back` for `pull_back` that redoes these entries in double precision."""
    wide = replay.replay(entries, lambda value: widen(value.data), wide=True)
    inputs = {entry: tensors for entry, tensors, _ in wide}

    def back(entry: Entry, adjoints: Adjoints) -> Seeds:
        call = entry.call
        if call.name in operators.DETACHING or call.name == "normal":
            return try_step_back(entry, adjoints)
        try:
            tensors = [widen(tensor) for tensor in inputs[entry]]
            return paired(
                call.inputs, replay.differentiate(call, tensors, adjoints, replay.run_wide)
            )
        except Exception:
            return [(value, widen(grad)) for value, grad in try_step_back(entry, adjoints)]

    return back


def tracked_back(tape: Tape) -> Callable[[Entry, Adjoints], Seeds]:
    """A `back` for `pull_back` that stops at breaks, as autograd does."""
    inside: set[int] = set()
    for entry in tape.entries:
        if entry.custom is not None and entry.custom.start is not None:
            inside.update(range(entry.custom.start, entry.index))

    def back(entry: Entry, adjoints: Adjoints) -> Seeds:
        if entry.call.op is synthetic.bypass:
            return paired(entry.call.inputs[1:], adjoints)
        return [(v, g) for v, g in try_step_back(entry, adjoints) if v.tracked or v.maker in inside]

    return back


@dataclass(frozen=True, eq=False)
class Visit:
    """One entry of the reverse pass, with the gradients that enter and leave it."""

    entry: Entry
    adjoints: Adjoints
    grads: Seeds
    inner: bool = False
    """It is part of the reference for a custom function: the real backward never runs it."""
    redone: bool = False
    """It is inner, and the real backward does run it: the function is a checkpoint."""
    reference: Mapping[Value, Tensor] | None = None
    """At the end of a custom function, what plain autograd through its forward gives."""
    exchange: ObservedBackward | None = None
    breaks: Seeds = ()
    """Gradients of live inputs that autograd does not follow."""


class ReversePass:
    """Autograd's own pass, redone on the values that forward used.

    It stops at breaks, and takes what hooks and custom backwards really returned. So each visit
    sees the gradient that the real pass had there, unless that used other values.
    """

    def __init__(self, tape: Tape, backward: Backward) -> None:
        self._tape, self._observed = tape, backward.observed
        self._real = backward.gradients
        self._regions, self._digests = backward.regions, backward.digests
        self._hook_edits: dict[Value, list[HookEdit]] = defaultdict(list)
        for edit in backward.hook_edits:
            self._hook_edits[edit.value].append(edit)
        self.gradients: dict[Value, Tensor] = {}
        """After the pass, the gradients of leaves and foreign values."""
        self.surprises: list[tuple[Value, Tensor]] = []
        """By how much custom backwards were given other gradients than this pass had for them."""
        self.diverged: Value | None = None
        """The first value that really got another gradient than this pass has for it."""
        self.failures: list[tuple[Entry, Exception]] = []

    def __iter__(self) -> Iterator[Visit]:
        flow = GradientQueue(
            self._tape, [(value, seed) for value, seed in self._tape.roots if value.tracked]
        )
        # A compiled graph's inputs get what it really gave them, and its twin what it was given.
        handed: dict[Entry, Adjoints] = {}
        for region, exchange in self._regions.items():
            flow.send(exchange.returned)
            handed.update(zip(region.exits, zip(exchange.received), strict=True))
        for entry, found in flow:
            adjoints: Adjoints = [self._hooked(*p) for p in zip(entry.results, found, strict=True)]
            if self._digests and self.diverged is None:
                self._compare(paired(entry.results, adjoints))
            if entry in handed:
                adjoints = self._received(entry, adjoints, handed[entry])
            if entry.custom is not None:
                visit = yield from self._custom(entry, adjoints)
            elif entry.call.op is synthetic.copied_in:
                visit = Visit(entry, adjoints, ())
            elif entry.call.op is synthetic.bypass:
                visit = Visit(entry, adjoints, paired(entry.call.inputs[1:], adjoints))
            else:
                grads = self._back(entry, adjoints)
                followed = [pair for pair in grads if pair[0].tracked]
                broken = [pair for pair in grads if not pair[0].tracked]
                visit = Visit(entry, adjoints, followed, breaks=broken)
            yield visit
            flow.send(visit.grads)
            self._share_memory(flow, visit.grads)
        values = list(flow.waiting)
        self.gradients = dict(paired(values, [self._hooked(v, flow.waiting[v]) for v in values]))

    def _share_memory(self, flow: GradientQueue, grads: Seeds) -> None:
        """Where a leaf's gradient equals the real one, hold that one and not a second copy."""
        for value, _ in grads:
            real = self._real.get(id(value.leaf))
            if real is not None and torch.equal(dense(flow.waiting[value]), dense(real)):
                flow.waiting[value] = real

    def _compare(self, seeds: Seeds) -> None:
        for value, mine in seeds:
            real = self._digests.get(value)
            if real is not None and abs(real - digest(mine)) > tolerance(epsilon([mine])) * norm(
                mine
            ):
                self.diverged = value

    def _back(self, entry: Entry, adjoints: Adjoints) -> Seeds:
        try:
            return step_back(entry, adjoints)
        except Exception as error:
            self.failures.append((entry, error))
            return ()

    def _hooked(self, value: Value, adjoint: Tensor | None) -> Tensor | None:
        for edit in self._hook_edits.get(value, ()):
            if adjoint is not None:
                adjoint = (dense(adjoint) - dense(edit.before)).nan_to_num(0.0) + dense(edit.after)
        return adjoint

    def _received(self, entry: Entry, expected: Adjoints, adjoints: Adjoints) -> Adjoints:
        """Go on with the real `adjoints`, and note where they are not the expected ones."""
        for value, mine, real in zip(entry.results, expected, adjoints, strict=True):
            if mine is not None and real is not None:
                gap = dense(real) - dense(mine)
                if norm(gap) > tolerance(epsilon([real])) * norm(real):
                    self.surprises.append((value, gap))
        return adjoints

    def _custom(self, entry: Entry, expected: Adjoints) -> Generator[Visit, None, Visit]:
        assert entry.custom is not None
        exchange = self._observed.get(entry.index)
        if exchange is None:  # backward was asked only for gradients that do not pass here
            return Visit(entry, expected, ())
        adjoints = self._received(entry, expected, exchange.received)
        if entry.custom.start is None:
            return Visit(entry, adjoints, exchange.returned, exchange=exchange)
        failures = len(self.failures)
        inside = GradientQueue(self._tape, paired(entry.call.inputs, adjoints), entry.custom.start)
        for inner, seeds in inside:
            # A checkpoint runs its function again under autograd, where a detach does count.
            if entry.custom.is_checkpoint and inner.call.name in operators.DETACHING:
                yield Visit(inner, seeds, (), inner=True, breaks=paired(inner.results, seeds))
                continue
            grads = self._back(inner, seeds)
            yield Visit(inner, seeds, grads, inner=True, redone=entry.custom.is_checkpoint)
            inside.send(grads)
        if len(self.failures) > failures and entry.custom.again is not None:
            del self.failures[
                failures:
            ]  # it wraps something without a derivative: look from outside
            return Visit(entry, adjoints, exchange.returned, exchange=exchange)
        return Visit(
            entry,
            adjoints,
            exchange.returned,
            reference={value: grad for value, grad in inside.waiting.items() if value.tracked},
            exchange=exchange,
            breaks=[pair for pair in inside.waiting.items() if not pair[0].tracked],
        )

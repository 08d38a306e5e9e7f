"""Reverse passes over the tape: the true derivative, and the one that autograd was told of."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from phantomgrad._tape import errors, operators, references, replay, synthetic
from phantomgrad._tape.model import Backward, Entry, HookEdit, ObservedBackward, Seeds, Tape, Value
from phantomgrad._tape.numerics import added, dense, single, widen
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
                self.waiting[value] = added(self.waiting[value], grad)
                continue
            self.waiting[value] = grad
            if value.maker >= self._floor:
                heapq.heappush(self._queue, -value.maker)

    def __iter__(self) -> Iterator[tuple[Entry, Adjoints]]:
        while self._queue:
            entry = self._entries[-heapq.heappop(self._queue)]
            if not self.waiting.keys().isdisjoint(entry.results):
                yield entry, [self.waiting.pop(result, None) for result in entry.results]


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
    with errors.tolerated():
        return step_back(entry, adjoints)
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


def wide_back(entries: Sequence[Entry], room: float) -> Callable[[Entry, Adjoints], Seeds]:
    """A `back` for `pull_back` that works in double precision.

    The forward pass through these entries is redone in it too. The last of them that fit in `room`
    bytes use those results, and the others the recorded ones.
    """
    fitting = set()
    for entry in reversed(entries):
        if (room := room - 8 * sum(value.numel for value in entry.call.inputs)) < 0:
            break
        fitting.add(entry)
    wide = replay.replay(entries, lambda value: widen(value.data), wide=True)
    inputs = {entry: list(tensors) for entry, tensors, _ in wide if entry in fitting}

    def back(entry: Entry, adjoints: Adjoints) -> Seeds:
        call = entry.call
        if call.name not in operators.DETACHING and call.name != "normal":
            with errors.tolerated():
                tensors = [widen(t) for t in inputs.get(entry) or replay.recorded_inputs(call)]
                grads = replay.differentiate(call, tensors, adjoints, replay.run_wide)
                return paired(call.inputs, grads)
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


def delivering_back(entry: Entry, adjoints: Adjoints) -> Seeds:
    """A `back` for `pull_back` that stops at breaks, and also runs custom backwards."""
    if entry.call.op is synthetic.bypass:
        return paired(entry.call.inputs[1:], adjoints)
    if entry.custom is not None and entry.custom.again is not None:
        entry = Entry(entry.index, entry.custom.again, (), entry.trace)
    return [pair for pair in try_step_back(entry, adjoints) if pair[0].tracked]


@dataclass(eq=False, slots=True)
class Visit:
    """One entry of the reverse pass, with the gradients that enter and leave it."""

    entry: Entry
    adjoints: Adjoints
    grads: Seeds
    breaks: Seeds = ()
    """Gradients of live inputs that autograd does not follow."""
    inner: bool = False
    """It is part of the reference for a custom function: the real backward never runs it."""
    redone: bool = False
    """It is inner, and the real backward does run it: the function is a checkpoint."""
    reference: Mapping[Value, Tensor] | None = None
    """At the end of a custom function, what plain autograd through its forward gives."""
    observed: ObservedBackward | None = None
    expected: Adjoints | None = None
    """What the pass had for the results, where it goes on with the real `adjoints` instead."""


class ReversePass:
    """Autograd's own pass, redone on the values that forward used.

    It stops at breaks, and takes what hooks and custom backwards really returned. So each visit
    sees the gradient that the real pass had there, unless that used other values.
    """

    def __init__(
        self,
        tape: Tape,
        backward: Backward,
        finished: Callable[[Tensor, Tensor], None] = lambda leaf, gradient: None,
        only: Container[int] | None = None,
    ) -> None:
        """`finished` gets each leaf with its gradient, which is then dropped. `only` limits the
        pass to the entries at these indices."""
        self._tape, self._backward, self._finished, self._only = tape, backward, finished, only
        self._hook_edits: dict[Value, list[HookEdit]] = defaultdict(list)
        for edit in backward.hook_edits:
            self._hook_edits[edit.value].append(edit)
        self.foreign: list[Value] = []
        """After the pass, the values without a recorded history that it reached."""
        self.failures: list[tuple[Entry, Exception]] = []

    def __iter__(self) -> Iterator[Visit]:
        queue = GradientQueue(self._tape, [pair for pair in self._tape.roots if pair[0].tracked])
        # A compiled graph's inputs get what it really gave them, and its twin what it was given.
        handed: dict[Entry, Adjoints] = {}
        for region, observed in self._backward.regions.items():
            queue.send(observed.returned or ())
            handed.update(zip(region.exits, zip(observed.received or ()), strict=True))
        due = self._first_uses(list(queue.waiting))
        for entry, adjoints in queue:
            while due and due[-1][0] > entry.index:
                self._finish(queue, due.pop()[1])
            if self._only is not None and entry.index not in self._only:
                continue
            if self._hook_edits:
                adjoints = list(map(self._hooked, entry.results, adjoints))
            if entry.custom is not None:
                visit = yield from self._custom(entry, adjoints)
            elif entry in handed:
                visit = self._plain(entry, handed[entry])
                visit.expected = adjoints
            else:
                visit = self._plain(entry, adjoints)
            yield visit
            queue.send(visit.grads)
            visit.adjoints = visit.grads = adjoints = ()  # the caller still holds the visit
        for _, values in due:
            self._finish(queue, values)
        self.foreign = [value for value in queue.waiting if value in self._tape.foreign]

    def _first_uses(self, starts: Sequence[Value]) -> list[tuple[int, list[Value]]]:
        """For each leaf, the lowest index that can send it a gradient, and its values. In order."""
        observed = self._backward.observed
        returned = [(index, v) for index, o in observed.items() for v, _ in o.returned or ()]
        entries = self._tape.upstream([*starts, *(value for _, value in returned)])
        uses = [(len(self._tape.entries), value) for value in starts] + returned
        uses += [(e.index, v) for e in entries for v in e.call.inputs if v.leaf is not None]
        found: dict[int, tuple[int, list[Value]]] = {}
        for index, value in sorted(uses, key=lambda use: use[0]):
            if value.leaf is not None:
                values = found.setdefault(id(value.leaf), (index, []))[1]
                values += [value] * (value not in values)
        return list(found.values())

    def _finish(self, queue: GradientQueue, values: Sequence[Value]) -> None:
        """A leaf that was written during the forward pass has several values."""
        grads = [self._hooked(value, queue.waiting.pop(value, None)) for value in values]
        parts = [grad for grad in grads if grad is not None]
        if parts and (leaf := values[0].leaf) is not None:
            self._finished(leaf, sum(map(single, parts[1:]), parts[0]))

    def _plain(self, entry: Entry, adjoints: Adjoints) -> Visit:
        if entry.call.op is synthetic.copied_in:
            return Visit(entry, adjoints, ())
        if entry.call.op is synthetic.bypass:
            return Visit(entry, adjoints, paired(entry.call.inputs[1:], adjoints))
        grads = self._back(entry, adjoints)
        followed = [pair for pair in grads if pair[0].tracked]
        broken = (
            [pair for pair in grads if not pair[0].tracked] if len(grads) > len(followed) else ()
        )
        return Visit(entry, adjoints, followed, broken)

    def _back(self, entry: Entry, adjoints: Adjoints) -> Seeds:
        try:
            return step_back(entry, adjoints)
        except Exception as error:
            errors.abort_if_out_of_memory(error)
            self.failures.append((entry, error.with_traceback(None)))
            return ()

    def _hooked(self, value: Value, adjoint: Tensor | None) -> Tensor | None:
        for edit in self._hook_edits.get(value, ()):
            if adjoint is not None:
                adjoint = (dense(adjoint) - dense(edit.before)).nan_to_num(0.0) + dense(edit.after)
        return adjoint

    def _custom(self, entry: Entry, expected: Adjoints) -> Generator[Visit, None, Visit]:
        custom, observed = entry.custom, self._backward.observed.get(entry.index)
        assert custom is not None
        if observed is None:  # backward was asked only for gradients that do not pass here
            return Visit(entry, expected, ())
        visit = Visit(entry, expected, observed.returned or (), observed=observed)
        if observed.received is not None:
            visit.adjoints, visit.expected = observed.received, expected
        if observed.returned is None:
            assert custom.again is not None
            again = Entry(entry.index, custom.again, (), entry.trace)
            visit.grads = [pair for pair in self._back(again, expected) if pair[0].tracked]
        if custom.start is None:
            return visit
        failures = len(self.failures)
        inside = GradientQueue(self._tape, paired(entry.call.inputs, visit.adjoints), custom.start)
        for inner, seeds in inside:
            # A checkpoint runs its function again under autograd, where a detach does count.
            if custom.is_checkpoint and inner.call.name in operators.DETACHING:
                yield Visit(inner, seeds, (), paired(inner.results, seeds), inner=True)
                continue
            grads = self._back(inner, seeds)
            yield Visit(inner, seeds, grads, inner=True, redone=custom.is_checkpoint)
            inside.send(grads)
        if len(self.failures) > failures and custom.again is not None:
            del self.failures[failures:]  # it wraps something without a derivative: a black box
        else:
            visit.reference = {v: grad for v, grad in inside.waiting.items() if v.tracked}
            visit.breaks = [pair for pair in inside.waiting.items() if not pair[0].tracked]
        return visit


def leading_to(tape: Tape, entries: Container[Entry]) -> set[int]:
    """The indices of these entries, and of all that a gradient passes on its way to them."""
    found: set[int] = set()
    for entry in tape.entries:
        sources = entry.custom.sources if entry.custom else ()
        if entry in entries or any(v and v.maker in found for v in (*entry.call.inputs, *sources)):
            found.add(entry.index)
    return found

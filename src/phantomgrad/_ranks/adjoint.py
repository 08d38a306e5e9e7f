"""The true gradient of the job: one reverse pass over all ranks' tapes, with true adjoints.

A collective is linear, so its adjoint sends the gradient of each piece back the way that the piece
came. That holds whatever backward the program gave it. The adjoint of an all-gather, say, sends
piece k of each rank's gradient to rank k, which adds them up: a reduce-scatter.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phantomgrad._ranks.channel import Channel, Unreachable
from phantomgrad._ranks.paths import Paths
from phantomgrad._ranks.sketch import sketch
from phantomgrad._tape import errors, reverse, synthetic
from phantomgrad._tape.errors import Abort
from phantomgrad._tape.exchanges import Exchange, Form
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import dense, single
from phantomgrad._torch.collectives import TransferKind


@dataclass(frozen=True)
class Manifest:
    """What a rank has recorded, for the ranks to work out which exchanges carry a gradient."""

    counts: Mapping[str, tuple[int, int]]
    """For each stream, how many exchanges it had, and how many ranks take part."""
    live: Sequence[str]
    """The exchanges in which it sent something that depends on a weight."""
    used: Sequence[str]
    """Those from which it received something that a loss may depend on."""


def numbered(exchanges: Sequence[Exchange]) -> dict[str, Exchange]:
    """Each exchange under the name that it has on all ranks.

    They are counted from the last: recordings start at different moments, but end together.
    """
    counts: Counter[str] = Counter()
    found = {}
    for exchange in reversed(exchanges):
        counts[stream := exchange.transfer.stream] += 1
        found[f"{stream}#{counts[stream]}"] = exchange
    return found


def manifest(paths: Paths, roots: Seeds) -> Manifest:
    exchanges = numbered(paths.crossings.exchanges)
    counts = Counter(exchange.transfer.stream for exchange in exchanges.values())
    sizes = {e.transfer.stream: len(e.transfer.ranks) for e in exchanges.values()}
    sent = (value for exchange in paths.exchanges for value in exchange.sent if value.live)
    reached = paths.upstream([*(value for value, _ in roots), *sent])
    return Manifest(
        {stream: (count, sizes[stream]) for stream, count in counts.items()},
        [name for name, e in exchanges.items() if any(value.live for value in e.sent)],
        [name for name, e in exchanges.items() if not reached.isdisjoint(e.received)],
    )


def carrying(manifests: Sequence[Manifest]) -> list[list[str]] | None:
    """For each rank, its exchanges that carry a gradient. None if some rank has missed one."""
    live = {name for one in manifests for name in one.live}
    by_stream = defaultdict(list)
    for name in live & {name for one in manifests for name in one.used}:
        stream, _, number = name.rpartition("#")
        by_stream[stream].append((int(number), name))
    for stream, names in by_stream.items():
        members = [one.counts[stream] for one in manifests if stream in one.counts]
        if len(members) != members[0][1] or min(members)[0] < max(names)[0]:
            return None
    return [[n for s in one.counts for _, n in by_stream.get(s, ())] for one in manifests]


class TruePass:
    """This rank's part of the reverse pass. Each rank in `channel` has to run its own."""

    def __init__(self, paths: Paths, names: Collection[str], channel: Channel) -> None:
        self._paths, self._channel = paths, channel
        exchanges = numbered(paths.crossings.exchanges)
        self._exchanges = {name: e for name, e in exchanges.items() if name in names}
        self._waiting: dict[Value, Tensor] = {}
        self.at_functions: dict[int, Tensor] = {}
        """By its index, a sketch of the gradient that each function with a collective got."""

    def run(self, losses: Seeds, finished: Callable[[Tensor, Tensor], None]) -> None:
        """Call `finished` with a leaf and each addend of its gradient."""
        paths, self._finished = self._paths, finished
        self._add(losses)
        due = self._schedule()
        try:
            for index in range(len(paths.entries), -1, -1):
                if index < len(paths.entries) and index not in paths.receipts:
                    self._step_back(paths.entries[index])
                for action in due.get(index, ()):
                    action()
        except Unreachable as error:
            raise Abort(str(error)) from None

    def _schedule(self) -> dict[int, list[Callable[[], None]]]:
        """What to send and wait for, once the entries from each index on have been passed.

        A gradient is sent back as soon as it is complete. A receive may have been posted long
        before its result was used, and before sends that this result depends on.
        """
        first_use: dict[Value, int] = {}
        for entry in reversed(self._paths.entries):
            first_use |= dict.fromkeys(map(self._paths.origin, entry.call.inputs), entry.index)
        last = len(self._paths.entries)
        due: dict[int, list[Callable[[], None]]] = defaultdict(list)
        early: dict[int, list[Callable[[], None]]] = defaultdict(list)
        forwarded = {value for exchange in self._exchanges.values() for value in exchange.sent}
        for name, exchange in self._exchanges.items():
            give, take = (
                functools.partial(act, name, exchange) for act in (self._give, self._take)
            )
            if exchange.transfer.kind is TransferKind.ALL_REDUCE or forwarded & set(
                exchange.received
            ):
                due[exchange.position].append(give)
            else:
                uses = (first_use.get(value, last) for value in exchange.received)
                early[min(uses, default=last)].append(give)
            due[exchange.position].append(take)
        return {index: early[index] + due[index] for index in {*early, *due}}

    def _add(self, seeds: Seeds) -> None:
        for value, gradient in seeds:
            value = self._paths.origin(value)
            if value.leaf is not None:
                self._finished(value.leaf, gradient)
            elif value.maker < 0:
                raise Abort("a tensor's history was not recorded")
            elif value in self._waiting:
                self._waiting[value] = dense(self._waiting[value]) + dense(gradient)
            else:
                self._waiting[value] = gradient

    def _step_back(self, entry: Entry) -> None:
        adjoints = [self._waiting.pop(value, None) for value in entry.results]
        if all(adjoint is None for adjoint in adjoints):
            return
        if entry.custom and entry.custom.has_collectives and adjoints[0] is not None:
            self.at_functions[entry.index] = sketch(adjoints[0])
        if not (inputs := self._paths.inputs(entry)):
            return
        if entry.call.op is synthetic.bypass:
            self._add(reverse.paired(inputs, adjoints))
            return
        name = entry.custom.name if entry.custom else entry.call.name
        # Differentiating an opaque function runs its own backward, and with it its collectives.
        is_opaque = entry.custom is not None and entry.custom.start is None
        if entry.call.op in synthetic.GUESSED or (
            is_opaque and self._paths.crossings.talks.get(name, True)
        ):
            raise Abort(f"the derivative of `{name}` is not known", entry.trace)
        try:
            gradients = reverse.step_back(entry, adjoints)
        except Exception as error:
            errors.abort_if_out_of_memory(error)
            raise Abort(f"`{name}` could not be differentiated", entry.trace) from None
        self._add([(value, gradient) for value, gradient in gradients if value in inputs])

    def _give(self, name: str, exchange: Exchange) -> None:
        """Send the gradient of each piece that was received to the rank that it came from."""
        transfer, pieces = exchange.transfer, {}
        found = [self._waiting.pop(value, None) for value in exchange.received]
        if any(gradient is not None for gradient in found):
            gradients = [
                Form.of(value).zeros() if gradient is None else dense(gradient).contiguous()
                for value, gradient in zip(exchange.received, found, strict=True)
            ]
            if transfer.kind is TransferKind.ALL_REDUCE:  # each rank adds up one piece: see `_take`
                chunks = gradients[0].view(-1).tensor_split(len(transfer.ranks))
                pieces = dict(zip(transfer.ranks, chunks, strict=True))
            else:
                pieces = transfer.pieces(transfer.received, gradients)
        for peer in transfer.sources(self._channel.rank):
            self._channel.send(peer, name, pieces.get(peer))

    def _take(self, name: str, exchange: Exchange) -> None:
        """Add up the gradients of what was sent."""
        transfer, channel = exchange.transfer, self._channel
        arrived = {peer: channel.receive(peer, name) for peer in transfer.targets(channel.rank)}
        given = {peer: piece for peer, piece in arrived.items() if piece is not None}
        if transfer.kind is TransferKind.ALL_REDUCE:
            # Going through pieces, as a ring does, sends each element twice and not once a rank.
            pieces_in = [single(piece.cpu()) for piece in given.values()]
            total = torch.stack(pieces_in).sum(0) if given else None
            for peer in transfer.ranks:
                channel.send(peer, name, total)
            totals = [
                piece
                for peer in transfer.ranks
                if (piece := channel.receive(peer, name)) is not None
            ]
            given = {channel.rank: torch.cat(totals)} if totals else {}
        if not given or not exchange.sent or transfer.scale is None:
            return
        gradients = [single(Form.of(value).zeros()) for value in exchange.sent]
        pieces = transfer.pieces(transfer.sent, gradients)
        for peer, piece in given.items():
            if piece.numel() != pieces[peer].numel():
                raise Abort("the ranks' records of this collective do not match", exchange.trace)
            pieces[peer] += piece.to(pieces[peer]).reshape(pieces[peer].shape) * transfer.scale
        pairs = zip(exchange.sent, gradients, strict=True)
        self._add([(value, gradient.to(value.dtype)) for value, gradient in pairs if value.live])

"""One step that all ranks audit together.

    each backward pass     note its roots, and sketch what it delivers to each weight
    the first optimizer    meet the other ranks, and run the true reverse pass if that is needed
    each optimizer         sketch the gradients that it is given, and get the first rank's verdict

Under data parallelism alone no collective lies between a weight and the loss. What backward
delivers is then this rank's share of the true gradient, as the one-rank rules prove, and nothing
has to be replayed.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from phantomgrad._ranks import adjoint, blame, own_terms, sketch, sources
from phantomgrad._ranks.adjoint import Manifest, TruePass
from phantomgrad._ranks.channel import Channel, Unreachable
from phantomgrad._ranks.judge import judge
from phantomgrad._ranks.membership import Membership
from phantomgrad._ranks.paths import Paths
from phantomgrad._ranks.recording import Recording
from phantomgrad._ranks.shards import Gatherer
from phantomgrad._ranks.sources import Feed, Start
from phantomgrad._ranks.statement import Holding, Scaling, Statement
from phantomgrad._ranks.verdict import Problem, RankVerdict
from phantomgrad._tape import tolerances
from phantomgrad._tape.exchanges import Crossings
from phantomgrad._tape.model import Seeds
from phantomgrad._tape.numerics import epsilon
from phantomgrad._torch import distributed
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.graph import hooked
from phantomgrad._torch.sharding import GatheredWeights, WeightPart


class Unprepared(Exception):
    """The ranks have met, and one of them has no record of the step to audit."""


@dataclass(eq=False)
class _Pass:
    """A backward pass."""

    roots: Seeds
    loss: Tensor | None
    delivered: dict[int, Tensor] = field(default_factory=dict)
    """A sketch for each leaf, by its `id`."""


@dataclass(frozen=True)
class Trained:
    """A part of a weight, with what the watcher knows of it."""

    part: WeightPart
    names: Sequence[str]
    start: Start
    first_use: int
    scalings: Sequence[Scaling]
    is_edited: bool
    is_combined: bool
    """Whether a line has reduced its gradient over ranks."""
    is_stepped: bool = True


class JointAudit:
    """Any method may raise `Unreachable` or `Unprepared`. Call `close` in every case."""

    def __init__(self, membership: Membership, name: str, gathered: GatheredWeights) -> None:
        self._membership, self._name, self._gathered = membership, name, gathered
        self._began = time.monotonic()
        self._passes: dict[int, _Pass] = {}
        self.leaves: dict[int, Tensor] = {}
        self.failure: str | None = None
        """Why this rank cannot take part. It still comes to say so."""
        self._eps = 0.0
        self._paths: Paths | None = None
        self._true: dict[int, Tensor] | None = None
        self._own_terms: dict[int, Tensor] = {}
        self._real_at_functions: dict[int, Tensor] = {}
        self._true_at_functions: dict[int, Tensor] = {}
        self._replayed: list[int] = []
        self.losses: list[float] = []
        """This rank's, one for each microbatch."""
        self._world: Channel | None = None
        self._shards: tuple[Channel, Gatherer] | None = None
        self._gatherer: Gatherer | None = None
        self._holdings: dict[str, tuple[Holding, int]] = {}
        self.turns = 0
        """How many optimizer steps have been judged."""

    def before_backward(
        self,
        serial: int,
        roots: Seeds,
        loss: Tensor | None,
        leaves: Iterable[Tensor],
        nodes: Mapping[int, Node],
        hooks: contextlib.ExitStack,
    ) -> None:
        self._passes[serial] = done = _Pass(roots, loss)
        self.leaves |= {id(leaf): leaf for leaf in leaves if leaf.requires_grad}
        for key, leaf in self.leaves.items():
            self._gathered.find(leaf)
            if leaf.requires_grad and not distributed.is_dtensor(leaf):
                hooks.enter_context(hooked(leaf, self._collector(done.delivered, key)))
        for index, node in nodes.items():
            hooks.callback(
                node.register_prehook(self._collector(self._real_at_functions, index)).remove
            )

    def _collector(self, sketches: dict[int, Tensor], key: int) -> Callable[[Any], None]:
        @uncompiled
        def collect(given: Any) -> None:
            try:
                if (gradient := given[0] if isinstance(given, tuple) else given) is not None:
                    self._add(sketches, key, distributed.arrived(gradient))
            except Exception as error:  # It would end the user's backward pass.
                self.failure = f"a gradient could not be sketched: {error!r}"

        return collect

    def _add(self, sketches: dict[int, Tensor], key: int, gradient: Tensor) -> None:
        self._eps = max(self._eps, epsilon([gradient]))
        sketches[key] = sketch.sketch(gradient) + sketches.get(key, 0)

    def gatherer(self) -> Gatherer:
        """For use while a backward pass is audited, and in the true pass."""
        return self._gatherer or self._meet_shards()[1]

    def after_backward(self) -> None:
        """Stay until the ranks that share weights with this one have done their own audits."""
        if self._gathered.groups:
            self._meet_shards()[0].barrier()

    def _meet_shards(self) -> tuple[Channel, Gatherer]:
        # Only they can be waited for here: other pipeline stages may be waiting for this one.
        if self._shards is None:
            ranks = max(self._gathered.groups, key=len)
            channel = self._open(f"shards {ranks[0]}", ranks)
            self._shards = channel, Gatherer(channel, self._gathered.by_key)
        return self._shards

    def _open(self, name: str, ranks: Sequence[int]) -> Channel:
        store = self._membership.store(f"joint/{self._name}/{name}")
        return Channel(store, ranks, patience=2 * (time.monotonic() - self._began))

    def before_step(
        self, recording: Recording | None, applied: Sequence[int], trained: Sequence[Trained]
    ) -> None:
        """Meet the other ranks, for an optimizer that is given the passes with these serials."""
        serials = [serial for serial in applied or self._passes if serial in self._passes]
        if self._shards is not None:
            self._shards[0].close()
        self._world = self._open(f"turn {self.turns}", range(distributed.world_size()))
        self.turns += 1
        if self.turns == 1:
            self._differentiate(self._world, recording, serials)
        delivered: dict[int, Tensor] = {}
        for key, one in (pair for s in serials for pair in self._passes[s].delivered.items()):
            delivered[key] = one + delivered.get(key, 0)
        if self._true is None:
            self._state(trained, delivered if self._passes.keys() >= set(applied) else {}, {})
        else:
            self._state(trained, self._true if serials == self._replayed else {}, delivered)

    def _differentiate(
        self, world: Channel, recording: Recording | None, serials: Sequence[int]
    ) -> None:
        self._gatherer, self._replayed = Gatherer(world, self._gathered.by_key), list(serials)
        crossings = recording.crossings if recording else Crossings()
        passes = [self._passes[serial] for serial in serials]
        for name, _ in crossings.unknown:
            self.failure = f"{name} sends values in a way that the auditor cannot read"
        mine, terms = Manifest({}, (), ()), list[own_terms.SeededTerm]()
        if recording is not None and self.failure is None:
            paths = self._paths = Paths(recording.entries, crossings)
            mine, losses = adjoint.manifest(paths, self._roots()), paths.losses(self._roots())
            passes = [done for done in passes if not done.roots or paths.losses(done.roots)]
            if paths.receipts:
                self._replay(recording, lambda: terms.extend(own_terms.split(paths, losses)))
        self.losses = [float(done.loss) for done in passes if done.loss is not None]
        plan = world.decide([self.failure, vars(mine), [t.addend for t in terms]], _plan)
        if isinstance(plan, str):
            raise Unprepared(plan)
        names, shortfalls = plan
        if recording is None or not (
            names or crossings.needs_replay or any(crossings.talks.values())
        ):
            return
        self._true = self._true_pass(recording, first := TruePass(paths, set(names), world), losses)
        self._true_at_functions = first.at_functions
        if shortfalls is not None:
            extra = [(t.value, t.seed * n) for t, n in zip(terms, shortfalls, strict=True) if n]
            self._own_terms = self._true_pass(recording, TruePass(paths, set(names), world), extra)

    def _true_pass(
        self, recording: Recording, reverse: TruePass, seeds: Seeds
    ) -> dict[int, Tensor]:
        """The sketch of this rank's share of each leaf's gradient."""
        true: dict[int, Tensor] = {}
        self._replay(recording, lambda: reverse.run(seeds, lambda t, g: self._add(true, id(t), g)))
        return true

    def _replay(self, recording: Recording, work: Callable[[], None]) -> None:
        sent = [value for exchange in recording.crossings.exchanges for value in exchange.sent]
        if failure := recording.replay([*(value for value, _ in self._roots()), *sent], work):
            is_relayed = failure.startswith(("on rank ", "rank "))
            raise Unreachable(failure if is_relayed else f"on rank {distributed.rank()}, {failure}")

    def _roots(self) -> Seeds:
        return [root for serial in self._replayed for root in self._passes[serial].roots]

    def _state(
        self,
        trained: Sequence[Trained],
        true: Mapping[int, Tensor],
        delivered: Mapping[int, Tensor],
    ) -> None:
        tables = set() if self._paths is None else sources.embedding_tables(self._paths)
        sketches: list[Tensor | None] = []
        for one in trained:
            key, gradient = id(one.part.leaf), one.part.gradient
            sketches += true.get(key), self._own_terms.get(key)
            sketches.append(delivered.get(key) if one.is_combined else None)
            sketches.append(None if gradient is None else sketch.sketch(gradient, one.part.offset))
        packed = iter(sketch.pack(sketches))
        for one, feed in zip(trained, self._feeds(trained), strict=True):
            part, start = one.part, one.start
            # A penalty on FSDP's shards themselves adds to the gradient of the gathered weight.
            is_penalised = part.leaf is not part.named[0] and id(part.named[0]) in true
            holding = Holding(
                rank=distributed.rank(),
                names=one.names,
                numel=part.values.numel(),
                true=next(packed),
                own_terms=next(packed),
                delivered=next(packed),
                applied=next(packed),
                is_stepped=one.is_stepped,
                scalings=one.scalings,
                is_edited=one.is_edited or is_penalised,
                first_use=one.first_use,
                initial=start.fingerprint,
                is_constant=start.is_constant,
                fed_by=feed.fingerprint,
                may_be_slice=feed.is_blind,
                is_embedding=id(part.leaf) in tables,
                whole=(min(part.summed_over), len(part.summed_over)) if part.summed_over else None,
                shared_with=part.shared_with,
                is_sharded=part.is_sharded,
            )
            self._holdings[one.names[0]] = holding, id(part.leaf)

    def _feeds(self, trained: Sequence[Trained]) -> list[Feed]:
        if self._true is None or self._paths is None:
            return sources.by_module([(one.names[0], one.start) for one in trained])
        found = sources.by_tape(self._paths, {id(one.part.leaf): one.start for one in trained})
        return [found.get(id(one.part.leaf), Feed()) for one in trained]

    def forget_tape(self) -> None:
        """The step is over. DeepSpeed may still call the optimizer for its other groups."""
        self._paths = None
        for done in self._passes.values():
            done.roots = ()

    def conclude(self, statement: Statement, next_step: int) -> tuple[RankVerdict, int]:
        """The verdict on this rank's weights, and the first rank's choice of the next step."""
        assert self._world is not None
        statement = dataclasses.replace(
            statement,
            holdings=[holding for holding, _ in self._holdings.values()],
            losses=self.losses,
            feeds=self._paths.later_stages() if self._paths else (),
            has_collectives=self._true is not None,
            eps=self._eps,
        )
        reply, step = self._world.decide(
            statement.to_json(), lambda cases: [(reply, next_step) for reply in _judge(cases)]
        )
        self._world.close()
        problems = [Problem(**problem) for problem in reply["problems"]]
        return RankVerdict(**reply | {"problems": problems}), step

    def culprit(self, problem: Problem, proved: Sequence[str]) -> blame.Culprit | None:
        if self._true is None or self._paths is None:
            return None
        wrong, right, slices = (
            {leaf for holding, leaf in self._holdings.values() if holding.names[0] in names}
            for names in map(set, (problem.local_names, proved, problem.slices))
        )
        factors, share = {}, tolerances.across_ranks(self._eps, is_replayed=True)
        for index, one in self._true_at_functions.items():
            real, true = sketch.unpack(sketch.pack([self._real_at_functions.get(index), one]))
            if factor := sketch.multiple(real, true, share * sketch.norm(true)):
                factors[index] = factor
        found = blame.Blame(self._paths, problem.cause, wrong, right, slices, factors)
        return found.culprit(self._roots())

    def close(self, error: BaseException | None = None) -> None:
        for channel in (self._shards[0] if self._shards else None, self._world):
            if channel is not None:
                channel.close(error)


def _plan(cases: list[Any]) -> Sequence[Any]:
    """For each rank, the exchanges to go back through and the shortfalls of its terms, if any rank
    has one. Or else why the step cannot be audited."""
    failures, manifests, addends = zip(*cases, strict=True)
    for rank, failure in enumerate(failures):
        if failure:
            return [f"on rank {rank}, {failure}"] * len(cases)
    if (names := adjoint.carrying([Manifest(**fields) for fields in manifests])) is None:
        return ["the ranks have not recorded the same collectives"] * len(cases)
    shortfalls = own_terms.shortfalls([list(map(tuple, some)) for some in addends])
    is_needed = any(map(any, shortfalls))
    return [(n, some if is_needed else None) for n, some in zip(names, shortfalls, strict=True)]


def _judge(cases: list[Any]) -> list[Any]:
    verdicts = judge(list(map(Statement.from_json, cases)))
    return [vars(one) | {"problems": list(map(vars, one.problems))} for one in verdicts]

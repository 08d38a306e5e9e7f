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
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from phantomgrad._ranks import adjoint, blame, sketch, sources, verdict
from phantomgrad._ranks.adjoint import Manifest, TruePass
from phantomgrad._ranks.channel import Channel, Unreachable
from phantomgrad._ranks.membership import Membership
from phantomgrad._ranks.paths import Paths
from phantomgrad._ranks.recording import Recording
from phantomgrad._ranks.shards import Gatherer
from phantomgrad._ranks.sources import Feed, Start
from phantomgrad._ranks.statement import Holding, Statement
from phantomgrad._ranks.verdict import Cause, Problem, Verdict
from phantomgrad._tape.model import Seeds
from phantomgrad._tape.numerics import epsilon
from phantomgrad._torch import distributed
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.sharding import GatheredWeights, Part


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

    part: Part
    names: Sequence[str]
    start: Start
    first_use: int
    factors: Sequence[tuple[str, float]]
    is_edited: bool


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
        self._replayed: list[int] = []
        self._later_stages: list[int] = []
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
        hooks: contextlib.ExitStack,
    ) -> None:
        self._passes[serial] = done = _Pass(roots, loss)
        self.leaves |= {id(leaf): leaf for leaf in leaves if leaf.requires_grad}
        for key, leaf in self.leaves.items():
            self._gathered.find(leaf)
            if leaf.requires_grad and not distributed.is_dtensor(leaf):
                hooks.callback(leaf.register_hook(self._collector(done, key)).remove)

    def _collector(self, done: _Pass, key: int) -> Callable[[Tensor | None], None]:
        @uncompiled
        def collect(gradient: Tensor | None) -> None:
            try:
                if gradient is not None:
                    self._add(done.delivered, key, distributed.arrived(gradient))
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
        true, is_known = self._true, serials == self._replayed
        if true is None:
            true, is_known = {}, self._passes.keys() >= set(applied)
            for key, one in (pair for s in serials for pair in self._passes[s].delivered.items()):
                true[key] = one + true.get(key, 0)
        self._state(trained, true if is_known else {})

    def _differentiate(
        self, world: Channel, recording: Recording | None, serials: Sequence[int]
    ) -> None:
        self._gatherer, self._replayed = Gatherer(world, self._gathered.by_key), list(serials)
        mine = Manifest({}, (), ())
        for name, _ in recording.crossings.unknown if recording else ():
            self.failure = f"{name} sends values in a way that the auditor cannot read"
        if recording is not None and self.failure is None:
            self._paths = Paths(recording.entries, recording.crossings)
            self._later_stages = sorted(set(self._paths.later_stages(self._roots())))
            mine = adjoint.manifest(self._paths, self._roots())
        plan = world.decide([self.failure, asdict(mine)], _plan)
        if isinstance(plan, str):
            raise Unprepared(plan)
        if recording is not None and self._paths is not None:
            crossings = self._paths.crossings
            if plan or crossings.needs_replay or any(crossings.talks.values()):
                self._true = self._replay(
                    recording, self._paths, TruePass(self._paths, set(plan), world)
                )

    def _replay(self, recording: Recording, paths: Paths, reverse: TruePass) -> dict[int, Tensor]:
        true: dict[int, Tensor] = {}
        roots = self._roots()
        sent = [value for exchange in paths.exchanges for value in exchange.sent]
        failure = recording.replay(
            [*(value for value, _ in roots), *sent],
            lambda: reverse.run(
                paths.losses(roots), lambda leaf, part: self._add(true, id(leaf), part)
            ),
        )
        if failure is not None:
            raise Unreachable(f"on rank {distributed.rank()}, {failure}")
        return true

    def _roots(self) -> Seeds:
        return [root for serial in self._replayed for root in self._passes[serial].roots]

    def _state(self, trained: Sequence[Trained], true: Mapping[int, Tensor]) -> None:
        feeds = self._feeds(trained)
        tables = set() if self._paths is None else sources.embedding_tables(self._paths)
        shares = _read([true.get(id(one.part.leaf)) for one in trained])
        gradients = [(one.part.gradient, one.part.offset) for one in trained]
        given = _read([None if g is None else sketch.sketch(g, offset) for g, offset in gradients])
        for one, share, applied, feed in zip(trained, shares, given, feeds, strict=True):
            part, start = one.part, one.start
            # A penalty on FSDP's shards themselves adds to the gradient of the gathered weight.
            is_penalised = part.leaf is not part.named[0] and id(part.named[0]) in true
            holding = Holding(
                rank=distributed.rank(),
                names=one.names,
                numel=part.values.numel(),
                true=share,
                applied=applied,
                factors=one.factors,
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

    def conclude(self, statement: Statement, next_step: int) -> tuple[Verdict, int]:
        """The verdict on this rank's weights, and the first rank's choice of the next step."""
        assert self._world is not None
        losses = [loss for s in self._replayed if (loss := self._passes[s].loss) is not None]
        statement = dataclasses.replace(
            statement,
            holdings=[holding for holding, _ in self._holdings.values()],
            loss=sum(map(float, losses)) if losses else None,
            feeds=self._later_stages,
            has_collectives=self._true is not None,
            eps=self._eps,
        )
        reply, step = self._world.decide(
            asdict(statement), lambda cases: [(reply, next_step) for reply in _judge(cases)]
        )
        self._world.close()
        problems = [Problem(**problem) for problem in reply["problems"]]
        return Verdict(**reply | {"problems": problems}), step

    def culprit(self, problem: Problem, proved: Sequence[str]) -> blame.Culprit | None:
        if self._true is None or self._paths is None:
            return None
        wrong, right = (
            {leaf for holding, leaf in self._holdings.values() if holding.names[0] in names}
            for names in (set(problem.local_names), set(proved))
        )
        is_missing = problem.cause == Cause.UNSUMMED
        return blame.culprit(self._paths, self._roots(), wrong, right, is_missing=is_missing)

    def close(self, error: BaseException | None = None) -> None:
        for channel in (self._shards[0] if self._shards else None, self._world):
            if channel is not None:
                channel.close(error)


def _plan(cases: list[Any]) -> Sequence[Any]:
    """For each rank, the exchanges to go back through, or else why the step cannot be audited."""
    failures = [f"on rank {rank}, {why}" for rank, (why, _) in enumerate(cases) if why]
    plans = None if failures else adjoint.carrying([Manifest(**fields) for _, fields in cases])
    failures.append("the ranks have not recorded the same collectives")
    return plans or [failures[0]] * len(cases)


def _judge(cases: list[Any]) -> list[Any]:
    statements = [
        Statement(**case | {"holdings": [Holding(**fields) for fields in case["holdings"]]})
        for case in cases
    ]
    return [asdict(one) for one in verdict.judge(statements)]


def _read(sketches: Sequence[Tensor | None]) -> list[list[float] | None]:
    """The numbers of many sketches, for which the host waits once."""
    present = [one for one in sketches if one is not None]
    rows = iter(torch.stack([one.to(present[0]) for one in present]).tolist() if present else ())
    return [None if one is None else next(rows) for one in sketches]

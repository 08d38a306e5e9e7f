"""Compare this rank with its neighbours, through the store and without ever waiting for them."""

import itertools
import json
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from phantomgrad._frames import Trace, is_user_file, locate
from phantomgrad._report.model import Location
from phantomgrad._rules.loop import uneven_accumulation, unsynced
from phantomgrad._rules.loop.uneven_accumulation import Mean
from phantomgrad._rules.loop.unsynced import Cause, Digest
from phantomgrad._torch import loop_ranks
from phantomgrad._torch.loop_hooks import gradient_of
from phantomgrad._watch import names, values
from phantomgrad._watch.accumulation import mean_of
from phantomgrad._watch.context import Context, Step
from phantomgrad._watch.passes import Pass
from phantomgrad._watch.weights import Weight, alive

_MOST_WAITING = 64
_PATIENCE = 1024
"""The steps after which ranks that never exchange anything are not going to."""
_watches = itertools.count()


@dataclass(frozen=True)
class _View:
    """What a rank publishes before one step."""

    digests: dict[str, Digest]
    means: list[Mean]
    edited: dict[str, int | None]

    def dumps(self) -> str:
        return json.dumps([self.digests, [astuple(mean) for mean in self.means], self.edited])

    @classmethod
    def loads(cls, text: bytes) -> "_View":
        digests, means, edited = json.loads(text)
        digests = {name: Digest(*digest) for name, digest in digests.items()}
        return cls(digests, [Mean(*mean) for mean in means], edited)


@dataclass(frozen=True)
class _Question:
    """A comparison that is waiting for a peer to reach the same step."""

    key: str
    peer: int
    step: int
    view: _View
    weights: dict[str, Weight]
    edited: dict[str, Location]
    backward: Trace
    stepped: Trace
    suspended: Trace


class Replicas:
    """Whichever of two ranks is later finds the other's digests, so neither has to wait."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._watch = next(_watches)
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._shared: weakref.WeakKeyDictionary[Weight, bool] = weakref.WeakKeyDictionary()
        """For each parameter of a wrapper, whether the wrapper keeps it in step."""
        self._group: tuple[int, ...] = ()
        self._questions: deque[_Question] = deque(maxlen=_MOST_WAITING)
        self._published: dict[int, int] = {}
        self._began_alike: dict[int, bool] = {}
        self._first_gap: dict[str, tuple[Cause, _Question]] = {}
        self._suspicions: set[Any] = set()
        self._collectives = self._uneven = 0
        self.suspended: Trace = ()
        """Where `no_sync` was last called."""
        self.rank: int | None = None
        self.has_compared = False

    def wrapped(self, wrapper: DistributedDataParallel) -> None:
        """Note which parameters a wrapper keeps the same, and on which ranks."""
        self._wrappers.add(wrapper)
        for tensor, ranks in loop_ranks.replicas(wrapper):
            self._shared[self._context.weights.of(tensor)] = bool(ranks)
            self._group = self._group or ranks

    def before_backward(self) -> None:
        if self.rank is None and loop_ranks.is_distributed():
            self.rank = dist.get_rank()
        if len(self._group) == 1:
            self._collectives = loop_ranks.collectives()

    def before_step(self, step: Step, applied: Sequence[Pass]) -> None:
        """Publish this step's digests, at ever wider intervals, and read those that have come."""
        now = self._context.ledger.step
        if now % (1 << max(now.bit_length() - 5, 0)):
            return
        if len(self._group) == 1 and applied:
            self._check_alone(step, applied[-1])
        if not loop_ranks.is_distributed() or len(self._group) == 1:
            return
        if self._context.are_weights_combined:
            for key in self._suspicions:
                self._context.ledger.withdraw(key)
            return
        self._publish(step, applied)
        store = loop_ranks.store()
        for question in list(self._questions):
            if store.check([question.key]):
                self._questions.remove(question)
                self._compare(question, _View.loads(store.get(question.key)))

    def _check_alone(self, step: Step, last: Pass) -> None:
        shared = [w for w in last.first_uses if w in step.groups and self._shared.get(w)]
        if shared and 0 < self._collectives == loop_ranks.collectives():
            where = locate(self._suspension()) if self._suspension() else self._forward(shared[0])
            finding = unsynced.unreduced(where or last.location, self._context.listed(shared))
            self._context.ledger.add_once(finding)

    def _publish(self, step: Step, applied: Sequence[Pass]) -> None:
        context, rank, now = self._context, dist.get_rank(), self._context.ledger.step
        whole = [(w, t) for w, t in alive(step.groups) if not loop_ranks.is_sharded(t)]
        weights = {context.affected(w).name: w for w, _ in whole if self._shared.get(w, True)}
        digests = {
            str(w.name): Digest(t.numel(), values.digest(t), values.digest(gradient_of(t)))
            for w, t in whole
            if w.name in weights
        }
        means = [mean for done in applied if (mean := mean_of(done))]
        view = _View(digests, means, {what: where.line for what, where in context.edited.items()})
        self._published = {now: self._published.get(now, 0) + 1}
        key = f"{self._watch}/{now}/{self._published[now]}"
        loop_ranks.store().set(f"{key}/{rank}", view.dumps())
        group = self._group or tuple(range(dist.get_world_size()))
        place, backward = group.index(rank), applied[-1].trace if applied else step.trace
        sites = (dict(context.edited), backward, step.trace, self._suspension())
        for peer in {group[place - 1], group[(place + 1) % len(group)]}:
            self._questions.append(_Question(f"{key}/{peer}", peer, now, view, weights, *sites))

    def _compare(self, question: _Question, theirs: _View) -> None:
        self.has_compared = True
        ours = question.view
        gaps = unsynced.differences(ours.digests, theirs.digests)
        is_same_model = ours.digests.keys() == theirs.digests.keys()
        alike = is_same_model and "weights" not in gaps.values()
        self._began_alike.setdefault(question.peer, alike)
        by_cause: dict[Cause, list[str]] = defaultdict(list)
        for name in [name for name in ours.digests if name in gaps]:
            cause, _ = self._first_gap.setdefault(name, (gaps[name], question))
            # Without a wrapper, ranks may share out the gradients and still gather the weights.
            has_drifted = gaps[name] == "weights" or question.weights[name] in self._shared
            if has_drifted and self._should_agree(name, question, theirs):
                by_cause[cause].append(name)
        for cause, differing in by_cause.items():
            self._report(cause, differing, theirs, is_alone=len(gaps) == len(ours.digests))
        if not gaps:
            self._compare_counts(question, theirs)

    def _should_agree(self, name: str, question: _Question, theirs: _View) -> bool:
        ours, other = question.view.digests[name].gradient, theirs.digests[name].gradient
        has_shards = any(loop_ranks.is_sharded(t) for _, t in alive(self._context.weights))
        gradients_agree = any(ours) and unsynced.agree(ours, other)
        return bool(
            self._group or has_shards or gradients_agree or self._began_alike[question.peer]
        )

    def _report(self, cause: Cause, differing: list[str], theirs: _View, *, is_alone: bool) -> None:
        context, first = self._context, self._first_gap[differing[0]][1]
        edited = first.edited.get(cause)
        if context.ledger.covers(differing, {unsynced.RULE}):
            return
        if edited is None and cause in theirs.edited:
            return  # The rank that made the edit knows its line.
        if edited is not None and edited.line != theirs.edited.get(cause):
            where = edited
        elif cause == "gradients" and self._group:
            forward = self._forward(first.weights[differing[0]])
            where = (
                locate(first.suspended) if first.suspended else forward or locate(first.backward)
            )
        else:
            where = locate(first.stepped)
        listed = context.listed(first.weights[name] for name in differing if name in first.weights)
        finding = unsynced.finding(where, listed, cause, sorted((dist.get_rank(), first.peer)))
        key = (unsynced.RULE, cause, where.line)
        self._suspicions.add(key)
        context.ledger.suspect(key, replace(finding, step=first.step))
        if self._group or not is_alone or cause == "weights" or context.ledger.step >= _PATIENCE:
            context.ledger.confirm(key)

    def _compare_counts(self, question: _Question, theirs: _View) -> None:
        ours = question.view.means
        means = [*ours, *theirs.means]
        if not (ours and theirs.means) or uneven_accumulation.is_uneven(ours):
            return
        if uneven_accumulation.is_uneven(means) and not uneven_accumulation.is_uneven(theirs.means):
            self._uneven += 1
            if self._uneven > 1 and 2 * self._uneven > question.step:
                listed = self._context.listed(question.weights.values())
                where = locate(question.backward)
                finding = uneven_accumulation.finding(where, listed, means, parts="ranks")
                self._context.ledger.add_once(replace(finding, step=question.step))

    def _suspension(self) -> Trace:
        """The call of `no_sync`, if the last forward pass was inside it."""
        is_inside = any(not wrapper.require_forward_param_sync for wrapper in self._wrappers)
        return self.suspended if is_inside else ()

    def _forward(self, weight: Weight) -> Location | None:
        """The line that called into the module which uses a weight."""
        origin = self._context.origins.get(weight, ())
        classes = {(kind.__module__, kind.__qualname__) for kind in names.subclasses(Module)}
        for place, (code, _, module) in enumerate(origin):
            is_method = (module, code.co_qualname.rpartition(".")[0]) in classes
            if is_user_file(code.co_filename) and not is_method:
                return locate(origin[place:])
        return None

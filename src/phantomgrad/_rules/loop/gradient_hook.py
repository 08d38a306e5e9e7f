"""`gradient-hook` between audits: a hook that changes a gradient only now and then.

A hook that returns None, or the tensor that it was given and has not written, has done nothing.
That can be seen at every step for free. A write through `.data` or NumPy cannot, so each line's
first call in a pass is also sampled. The rule's text is in `step/gradient_hook.py`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from phantomgrad._frames import Trace, capture, is_user_file, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import number
from phantomgrad._torch import distributed
from phantomgrad._torch import graph as autograd
from phantomgrad._torch.dynamo import uncompiled
from phantomgrad._torch.loop_events import HookRegistered, ModuleHooksBound
from phantomgrad._torch.loop_nodes import LEAF, running_node, unseen, version_of
from phantomgrad._watch import graph as graphs
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import AfterBackward, BackwardPass, BeforeBackward, Closed
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.rule import Link, LoopRule, Run, handles

_IN_PLACE = "a hook wrote to a gradient in place, in a step that was not audited"


@dataclass(eq=False)
class _Hook:
    """The hooks that one line registers."""

    trace: Trace
    is_judged: bool = False
    """Whether it has been reported, or has acted where an audit could judge it."""
    writes: bool = False
    """Whether it has been seen to write in place, so that it needs a copy to be compared with."""
    gap: Tensor | None = None
    """The norms of its changes since the device was last read, added up."""
    first_step: int = 0
    upstream: list[TrackedParameter] | None = None
    sampled_pass: int = 0
    sampled_upstream: list[TrackedParameter] | None = None


class GradientHook(LoopRule):
    link = Link.GRADIENT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tables: WeakValueDictionary[int, autograd.HookTable] = WeakValueDictionary()
        self._hooks: dict[Hashable, _Hook] = {}
        self._by_key: dict[int, _Hook] = {}
        """By their keys in the tables."""
        self._pass: BackwardPass | None = None
        self._is_recorded = False
        self._samples: list[tuple[Callable[[], None], bool]] = []
        """What is to be compared after this pass, and whether that is free."""

    @handles(HookRegistered)
    def note_tensor_hook(self, event: HookRegistered) -> None:
        code, offset = event.frame.f_code, event.frame.f_lasti
        if is_user_file(code.co_filename):
            self._tables[id(event.table)] = event.table
            hook = self._hooks.get(key := (id(code), offset)) or _Hook(capture(event.frame))
            self._by_key[event.key] = self._hooks[key] = hook

    @handles(ModuleHooksBound)
    def wrap_module_hooks(self, event: ModuleHooksBound) -> None:
        for functions in event.lists:
            for place, function in enumerate(functions):
                if hook := self._defined_by(function):
                    functions[place] = functools.partial(self._call, hook, function, 1)

    @handles(BeforeBackward)
    def wrap_tensor_hooks(self, event: BeforeBackward) -> None:
        self._pass, self._is_recorded = event.backward, event.is_recorded
        known, self._by_key = self._by_key, {}
        for table in list(self._tables.values()) if known else ():
            for key, function in table.items():
                if (hook := known.get(key)) and not hook.is_judged:
                    self._by_key[key] = hook
                    table[key] = functools.partial(self._call, hook, function, 0)
                    event.hooks.callback(_restore, table, key, function)

    @handles(AfterBackward)
    def find_older_hooks(self, event: AfterBackward) -> None:
        """Those that were on a parameter before the watch began."""
        for node in event.graph.leaves.values() if self.run.is_inspecting else ():
            for key, function in (table := autograd.tensor_hooks(node.variable)).items():
                if id(table) not in self._tables and (hook := self._defined_by(function)):
                    self._by_key[key] = hook
            self._tables |= {id(table): table} if table else {}

    @handles(AfterBackward, Closed)
    def judge(self, event: AfterBackward | Closed) -> None:
        self._pass, samples, self._samples = None, self._samples, []
        for compare, is_free in samples:
            compare() if is_free else self.run.defer(compare)
        for hook in self._hooks.values():
            gap = hook.gap
            may_wait = self.run.is_inspecting or isinstance(event, Closed)
            if gap is not None and (may_wait or snapshots.is_free(gap)):
                hook.gap, size = None, snapshots.take(gap)
                judge = functools.partial(self._judge_gap, hook, size, hook.first_step)
                judge() if snapshots.is_free(gap) else self.run.defer(judge)

    def _defined_by(self, function: Callable[..., Any]) -> _Hook | None:
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        if code is None or not is_user_file(code.co_filename):
            return None
        last_line = (code, len(code.co_code) - 2, function.__module__)
        return self._hooks.setdefault(id(code), _Hook((last_line,)))

    @uncompiled
    def _call(self, hook: _Hook, function: Callable[..., Any], place: int, *args: Any) -> Any:
        """Run a hook, whose argument at `place` is one gradient or several."""
        if hook.is_judged or self._pass is None:
            return function(*args)
        given = _plain(args[place])
        versions = [None if g is None else version_of(g) for g in given]
        with unseen():
            copies = [g.clone() if g is not None and hook.writes else g for g in given]
        first = next((g for g in given if g is not None), None)
        is_sampled = hook.sampled_pass != self._pass.serial and not (
            self._is_recorded or hook.writes
        )
        sample, hook.sampled_pass = snapshots.spot(first if is_sampled else None), self._pass.serial
        collectives = distributed.collectives_started()
        result = function(*args)
        if collectives != distributed.collectives_started():  # The ranks judge it together.
            hook.is_judged = True
            return result
        if first is not None and sample is not None:
            self._compare_samples(hook, sample, first)
        returned = given if result is None else _plain(result)
        for before, version, copy, after in zip(given, versions, copies, returned, strict=False):
            is_written = before is not None and version_of(before) != version
            if is_written and not hook.writes:
                hook.writes = True
                if not self._is_recorded and (sample is None or before is not first):
                    self.run.findings.skip(_IN_PLACE, locate(hook.trace), key=hook)
            elif copy is not None and after is not None and (is_written or after is not before):
                self._note_change(hook, copy, after)
        return result

    def _compare_samples(self, hook: _Hook, before: snapshots.Snapshot, gradient: Tensor) -> None:
        after, step = snapshots.spot(gradient), self.run.step
        if hook.sampled_upstream is None:
            hook.sampled_upstream = self._upstream()

        def judge() -> None:
            # To repair an overflow changes no gradient that could have been applied.
            if after is not None and math.isfinite(gap := snapshots.distance(before, after)):
                self._report(hook, hook.sampled_upstream, gap, step)

        self._samples.append((judge, snapshots.is_free(gradient)))

    def _note_change(self, hook: _Hook, before: Tensor, after: Tensor) -> None:
        if self._pass is None or (before.shape, before.device) != (after.shape, after.device):
            return
        with unseen():
            gap = torch.linalg.vector_norm((after - before).nan_to_num(0.0)).float()
            # An audit reads the device anyway, and what it has seen is for it to judge.
            if self._is_recorded:
                hook.is_judged |= bool(gap)
                return
            hook.first_step = self._pass.step if hook.gap is None else hook.first_step
            hook.gap = gap if hook.gap is None else hook.gap + gap.to(hook.gap.device)
        if hook.upstream is None:
            hook.upstream = self._upstream()

    def _upstream(self) -> list[TrackedParameter]:
        leaves = (node for node in graphs.beneath(running_node()) if type(node) is LEAF)
        return [self.run.parameters.of(node.variable) for node in leaves]

    def _judge_gap(self, hook: _Hook, gap: snapshots.Snapshot | None, step: int) -> None:
        self.run.findings.withdraw(hook)
        self._report(hook, hook.upstream, snapshots.norm(gap), step)

    def _report(
        self, hook: _Hook, upstream: list[TrackedParameter] | None, gap: float, step: int
    ) -> None:
        if hook.is_judged or not gap:
            return
        if not (trained := self.run.listed(p for p in upstream or () if p.in_optimizer)):
            return
        hook.is_judged = True
        self.run.findings.add_once(
            Finding(
                rule=self.name,
                severity="warning",
                location=locate(hook.trace),
                step=step,
                message="this hook changes the gradient on its way to the weights",
                label="it acts at some steps only",
                why="backward goes on with the changed gradient, and the loss knows nothing of it",
                proof=f"what it passes on is {number(gap)} from what it was given",
                help="put the change into the loss, or have the hook return None and edit nothing",
                affected=trained,
                evidence={"distance": gap},
            )
        )


def _restore(table: autograd.HookTable, key: int, function: Callable[..., Any]) -> None:
    if key in table:
        table[key] = function


def _plain(gradients: object) -> list[Tensor | None]:
    items = gradients if isinstance(gradients, tuple | list) else [gradients]
    return [
        item if type(item) is Tensor and item.layout is torch.strided else None for item in items
    ]

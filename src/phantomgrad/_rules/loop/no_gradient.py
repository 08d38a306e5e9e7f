"""A parameter is in an optimizer, and never gets a gradient.

## What it detects

For as long as the run has lasted, a parameter's gradient has been None or exactly 0, and

- gradient arrives at an operation above it, and none gets through: a clamp, a rounding, a dead
  ReLU, a saturated sigmoid, a softmax over one element, or a product of two zeros;
- the loss depends on it only through a comparison or an index, such as an `argmax`;
- a loss that is computed with it is logged, and is never given to `backward`; or
- the forward pass reaches into its module for another weight, and never calls the module. That is
  what attention does to an adapter on its output projection.

Any other parameter without a gradient, such as a head that this task does not use or an expert
that nothing was routed to, is a note. If a gradient does come, the finding is withdrawn.

## Why it matters

It is counted among the trainable parameters, and keeps its first values. The rest of the model
learns around it, so the loss falls and nothing looks wrong.

## Example

```python
import torch

model = torch.nn.Linear(4, 1)
model.log_scale = torch.nn.Parameter(torch.tensor(5.0))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    (model(x) * model.log_scale.clamp(max=4.6).exp()).square().mean().backward()
    optimizer.step()
```

## Fix

Start it where the operation has a slope, or use a smooth one. Freeze what is not meant to train.

```python
import torch

model = torch.nn.Linear(4, 1)
model.log_scale = torch.nn.Parameter(torch.tensor(2.0))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
for x in torch.randn(5, 8, 4):
    optimizer.zero_grad()
    (model(x) * model.log_scale.clamp(max=4.6).exp()).square().mean().backward()
    optimizer.step()
```
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.nn import Module

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import count
from phantomgrad._rules.loop._cuts import Cuts
from phantomgrad._torch.loop_nodes import LEAF, gradient_of, number_of
from phantomgrad._watch import graph as graphs
from phantomgrad._watch import names, snapshots
from phantomgrad._watch.events import (
    BeforeBackward,
    BeforeStep,
    Operation,
    RecordedForward,
    TensorRead,
)
from phantomgrad._watch.parameters import TrackedParameter, alive
from phantomgrad._watch.rule import Link, LoopRule, Priority, Run, handles

_FEWEST_STEPS = 3
_BLOCKED = "gradient arrives at this operation, and none ever reaches the parameters behind it"


class _Blocker(NamedTuple):
    """Operations that can stop a gradient by accident. A mask or a slice does so on purpose."""

    operations: str
    label: str
    help: str
    operands: int = 1
    """How many of them must get nothing."""


_BLOCKERS = (
    _Blocker(
        "Round Floor Ceil Trunc Sign Sgn Bernoulli",
        "its derivative is 0 everywhere",
        "use a straight-through estimator or a smooth stand-in",
    ),
    _Blocker(
        "Clamp ClampMin ClampMax Hardtanh Hardsigmoid Maximum Minimum Relu Threshold Softshrink "
        "Hardshrink Sigmoid Tanh",
        "it is flat at every element",
        "start the parameters where it has a slope, or use a curve that has one everywhere",
    ),
    _Blocker(
        "Softmax LogSoftmax SafeSoftmax",
        "its result does not depend on its input",
        "check the dimension: over a single element, this gives a constant",
    ),
    _Blocker(
        "Mul Mm Addmm Bmm Convolution",
        "both factors are 0, and each one's gradient is a multiple of the other",
        "start only one of the two factors at 0",
        operands=2,
    ),
)


@dataclass(frozen=True)
class _Obstacle:
    trace: Trace
    message: str
    label: str
    help: str


_COMPARED = _Obstacle(
    (),
    "the loss depends on parameters only through this operation, which has no gradient",
    "its result is a mask or an index",
    "let the loss depend on them smoothly too, as a router's does on its probabilities",
)


_ONLY_LOGGED = _Obstacle(
    (),
    "a loss of these parameters is logged, and nothing ever trains them",
    "this does not include that loss",
    "add it to the loss that is differentiated, or compute it under `torch.no_grad()`",
)
_LAYERS = frozenset({"Mm", "Addmm", "Bmm", "Mv", "Convolution"})


@dataclass
class _Idle:
    """A parameter that has had no gradient in any inspected step."""

    steps: int = 0
    is_examined: bool = False
    cause: _Obstacle | None = None


class NoGradient(LoopRule):
    link = Link.UPDATE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._fed: WeakSet[TrackedParameter] = WeakSet()
        self._idle: WeakKeyDictionary[TrackedParameter, _Idle] = WeakKeyDictionary()
        self._reported: dict[_Obstacle | Trace, list[TrackedParameter]] = {}
        self._unreached: list[TrackedParameter] = []
        self._cuts = Cuts(())
        self._backward: Trace = ()
        """Where the last inspected step called backward."""

    @handles(Operation)
    def follow(self, event: Operation) -> None:
        self._cuts.observe(event)

    @handles(TensorRead)
    def note_log(self, event: TensorRead) -> None:
        if not self._unreached or event.tensor.numel() != 1 or event.tensor.grad_fn is None:
            return
        nodes = graphs.beneath(event.tensor.grad_fn)
        # A weight's norm is logged too, but no data has gone through a layer for that.
        if not _LAYERS.isdisjoint(map(graphs.operation, nodes)):
            leaves = {self.run.parameters.find(id(n.variable)) for n in nodes if type(n) is LEAF}
            for parameter in leaves.intersection(self._unreached):
                if parameter and (idle := self._idle.get(parameter)):
                    idle.cause = idle.cause or replace(_ONLY_LOGGED, trace=self._backward)

    @handles(BeforeStep)
    def count_steps(self, event: BeforeStep) -> None:
        step, found = event.step, event.step.inspection
        # A gradient that does come later has to be seen, to withdraw the warning.
        if step.tracked.steps.bit_count() == 1 and any(i.cause for i in self._idle.values()):
            self.run.request_inspection()
        if found is None or not step.applied:
            return
        for parameter, tensor in alive(p for p in step.parameters if p not in self._fed):
            gradient = found.gradients.get(parameter)
            is_unreadable = gradient is None and gradient_of(tensor) is not None
            # One that was reached and has no `.grad` has lost it, which is another rule's matter.
            is_lost = gradient is None and any(parameter in done.reaches for done in step.applied)
            if snapshots.norm(gradient) or is_unreadable or is_lost or not tensor.requires_grad:
                self._fed.add(parameter)
                self._idle.pop(parameter, None)
            else:
                self._idle.setdefault(parameter, _Idle()).steps += 1
        if any(not idle.is_examined and idle.steps > 1 for idle in self._idle.values()):
            self.run.request_audit(self.name, Priority.ORDINARY)
        self._backward = step.applied[-1].site.trace
        unexamined = [p for p, idle in self._idle.items() if not idle.is_examined]
        self._unreached = [p for p in unexamined if not any(p in d.reaches for d in step.applied)]
        self._cuts = Cuts(self._unreached)
        self._report()

    @handles(BeforeBackward)
    def find_causes(self, event: BeforeBackward) -> None:
        if event.forward is None:
            return
        if not (idle := {p: state for p, state in self._idle.items() if not state.is_examined}):
            return
        for state in idle.values():
            state.is_examined = state.steps > 1
        if not idle.keys().isdisjoint(event.backward.reaches):
            self._hook_blockers(event, idle)
        unreached = {
            id(tensor): idle[parameter]
            for parameter, tensor in alive(idle.keys() - event.backward.reaches.keys())
        }
        if any(state.is_examined for state in unreached.values()):
            for tensor, cause in _bypassed(event.forward):
                unreached.get(id(tensor), _Idle()).cause = cause
            for parameter, trace in self._cuts.behind(event.call.roots).items():
                if parameter in idle and parameter not in event.backward.reaches:
                    idle[parameter].cause = replace(_COMPARED, trace=trace)

    def _hook_blockers(self, event: BeforeBackward, idle: dict[TrackedParameter, _Idle]) -> None:
        graph = event.graph
        # For each node, the idle parameters behind it, as the bits of a number.
        behind = {graph.leaves.get(p): 1 << bit for bit, p in enumerate(idle)} | {None: 0}
        for node in sorted((n for n in graph.nodes if type(n) is not LEAF), key=number_of):
            below = (behind.get(child, 0) for child in graphs.operands(node))
            behind[node] = functools.reduce(operator.or_, below, 0)
        for blocker in _BLOCKERS:
            for node in filter(behind.get, graph.of_operation(*blocker.operations.split())):
                edges = [behind.get(child, 0) for child, _ in node.next_functions]
                if sum(map(bool, edges)) >= blocker.operands:
                    trace = self.run.site_of_node(number_of(node)) or event.backward.site.trace
                    cause = _Obstacle(trace, _BLOCKED, blocker.label, blocker.help)
                    notice = functools.partial(self._notice, blocker, cause, edges, idle)
                    event.hooks.callback(node.register_hook(notice).remove)

    def _notice(
        self,
        blocker: _Blocker,
        cause: _Obstacle,
        edges: list[int],
        idle: dict[TrackedParameter, _Idle],
        passed: Any,
        given: Any,
    ) -> None:
        arrived = snapshots.take(given[0])
        left = [(bits, snapshots.take(g)) for bits, g in zip(edges, passed, strict=False) if bits]

        def judge() -> None:
            blocked = [bits for bits, gradient in left if gradient and not gradient.norm]
            if snapshots.norm(arrived) and len(blocked) >= blocker.operands:
                for bit, state in enumerate(idle.values()):
                    state.cause = cause if any(bits >> bit & 1 for bits in blocked) else state.cause

        self.run.defer(judge)

    def _report(self) -> None:
        findings, owners = self.run.findings, self.run.optimizers.owners()
        explained = {
            n
            for f in findings.findings()
            if f.rule != self.name and f.severity != "note"
            for n in f.params
        }
        groups: dict[_Obstacle | Trace, list[TrackedParameter]] = defaultdict(list)
        for parameter, idle in self._idle.items():
            if (
                idle.steps >= _FEWEST_STEPS
                and parameter in owners
                and parameter.name not in explained
            ):
                groups[idle.cause or owners[parameter].built].append(parameter)
        for key, parameters in self._reported.items():
            if groups.get(key) != parameters:
                findings.withdraw((self.name, key))
        self._reported = groups
        for key, parameters in groups.items():
            cause = key if isinstance(key, _Obstacle) else None
            steps = count(self._idle[parameters[0]].steps, "inspected step")
            finding = Finding(
                rule=self.name,
                severity="warning" if cause else "note",
                location=locate(key.trace if isinstance(key, _Obstacle) else key),
                message=cause.message if cause else "parameters in the optimizer get no gradient",
                label=cause.label if cause else "",
                why="an optimizer can only follow a gradient, so they keep their first values",
                proof=f"their gradient was None or 0 in each of {steps}",
                help=cause.help if cause else "",
                affected=self.run.listed(parameters),
            )
            findings.suspect((self.name, key), finding)


def _bypassed(forward: RecordedForward) -> Iterator[tuple[Tensor, _Obstacle]]:
    """The unread parameters of each module that is never entered, though a weight in it is read."""
    for module in names.instances(Module):
        if "_modules" not in vars(module) or type(module).forward is Module.forward:
            continue
        parameters = list(module.parameters())
        reads = [trace for p in parameters if (trace := forward.first_reads.get(id(p)))]
        # Code that uses a layer's own trained weight, and not its bias, has no use for the bias.
        own_trained = (p for p in module.parameters(recurse=False) if p.requires_grad)
        if len(reads) in (0, len(parameters)) or any(
            id(p) in forward.first_reads for p in own_trained
        ):
            continue
        kinds = {kind for inner in module.modules() for kind in type(inner).__mro__}
        own = {kind.__qualname__ for kind in kinds - set(Module.__mro__)}
        callers = ({code.co_qualname.split(".")[0] for code, _, _ in trace} for trace in reads)
        if all(map(own.isdisjoint, callers)) and not _is_shared(module, forward):
            cause = _Obstacle(
                reads[0],
                f"the forward pass takes a weight out of `{type(module).__name__}`, and never "
                "calls it, so its other parameters get no gradient",
                "this reads the weight directly",
                "have its `weight` include what it adds, or adapt the module that is called",
            )
            yield from ((p, cause) for p in parameters if id(p) not in forward.first_reads)


def _is_shared(module: Module, forward: RecordedForward) -> bool:
    """Whether a weight that was read also belongs to a module outside, as a tied one does."""
    inside = set(map(id, module.modules()))
    read = {id(p) for p in module.parameters()} & forward.first_reads.keys()
    others = (m for m in names.instances(Module) if id(m) not in inside and "_modules" in vars(m))
    return any(id(p) in read for other in others for p in other.parameters(recurse=False))

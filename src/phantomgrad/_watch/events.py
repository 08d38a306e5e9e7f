"""What a rule is told. In a plain step the order is

    BeforeBackward, AfterBackward, BeforeStep, AfterStep, StepEnded

and `Closed` ends the run. Rules may also handle the events in `_torch/loop_events.py`.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from phantomgrad._frames import Trace
from phantomgrad._report.model import Location, Report
from phantomgrad._tape.model import Tape
from phantomgrad._torch.dispatch import Op, OpInfo
from phantomgrad._torch.loop_events import BackwardCall
from phantomgrad._watch.graph import Graph, GraphLayout
from phantomgrad._watch.loss_terms import ReducedTerm
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter
from phantomgrad._watch.sites import CallSite
from phantomgrad._watch.snapshots import Change, Snapshot


@dataclass(eq=False, kw_only=True)
class BackwardPass:
    """One `backward` or `autograd.grad`, as it is remembered. It holds no part of the graph."""

    serial: int
    step: int
    place: int
    """How many passes came before it in its step."""
    site: CallSite
    layout: GraphLayout
    reaches: Mapping[TrackedParameter, int]
    """What it gives a gradient to, with numbers that say in which order forward used them."""
    accumulates: bool
    """False for `autograd.grad`, which returns its gradients."""
    scale: Snapshot | None = None
    """The GradScaler's factor on its loss."""
    terms: Sequence[ReducedTerm] = ()
    """The addends of its loss, in an inspected step."""
    audit: Report | None = None
    """What the one-step rules found, if it was recorded. If the audit gave up, the reason why."""
    is_audited: bool = False
    """Whether its audit ran to the end."""
    applied_to: Collection[TrackedParameter] | None = None
    """Once a step has applied it: the parameters that the step moved."""
    is_read: bool = False
    """Whether the user's code looked at its gradient, in an inspected step."""
    is_reducing: bool = False
    """Whether collectives ran inside it, in an inspected step."""

    @property
    def location(self) -> Location:
        return self.site.location

    @property
    def main_term(self) -> ReducedTerm | None:
        """The addend of its loss with the largest coefficient."""
        return max(self.terms, key=lambda term: term.coefficient) if self.terms else None


@dataclass(frozen=True)
class Unscaling:
    """A GradScaler's division of an optimizer's gradients."""

    site: CallSite
    scale: Snapshot | None
    serial: int
    """Passes with a lower serial number came before it."""


@dataclass(frozen=True, kw_only=True)
class Edit:
    """What one line did to weights or to gradients."""

    site: CallSite | None
    """None if it went around the `Parameter`, in a step that was not recorded."""
    changes: dict[TrackedParameter, Change] = field(default_factory=dict)
    across_ranks: bool = False
    """Whether collectives ran among the edits."""
    is_early: bool = False
    """Whether a later backward pass added to the result."""
    scale: Snapshot | None = None
    """The GradScaler's factor, if the gradients still carried it."""
    sources: int = 0
    """How many gradients the user's code had set aside. The changes are then from their sum."""
    in_stages: bool = False
    """Whether the line has been seen to write the same weight twice."""


@dataclass(frozen=True)
class Leftover:
    """A gradient that holds something which is not this step's."""

    parameter: TrackedParameter
    norm: float
    added_to_by: BackwardPass | None = None
    left_by: BackwardPass | None = None
    """Another optimizer's loss. None if this optimizer has applied it before."""


@dataclass(frozen=True)
class Discard:
    """Backward passes that were cleared everywhere before any step had applied them."""

    site: CallSite | None
    passes: list[BackwardPass]


@dataclass(kw_only=True)
class Inspection:
    """All that became of an optimizer's gradients and weights since its last step."""

    weights: dict[TrackedParameter, Snapshot | None] = field(default_factory=dict)
    gradients: dict[TrackedParameter, Snapshot | None] = field(default_factory=dict)
    """These and `weights` are what the optimizer is given."""
    accounted: set[TrackedParameter] = field(default_factory=set)
    """The gradients that are the sum of what backward delivered, but for what is listed here."""
    gradient_edits: list[Edit] = field(default_factory=list)
    optimizer_edits: list[Edit] = field(default_factory=list)
    """Those that were made by the methods of an optimizer, or of a wrapper around one."""
    leftovers: list[Leftover] = field(default_factory=list)
    discards: list[Discard] = field(default_factory=list)
    assigned: dict[TrackedParameter, CallSite | None] = field(default_factory=dict)
    """The gradients that were put into `.grad` by hand, and match no backward pass."""
    zeroed_at: CallSite | None = None
    """Where a gradient was last seen to be cleared in place."""
    followed: set[TrackedParameter] = field(default_factory=set)
    """The weights that are as the last step left them, but for `weight_edits`."""
    weight_edits: list[Edit] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class OptimizerStep:
    """One optimizer's turn. It holds the optimizer, so do not keep it."""

    optimizer: Optimizer
    tracked: TrackedOptimizer
    site: CallSite
    applied: list[BackwardPass] = field(default_factory=list)
    """The passes whose gradients it is given, in their order."""
    unscalings: list[Unscaling] = field(default_factory=list)
    found_inf: Snapshot | None = None
    """Not 0 if a GradScaler has told this fused optimizer to skip the step."""
    inspection: Inspection | None = None
    """None in a quiet step, in which a rule must make the host wait for nothing."""
    is_skimmed: bool = False
    """Whether it is quiet, like the last one, and so short that no rule should look at each tensor.
    At least every 16th step is not."""
    evaluations: int = 0
    """How often its closure has been called."""

    @property
    def location(self) -> Location:
        return self.site.location

    @property
    def parameters(self) -> Mapping[TrackedParameter, int]:
        return self.tracked.parameters

    def group_of(self, parameter: TrackedParameter) -> Mapping[str, Any]:
        return self.optimizer.param_groups[self.parameters[parameter]]


@dataclass(frozen=True)
class RecordedForward:
    """The forward pass of an audited backward pass. Do not keep it."""

    tape: Callable[[], Tape | None]
    """None if the recording has failed."""
    first_reads: Mapping[int, Trace]
    """Where it first read each `Parameter`, frozen or not, by `id`."""


@dataclass(frozen=True)
class BeforeBackward:
    """A pass is about to run."""

    backward: BackwardPass
    call: BackwardCall
    graph: Graph
    forward: RecordedForward | None
    """None unless it is being audited."""
    hooks: contextlib.ExitStack
    """Closed when the pass has run. Register the removal of any hook with it."""

    @property
    def is_recorded(self) -> bool:
        return self.forward is not None


@dataclass(frozen=True)
class AfterBackward:
    """A pass has run, and its audit if it had one."""

    backward: BackwardPass
    graph: Graph
    returned: Mapping[TrackedParameter, Tensor]
    """What `autograd.grad` has given back, in an inspected step."""


@dataclass(frozen=True)
class BeforeStep:
    """An optimizer is about to apply its gradients. With a closure: after each call of that."""

    step: OptimizerStep


@dataclass(frozen=True)
class AfterStep:
    """An optimizer has moved its weights."""

    step: OptimizerStep


@dataclass(frozen=True)
class BeforeInspectedStep:
    """Follows `BeforeStep` where values were compared. Quiet steps pay nothing for its handlers."""

    step: OptimizerStep
    found: Inspection


@dataclass(frozen=True)
class AfterInspectedStep:
    """Follows `AfterStep` in the same way."""

    step: OptimizerStep
    found: Inspection


@dataclass(frozen=True)
class StepSkipped:
    """A GradScaler has found an overflow, and has not called the optimizer."""

    step: OptimizerStep


@dataclass(frozen=True)
class AuditApplied:
    """An audit that ran to its end is known to be about the parameters `moved`, by name."""

    backward: BackwardPass
    report: Report
    moved: Mapping[str, TrackedParameter]


@dataclass(frozen=True)
class EditSpotted:
    """In a quiet step, a routine line has changed a sample of a gradient. It may be told late."""

    edit: Edit
    step: int


@dataclass(frozen=True)
class WeightAccessed:
    """A line is about to write to a trained weight, or to take an alias of it."""

    is_saving: bool
    """Whether that is for a `state_dict`."""


@dataclass(frozen=True)
class StepEnded:
    """Each optimizer has had its turn or, in a loop without one, a backward pass has run."""

    was_recorded: bool
    is_by_hand: bool = False


@dataclass
class StepPlanned:
    """The scheduler has decided on the coming step. Ranks that must agree may overrule it."""

    step: int
    is_audited: bool


@dataclass(slots=True)
class Operation:
    """An operation has run in a traced step, outside backward. Keep none of its tensors."""

    op: Op
    info: OpInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass(frozen=True)
class TensorRead:
    """In a traced step, a tensor's values have left torch."""

    tensor: Tensor


@dataclass(frozen=True)
class TraceEnded:
    """The forward pass of a step that is not traced has begun, after one that was."""


@dataclass(frozen=True)
class Closed:
    """The watch has ended."""

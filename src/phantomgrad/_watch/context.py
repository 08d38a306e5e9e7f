"""What every part of the watcher shares."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Affected, Finding, Location
from phantomgrad._watch import names
from phantomgrad._watch.ledger import Ledger
from phantomgrad._watch.trails import Scrutiny
from phantomgrad._watch.weights import Mover, Weight, Weights


@dataclass(frozen=True)
class Step:
    """One optimizer's step, while it is under way."""

    optimizer: Optimizer
    mover: Mover
    groups: Mapping[Weight, Mapping[str, Any]]
    trace: Trace

    @property
    def location(self) -> Location:
        return locate(self.trace)

    @property
    def by_torch(self) -> bool:
        """Whether the optimizer is one of torch's own."""
        return type(self.optimizer).__module__.startswith("torch.optim.")


@dataclass(eq=False)
class Context:
    """The weights, the findings, and how closely this step is looked at."""

    ledger: Ledger
    weights: Weights = field(default_factory=Weights)
    scrutiny: Scrutiny = field(default_factory=Scrutiny)
    origins: "weakref.WeakKeyDictionary[Weight, Trace]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """Where the last recorded forward pass first used each weight."""
    wishes: set[str] = field(default_factory=set)
    """Reasons to audit the next step."""
    edited: dict[str, Location] = field(default_factory=dict)
    """Where "weights" and "gradients" were last edited."""
    are_gradients_rescaled: bool = False
    """Whether the user's own code has been seen to divide gradients by something."""
    are_weights_combined: bool = False
    """Whether ranks have been seen to average or broadcast their weights between steps."""

    def affected(self, weight: Weight, norm: float | None = None) -> Affected:
        """A weight as a finding lists it, by name."""
        if weight.name is None:
            names.assign(self.weights)
        return weight.affected(norm)

    def listed(self, weights: Iterable[Weight]) -> list[Affected]:
        return [self.affected(weight) for weight in sorted(weights, key=lambda w: w.order)]

    def report_unlocated(self, finding: Finding) -> None:
        """Hold back an edit whose line is unknown, and record the next step to find the line."""
        if finding.severity == "note":
            return
        self.ledger.suspect(("unlocated", finding.rule), finding)
        if not self.ledger.covers(finding.params, {finding.rule}):
            self.wishes.add("line")

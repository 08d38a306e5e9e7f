"""Weights that were tied have come apart, and are trained apart.

## What it detects

A module holds one parameter under several names, as a language model does its embedding and its
head. `to_empty`, a move to or from the meta device, or `load_state_dict(assign=True)` then puts a
parameter of its own under each name, and they are still apart when an optimizer first steps.

## Why it matters

Each copy gets only its own share of the tied weight's gradient. The loss still falls, but the
model is another one, and whoever loads the checkpoint into the tied model loses one of the copies.

## Example

```python
import torch

with torch.device("meta"):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
model[1].weight = model[0].weight
model.load_state_dict(dict.fromkeys(model.state_dict(), torch.randn(9, 4)), assign=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for tokens in torch.randint(9, (5, 8)):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
    optimizer.step()
```

## Fix

Tie them again afterwards, before the optimizer is built.

```python
import torch

with torch.device("meta"):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
model.load_state_dict(dict.fromkeys(model.state_dict(), torch.randn(9, 4)), assign=True)
model[1].weight = model[0].weight
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for tokens in torch.randint(9, (5, 8)):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
    optimizer.step()
```
"""

from weakref import WeakKeyDictionary

from torch.nn import Module

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import some
from phantomgrad._torch.loop_events import TiesBroken
from phantomgrad._watch.events import BeforeStep
from phantomgrad._watch.rule import Link, LoopRule, Run, handles


class Untied(LoopRule):
    link = Link.WEIGHTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._broken: WeakKeyDictionary[Module, list[tuple[list[str], Trace]]] = WeakKeyDictionary()

    @handles(TiesBroken)
    def note(self, event: TiesBroken) -> None:
        self._broken.setdefault(event.module, []).extend((tie, event.trace) for tie in event.ties)

    @handles(BeforeStep)
    def check(self, event: BeforeStep) -> None:
        for module, ties in list(self._broken.items()) if event.step.inspection else ():
            held = dict(module.named_parameters(remove_duplicate=False))
            for names, trace in ties:
                copies = {self.run.parameters.of(held[name]) for name in names if name in held}
                if len(copies) > 1 and not copies.isdisjoint(event.step.parameters):
                    self.run.findings.add_once(
                        Finding(
                            rule=self.name,
                            severity="warning",
                            location=locate(trace),
                            message="weights that were tied come apart here, and are trained apart",
                            label="each name gets a parameter of its own",
                            why="this replaces parameters one name at a time, and does not know "
                            "that some names shared one",
                            proof=f"{some(names, 4)} were one parameter before this line",
                            help="tie them again after this line, before the optimizer is built",
                            affected=self.run.listed(copies),
                        )
                    )

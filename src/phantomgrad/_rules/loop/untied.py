"""Weights that were tied have come apart, and are trained apart.

## What it detects

A module holds one parameter under several names, as a language model does its embedding and its
head. Then one name gets a parameter of its own, and both are trained. That happens with `to_empty`,
a move to or from the meta device, `load_state_dict(assign=True)`, an assignment to `.weight`, or a
new layer in the place of a tied one, as when a vocabulary grows.

To untie on purpose, assign a plain clone: `head.weight = nn.Parameter(head.weight.clone())`.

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

import weakref
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from phantomgrad._frames import Trace, capture, locate
from phantomgrad._report.model import Finding
from phantomgrad._report.wording import some
from phantomgrad._torch.loop_events import Registering, TiesBroken
from phantomgrad._torch.loop_nodes import storage_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import BeforeInspectedStep
from phantomgrad._watch.rule import Link, LoopRule, Run, handles

_MOST_HOLDERS = 1 << 16


class _TieEnd(NamedTuple):
    """A place for a parameter in a module."""

    owner: int
    """The module's `id`, since a module need not be hashable."""
    name: str


@dataclass
class _Tie:
    modules: dict[_TieEnd, "weakref.ref[Module]"]
    trace: Trace
    """Where it was made, or the last line that has replaced one of its ends."""

    def tensors(self) -> list[Tensor]:
        held = (_held(module(), slot.name) for slot, module in self.modules.items())
        return [tensor for tensor in held if tensor is not None]


class Untied(LoopRule):
    link = Link.WEIGHTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._holders: dict[int, tuple[weakref.ref[Module], str]] = {}
        """Where each parameter was last registered, by its `id`."""
        self._ties: dict[frozenset[_TieEnd], _Tie] = {}

    @handles(Registering)
    def note_assignment(self, event: Registering) -> None:
        module, name, new = event.module, event.name, event.value
        if isinstance(new, Module):
            if self._ties and (replaced := module._modules.get(name)) not in (None, new):
                self._follow(replaced, new, capture(event.frame))
            return
        if (old := _held(module, name)) is not None and old is not new:
            for key in [key for key in self._ties if _TieEnd(id(module), name) in key]:
                self._ties[key].trace = capture(event.frame)
                if _is_clone(old, new):
                    del self._ties[key]
        holder, its_name = self._holders.get(id(new), (lambda: None, ""))
        if (other := holder()) is not None and _held(other, its_name) is new:
            self._tie([(other, its_name), (module, name)], capture(event.frame))
        if len(self._holders) >= _MOST_HOLDERS:
            self._holders.clear()
        self._holders[id(new)] = weakref.ref(module), name

    @handles(TiesBroken)
    def note_replacement(self, event: TiesBroken) -> None:
        for names in event.ties:
            paths = [name.rpartition(".") for name in names]
            self._tie([(event.module.get_submodule(p), name) for p, _, name in paths], event.trace)

    def _tie(self, places: list[tuple[Module, str]], trace: Trace) -> None:
        modules = {_TieEnd(id(module), name): weakref.ref(module) for module, name in places}
        if len(modules) > 1:
            kept = {k: t for k, t in self._ties.items() if not k <= modules.keys() and t.tensors()}
            self._ties = kept | {frozenset(modules): _Tie(modules, trace)}

    def _follow(self, old: Module, new: Module, trace: Trace) -> None:
        """A module takes the place of another, and so its part in that one's ties."""
        heirs = dict(new.named_modules())
        moved = {id(inner): heirs[path] for path, inner in old.named_modules() if path in heirs}
        for key in [key for key in self._ties if any(slot.owner in moved for slot in key)]:
            ends = self._ties.pop(key).modules.items()
            places = [(moved.get(slot.owner, module()), slot.name) for slot, module in ends]
            self._tie([(module, name) for module, name in places if module is not None], trace)

    @handles(BeforeInspectedStep)
    def check(self, event: BeforeInspectedStep) -> None:
        step = event.step
        for tie in self._ties.values():
            copies = {
                parameter
                for tensor in tie.tensors()
                if (parameter := self.run.parameters.find(id(tensor)))
                and any(parameter in done.reaches for done in step.applied)
            }
            # A head of another shape is there for another task.
            if len(copies) > 1 and len({parameter.shape for parameter in copies}) == 1:
                affected = self.run.listed(copies)
                self.run.findings.add_once(
                    Finding(
                        rule=self.name,
                        severity="warning",
                        location=locate(tie.trace),
                        message="weights that were tied have come apart, and are trained apart",
                        label="the tie does not last beyond this",
                        why="a tie is one parameter under several names, and replacing the "
                        "parameter under one name leaves the others as they are",
                        proof=f"{some([a.name for a in affected], 4)} were one parameter",
                        help="tie them again just before the optimizer is built",
                        affected=affected,
                    )
                )


def _held(module: Module | None, name: str) -> Tensor | None:
    return None if module is None else module._parameters.get(name)


def _is_clone(old: Tensor, new: Tensor) -> bool:
    """Whether `new` differs only in being separate, so that to untie is all that it is for."""
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return False
    before, after = snapshots.take(old), snapshots.take(new)
    return bool(before and after and before.equals(after)) and storage_of(old) != storage_of(new)

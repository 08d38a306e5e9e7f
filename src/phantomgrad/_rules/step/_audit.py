"""What the one-step rules share: the step under examination, and how a gap becomes a finding."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from phantomgrad._frames import Trace, locate, user_sites
from phantomgrad._report.model import Affected, Finding, Location, Unchecked
from phantomgrad._report.wording import number
from phantomgrad._rules.step._affected import describe
from phantomgrad._tape import reverse
from phantomgrad._tape.model import Backward, Entry, Seeds, Tape, Value
from phantomgrad._tape.numerics import dot, epsilon, finite, joint_norm, norm, rms, single
from phantomgrad._tape.reverse import Visit

Effect = dict[str, Tensor]
"""A gradient, or a part of one, by parameter name."""

_FITTED = 1e-3
"""A loss below this has been fitted, and is no measure of what is large."""


@dataclass(frozen=True, eq=False)
class Audit:
    """One forward and backward pass, and the parameters to judge it on."""

    tape: Tape
    backward: Backward
    parameters: Mapping[str, Tensor]
    scaled: bool = False
    """A loss scaler will skip this step if a gradient overflows."""

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """Each parameter's first name, by its `id`."""
        return {id(tensor): name for name, tensor in reversed(list(self.parameters.items()))}

    @functools.cached_property
    def serials(self) -> dict[int, int]:
        return {id(tensor): serial for serial, tensor in enumerate(self.parameters.values())}

    @functools.cached_property
    def gradient(self) -> Effect:
        """What backward really gave."""
        grads = self.backward.gradients
        return {name: grads[key] for key, name in self.names.items() if key in grads}

    @functools.cached_property
    def loss(self) -> float:
        return sum(dot(seed, value.data) for value, seed in self.tape.roots)

    @functools.cached_property
    def weight(self) -> float:
        """The size of the gradient that backward starts from: 1, unless it was given one."""
        return max(norm(seed) for _, seed in self.tape.roots)

    @functools.cached_property
    def scale(self) -> float:
        """A natural size for changes of the loss, also where its value happens to be 0."""
        reach = {v.leaf: v for e in self.entries for v in e.call.inputs if v.leaf is not None}
        slopes = [
            norm(finite(grad)) * max(rms(value.data), 0.02)
            for value in reach.values()
            if (grad := self.backward.gradients.get(id(value.leaf))) is not None
        ]
        return max(abs(self.loss), math.hypot(*slopes), 1e-300)

    @property
    def loss_size(self) -> float:
        """What counts as large beside the loss: `scale`, unless the loss has been fitted."""
        return max(self.scale, _FITTED * self.weight)

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """The entries that the loss depends on."""
        return self.tape.upstream(value for value, _ in self.tape.roots)

    def by_name(self, gradients: Mapping[Value, Tensor]) -> Effect:
        effect: Effect = {}
        for value, grad in gradients.items():
            if (name := self.names.get(id(value.leaf))) is not None:
                effect[name] = single(effect[name]) + single(grad) if name in effect else grad
        return effect

    def effect(self, seeds: Seeds) -> Effect:
        """The part of each parameter's true gradient that comes through these seeds."""
        reached = self.by_name(reverse.pull_back(self.tape, seeds))
        return {name: part for name, grad in reached.items() if (part := finite(grad)).any()}

    def net_effect(self, net: Seeds, gross: Seeds) -> Effect:
        """`effect(net)` without what is only the rounding error of parts that cancel.

        `gross` is the same gradient with its parts given random signs, so that they do not.
        """
        effect = self.effect(net)
        uncancelled = self.effect(gross) if effect else {}
        floor = cancellation(tensor for value, grad in net for tensor in (value.data, grad))
        return {
            name: part
            for name, part in effect.items()
            if name not in uncancelled or norm(part) > floor * norm(uncancelled[name])
        }

    def upstream_names(self, values: Iterable[Value]) -> set[str]:
        values = list(values)
        values += [value for entry in self.tape.upstream(values) for value in entry.call.inputs]
        return {name for value in values if (name := self.names.get(id(value.leaf)))}

    def affected(self, missing: Effect) -> tuple[Affected, ...]:
        """Describe a gap, given as the true gradient less the applied one. Largest first."""
        parts = []
        for name, gap in missing.items():
            applied = finite(self.gradient[name]) if name in self.gradient else torch.zeros(())
            whole = max(norm(applied), norm(applied.to(gap.device) + gap))
            parts.append(describe(name, gap, whole))
        return tuple(sorted(parts, key=lambda part: -(part.norm or 0)))

    def proof(self, missing: Effect) -> tuple[str, dict[str, float]]:
        """The slope of the loss along a gap, as backward has it and as it is."""
        size = joint_norm(missing.values())
        along = [
            dot(finite(self.gradient[n]), gap) for n, gap in missing.items() if n in self.gradient
        ]
        claimed = sum(along) / size
        true = claimed + size if abs(claimed + size) > 1e-5 * size else 0.0
        sign = -1 if claimed < 0 else 1
        claimed, true = sign * claimed + 0.0, sign * true + 0.0
        sentence = (
            f"the loss is {number(self.loss)}; along the gap, whose norm is {number(size)}, "
            f"backward gives a slope of {number(claimed)}, but the true slope is {number(true)}"
        )
        return sentence, {"loss": self.loss, "gap": size, "claimed_slope": claimed, "slope": true}


def cancellation(tensors: Iterable[Tensor]) -> float:
    """The share of a sum of gradients in these dtypes that may remain where they cancel."""
    return max(1e-4, 4 * epsilon(tensors))


class Check(Protocol):
    """A rule at work on one step: it sees each visit of the reverse pass, and then concludes."""

    def visit(self, visit: Visit) -> None: ...

    def conclude(self) -> Iterator[Finding | Unchecked]: ...


@dataclass
class Cause:
    """Gaps that one source line makes, however many layers repeat it."""

    location: Location
    net: list[tuple[Value, Tensor]] = field(default_factory=list)
    gross: list[tuple[Value, Tensor]] = field(default_factory=list)


def line_of(trace: Trace) -> tuple[str | None, int | None]:
    """What makes two events one cause."""
    location = locate(user_sites(trace)[:1])
    return location.file, location.line


def negated(seeds: Seeds) -> list[tuple[Value, Tensor]]:
    return [(value, -grad) for value, grad in seeds]


def totals(seeds: Seeds) -> dict[Value, Tensor]:
    summed: dict[Value, Tensor] = {}
    for value, grad in seeds:
        summed[value] = single(summed[value]) + single(grad) if value in summed else grad
    return summed

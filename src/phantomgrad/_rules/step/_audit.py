"""What the one-step rules share: the step under examination, and how a gap becomes a finding."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from phantomgrad._frames import Trace, locate, user_sites
from phantomgrad._report.model import Affected, Location
from phantomgrad._report.wording import number, percent
from phantomgrad._rules.step._affected import describe
from phantomgrad._tape import operators, reverse, tolerances
from phantomgrad._tape.cache import Cache
from phantomgrad._tape.exchanges import exchanged
from phantomgrad._tape.model import Backward, Entry, Hazard, Seeds, Tape, Value
from phantomgrad._tape.nudge import LEAST_RMS
from phantomgrad._tape.numerics import (
    Typed,
    dot,
    epsilon,
    finite,
    inner,
    joint_norm,
    norm,
    norms,
    rms,
    single,
    unwiden,
)
from phantomgrad._tape.reverse import Visit
from phantomgrad._tape.screen import Screen
from phantomgrad._torch import device

Effect = dict[str, Tensor]
"""A gradient, or a part of one, by parameter name."""


@dataclass(frozen=True, eq=False)
class Audit:
    """One forward and backward pass, and the parameters to judge it on."""

    tape: Tape
    cache: Cache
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
    def gradient_norms(self) -> dict[int, float]:
        """Of each leaf's real gradient, by the leaf's `id`. NaN and infinity show in them."""
        grads = self.backward.gradients
        return dict(zip(grads, norms(list(grads.values())), strict=True))

    def finite_norm(self, key: int) -> float:
        """The same for one leaf, without the elements that are NaN or infinite."""
        size = self.gradient_norms[key]
        return size if math.isfinite(size) else norm(finite(self.backward.gradients[key]))

    @functools.cached_property
    def typical(self) -> float:
        """The RMS of the real gradient over all parameters."""
        keys = self.names.keys() & self.backward.gradients.keys()
        count = sum(grad.numel() for grad in self.gradient.values())
        return math.hypot(*map(self.finite_norm, keys)) / math.sqrt(max(count, 1))

    @functools.cached_property
    def hazards(self) -> list[Hazard]:
        """Those that did happen, whether or not they did harm."""
        hazards = [*self.tape.hazards, *self.backward.hazards]
        changes = iter(device.read([h.change for h in hazards if h.change is not None]))
        return [hazard for hazard in hazards if hazard.change is None or next(changes)]

    @functools.cached_property
    def loss(self) -> float:
        return sum(device.read([inner(seed, value.data) for value, seed in self.tape.roots]))

    @functools.cached_property
    def weight(self) -> float:
        """The size of the gradient that backward starts from: 1, unless it was given one."""
        return max(norms([seed for _, seed in self.tape.roots]))

    @functools.cached_property
    def scale(self) -> float:
        """A natural size for changes of the loss, also where its value happens to be 0."""
        reach = {id(v.leaf): v for e in self.entries for v in e.call.inputs if v.leaf is not None}
        keys = [key for key in reach if key in self.backward.gradients]
        slopes = [
            self.finite_norm(key) * max(LEAST_RMS, size / math.sqrt(max(reach[key].numel, 1)))
            for key, size in zip(keys, norms([reach[key].data for key in keys]), strict=True)
        ]
        return max(abs(self.loss), math.hypot(*slopes), 1e-300)

    @functools.cached_property
    def loss_size(self) -> float:
        """What counts as large beside the loss: `scale`, unless the loss has been fitted."""
        return max(self.scale, tolerances.FITTED_LOSS * self.weight)

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """The entries that the loss depends on."""
        return self.tape.upstream(value for value, _ in self.tape.roots)

    @functools.cached_property
    def eps(self) -> float:
        return coarsest(self.entries)

    def by_name(self, gradients: Mapping[Value, Tensor]) -> Effect:
        effect: Effect = {}
        for value, grad in gradients.items():
            if (name := self.names.get(id(value.leaf))) is not None:
                grad = unwiden(grad, value.device)
                effect[name] = single(effect[name]) + single(grad) if name in effect else grad
        return effect

    def effect(self, seeds: Seeds) -> Effect:
        """The part of each parameter's true gradient that comes through these seeds."""
        return self._reached(reverse.pull_back(self.tape, seeds))

    def delivered(self, seeds: Seeds) -> Effect:
        """What autograd makes of these seeds.

        Behind a straight-through estimator the true gradient is 0, so a fault after one has no
        `effect`. It still changes what is trained.
        """
        return self._reached(reverse.pull_back(self.tape, seeds, back=reverse.delivering_back))

    def _reached(self, gradients: Mapping[Value, Tensor]) -> Effect:
        reached = self.by_name(gradients)
        for name, grad in reached.items():
            reached[name] = finite(grad)
        touched = device.read([part.any() for part in reached.values()])
        return dict(itertools.compress(reached.items(), touched))

    def net_effect(self, net: Seeds, gross: Seeds, *, delivered: bool = False) -> Effect:
        """`effect(net)` without what is only the rounding error of parts that cancel.

        `gross` is the same gradient with its parts given random signs, so that they do not.
        """
        measure = self.delivered if delivered else self.effect
        effect = measure(net)
        uncancelled = measure(gross) if effect else {}
        floor = cancellation(tensor for value, grad in net for tensor in (value, grad))
        return {
            name: part
            for name, part in effect.items()
            if name not in uncancelled or norm(part) > floor * norm(uncancelled[name])
        }

    def changes_little(self, missing: Effect, share: float) -> bool:
        """Whether a gap is within this share of each element of the gradient.

        An element that chance has brought near 0 is judged by the others. One at 0 is not.
        """
        for name, gap in missing.items():
            if name not in self.gradient:
                return False
            size = finite(self.gradient[name]).abs()
            if bool((gap.abs() > share * size.clamp(min=rms(size)) * (size > 0)).any()):
                return False
        return True

    def is_received(self, value: Value) -> bool:
        """Whether a value that autograd does not know was computed from a collective's result."""
        while value.maker >= 0 and not value.tracked:
            if (call := self.tape.entries[value.maker].call).op is exchanged:
                return True
            value = max(call.inputs, key=lambda source: source.maker)
        return False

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
            part = describe(name, gap, whole)
            parts.append(replace(part, share=None) if self.backward.unkept else part)
        return tuple(sorted(parts, key=lambda part: -(part.norm or 0)))

    def proof(self, missing: Effect) -> tuple[str, dict[str, float]]:
        """How wrong the gradient is, in words and as evidence.

        The two slopes are the loss's along the error: as backward has it, and as it is.
        """
        size = joint_norm(missing.values())
        evidence = {"loss": self.loss, "gap": size}
        if self.backward.unkept:
            return f"the error in these parameters' gradient has a norm of {number(size)}", evidence
        given = [name for name in missing if name in self.gradient]
        claimed = sum(dot(finite(self.gradient[name]), missing[name]) for name in given) / size
        true = claimed + size if abs(claimed + size) > 1e-5 * size else 0.0
        sign = -1 if claimed < 0 else 1
        evidence |= {"claimed_slope": sign * claimed + 0.0, "slope": sign * true + 0.0}
        applied = math.hypot(*(self.finite_norm(id(self.parameters[name])) for name in given))
        right = joint_norm(
            finite(self.gradient[name]) + gap if name in given else gap
            for name, gap in missing.items()
        )
        return _how_wrong(size, applied, right), evidence


def _how_wrong(error: float, applied: float, true: float) -> str:
    """From the norms of the gradient's error, of the gradient, and of what it should be."""
    if true <= 1e-5 * error:
        return f"these parameters should get no gradient, and get one of norm {number(error)}"
    if not applied:
        return f"these parameters get no gradient, and should get one of norm {number(error)}"
    share = percent(error / true) if error < 10 * true else f"{number(error / true)} times its size"
    return (
        f"these parameters' gradient is off by {share}: the error has a norm of {number(error)}, "
        f"and the true gradient of {number(true)}"
    )


def coarsest(entries: Sequence[Entry]) -> float:
    """The relative spacing of the least precise arithmetic in these entries."""
    kinds = {(entry.call.name, entry.results[0].device) for entry in entries}
    has_tf32 = any(
        device.uses_tf32(where, convolution=name in operators.CONVOLUTIONS)
        for name, where in kinds
        if name in operators.CONVOLUTIONS or name in operators.PRODUCTS
    )
    eps = epsilon(entry.results[0] for entry in entries)
    return max(eps, torch.finfo(torch.float16).eps) if has_tf32 and eps > 2.0**-52 else eps


def cancellation(tensors: Iterable[Typed]) -> float:
    return tolerances.cancellation(epsilon(tensors))


class Check(Protocol):
    """A rule at work on one step's reverse pass."""

    def screen(self, visit: Visit) -> Sequence[Screen] | bool:
        """Whether to examine a visit: at once, not at all, or later if one of these screens fails.

        This sees every entry, so it must be quick and must not wait for the device.
        """
        ...

    def examine(self, visit: Visit) -> None: ...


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

"""The loss depends on a weight by a path that backward does not follow.

## What it detects

A value that was computed from the weights leaves the graph and still reaches the loss: through
`detach`, `.data`, `no_grad`, `.item()`, `.tolist()`, NumPy or `torch.tensor`, or because a tensor
was changed behind autograd's back. There is no finding if the missing parts of the gradient cancel,
as for the detached maximum in log-sum-exp. If they nearly cancel, and change no element of any
gradient by 1%, as for a solver's choice of step size, it is a note.

## Why it matters

The logged loss moves with that path and the gradient does not. A penalty may be reported and
never trained, and `u - u.detach()` is a term of value 0 with any gradient at all. Many methods do
this on purpose, such as straight-through estimators, policy gradients and detached targets. They
are named as techniques that you can allow.

## Example

```python
def loss_fn():
    penalty = torch.tensor([p.square().sum() for p in model.parameters()]).sum()
    return F.mse_loss(model(x), y) + 0.1 * penalty
```

## Fix

Keep the path in the graph.

```python
def loss_fn():
    penalty = torch.stack([p.square().sum() for p in model.parameters()]).sum()
    return F.mse_loss(model(x), y) + 0.1 * penalty
```
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from phantomgrad import _techniques
from phantomgrad._frames import Trace
from phantomgrad._report.model import Affected, Finding
from phantomgrad._rules.step import _detached, _pass_through, recompute
from phantomgrad._rules.step._audit import Audit, Cause, Effect, cancellation, negated, totals
from phantomgrad._rules.step._break_site import BreakSites, is_power_iteration
from phantomgrad._rules.step._surroundings import Join, Surroundings
from phantomgrad._tape import errors, reverse, synthetic, tolerances
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import finite, joint_norm, norm, same, scramble, widen
from phantomgrad._tape.reverse import Visit

_USES = 4  # a loop repeats one use, and a few of its turns show what that is
_NEGLIGIBLE = 1e-13  # of the loss: below what double precision can tell from rounding


@dataclass(kw_only=True)
class _Break(Cause):
    entries: dict[Entry, None] = dataclasses.field(default_factory=dict)
    """The entries at which tracked values leave the graph."""
    measured: bool = True
    technique: _techniques.Technique | None = None

    @property
    def active(self) -> list[Entry]:
        """Some of torch's functions clamp a value out of autograd's sight, and change nothing."""
        return [entry for entry in self.entries if not _is_idle_overwrite(entry)]


class StopGradient:
    def __init__(self, audit: Audit) -> None:
        self._audit, self._sites = audit, BreakSites(audit.tape)
        # The loss itself may be past a break, and have a graph only from some new leaf.
        self._net = [(v, seed) for v, seed in audit.tape.roots if v.live and not v.tracked]
        self._gross = [(value, scramble(seed, 0)) for value, seed in self._net]
        self._joins: list[Join] = []
        """Where each detached value meets tracked ones again."""
        self._around = Surroundings(audit)
        self._breaks: dict[object, _Break] = {}

    def screen(self, visit: Visit) -> bool:
        call = visit.entry.call
        if call.op is synthetic.bypass:  # A write by a collective is judged across ranks.
            return not self._audit.is_received(call.inputs[0])
        return bool(visit.breaks)

    def examine(self, visit: Visit) -> None:
        entry = visit.entry
        if entry.call.op is synthetic.bypass and not visit.inner:
            self._bypass(entry, visit)
        elif visit.breaks:
            self._net += visit.breaks
            self._joins += [Join(entry, value) for value, _ in visit.breaks]
            if entry.custom is not None or visit.inner:
                self._gross += [
                    (value, scramble(grad, entry.index)) for value, grad in visit.breaks
                ]
            else:
                mixed = [a if a is None else scramble(a, entry.index) for a in visit.adjoints]
                self._gross += [p for p in reverse.try_step_back(entry, mixed) if not p[0].tracked]

    def _bypass(self, entry: Entry, visit: Visit) -> None:
        actual, (_, grad) = entry.call.inputs[0], visit.grads[0]
        cause = self._cause(entry)
        gap = [*negated(visit.grads), *([(actual, grad)] if actual.live else [])]
        cause.net += gap
        cause.gross += [(value, scramble(part, seed)) for seed, (value, part) in enumerate(gap)]

    def conclude(self) -> Iterator[Finding]:
        exits = list(self._exits(self._net))
        self._sites.group(entry for entry, _, _ in exits)
        for entry, seeds, guessed in exits:
            cause = self._cause(entry)
            cause.net += seeds
            cause.measured &= not guessed
        for entry, seeds, _ in self._exits(self._gross):
            self._cause(entry).gross += seeds
        self._drop_cancelled_values()
        effects = [(c, self._effect(c)) for c in self._breaks.values() if c.net]
        effects = [(cause, effect) for cause, effect in effects if effect]
        effects = [(cause, effect) for cause, effect in effects if self._is_real(cause)]
        if len(effects) > 1 and self._cancel_together(effects):
            return
        for cause, effect in effects:
            cause.technique = self._technique(cause, effect)
        for cause, effect in self._one_for_each_estimator(effects):
            yield self._finding(cause, effect)

    def _one_for_each_estimator(
        self, effects: list[tuple[_Break, Effect]]
    ) -> list[tuple[_Break, Effect]]:
        """A quantiser may detach on several lines of one formula. The last one stands for all."""
        kept, estimators = [], dict[Entry, Effect]()
        for cause, effect in sorted(
            effects, key=lambda pair: -max(e.index for e in pair[0].entries)
        ):
            joins = [join.entry for join in self._uses(cause)] if cause.technique else []
            later = (entry for join in joins for entry in self._around.before_next_layer(join))
            if total := next((estimators[entry] for entry in later if entry in estimators), None):
                total |= {name: total.get(name, 0) + part for name, part in effect.items()}
                continue
            kept.append((cause, effect))
            if cause.technique is _techniques.Technique.STRAIGHT_THROUGH:
                estimators |= dict.fromkeys(joins, effect)
        return kept

    def _effect(self, cause: _Break) -> Effect:
        if not cause.measured and _detached.restores_its_value(self._uses(cause)):
            return {}
        effect = self._audit.net_effect(cause.net, cause.gross)
        if not effect and any(join.vanishes for join in self._uses(cause)):
            return self._audit.net_effect(cause.net, cause.gross, delivered=True)
        return effect

    def _uses(self, cause: _Break) -> list[Join]:
        """The joins that a cause's values reach: the first few of each call stack."""
        seen: Counter[Trace] = Counter()
        uses = []
        for join in self._joins:
            if (
                seen[join.entry.trace] < _USES
                and self._exits_of(join.detached) & cause.entries.keys()
            ):
                seen[join.entry.trace] += 1
                uses.append(join)
        return uses

    @functools.cached_property
    def _exits_of(self) -> Callable[[Value], set[Entry]]:
        return functools.cache(self._around.exits)

    def _technique(self, cause: _Break, effect: Effect) -> _techniques.Technique | None:
        overwrites = [entry for entry in cause.active if entry.call.op is synthetic.bypass]
        with errors.tolerated():  # a name is never worth the finding
            if not overwrites:
                are_trained = effect.keys() <= self._audit.gradient.keys()
                return _detached.technique(self._around, self._uses(cause), are_trained=are_trained)
            names = {
                _pass_through.of_overwrite(self._around, entry) for entry in overwrites[:_USES]
            }
            return names.pop() if len(names) == 1 else None
        return None

    def _is_harmless(self, cause: _Break, effect: Effect) -> bool:
        """Whether a gap is what little is left of parts that cancel, and moves no weight.

        A faint phantom is small too, but it has no parts that cancel.
        """
        audit = self._audit
        if not (cause.measured and audit.changes_little(effect, tolerances.NO_EFFECT)):
            return False
        gross = joint_norm(audit.effect(cause.gross).values())
        return joint_norm(effect.values()) < tolerances.NEARLY_CANCELLED * gross

    def _cause(self, entry: Entry) -> _Break:
        site = self._sites.of(entry)
        # In `critic(fake.detach())`, spectral norm is on the same line as the detach.
        key = (site.location.file, site.location.line, is_power_iteration(entry))
        cause = self._breaks.setdefault(key, _Break(site.location))
        cause.entries[entry] = None
        return cause

    def _exits(self, seeds: Seeds) -> Iterator[tuple[Entry, Seeds, bool]]:
        """Follow gradients back through detached values to where those left the graph."""
        flow = reverse.GradientQueue(self._audit.tape, seeds)
        guessed: set[Value] = set()
        for entry, adjoints in flow:
            grads = reverse.try_step_back(entry, adjoints)
            guess = entry.call.op in synthetic.GUESSED or not guessed.isdisjoint(entry.results)
            if guess:
                guessed.update(value for value, _ in grads)
            flow.send([pair for pair in grads if not pair[0].tracked])
            if tracked := [pair for pair in grads if pair[0].tracked]:
                yield entry, tracked, guess

    def _drop_cancelled_values(self) -> None:
        """Forget values whose gaps cancel on the spot, also across lines."""
        causes = self._breaks.values()
        net = [pair for cause in causes for pair in cause.net]
        gross = totals([pair for cause in causes for pair in cause.gross])
        floor = cancellation(grad for _, grad in net + self._net)
        cancelled = {
            value
            for value, grad in totals(net).items()
            if value in gross and norm(finite(grad)) <= floor * norm(finite(gross[value]))
        }
        for cause in causes:
            cause.net = [pair for pair in cause.net if pair[0] not in cancelled]

    def _is_real(self, cause: _Break) -> bool:
        """Whether a gap that rounding error could explain is still there in double precision."""
        audit = self._audit
        if not cause.measured or any(e.call.op is synthetic.bypass for e in cause.entries):
            return True
        seeds = [grad for _, grad in cause.net]
        unit = max(abs(audit.loss), audit.weight)
        size = sum(norm(finite(grad), 1) for grad in seeds)
        spread = any(join.entry.results[0].numel > join.detached.numel for join in self._joins)
        if size > 64 * audit.eps * unit or not (spread or len(self._joins) > 1):
            return True
        found: list[tuple[Value, Tensor]] = []

        def back(entry: Entry, adjoints: reverse.Adjoints) -> Seeds:
            grads = self._wide_back(entry, adjoints)
            if entry in cause.entries:
                found.extend(pair for pair in grads if pair[0].tracked)
            return grads

        roots = [(value, widen(seed)) for value, seed in audit.tape.roots]
        reverse.pull_back(audit.tape, roots, min(entry.index for entry in cause.entries), back)
        precise = sum(norm(finite(grad), 1) for grad in totals(found).values())
        return precise > max(0.01 * size, _NEGLIGIBLE * unit)

    @functools.cached_property
    def _wide_back(self) -> Callable[[Entry, reverse.Adjoints], Seeds]:
        return reverse.wide_back(self._audit.entries, self._audit.cache.room)

    def _cancel_together(self, effects: list[tuple[_Break, Effect]]) -> bool:
        """Whether the gaps make up for one another, as when a surrogate has the exact gradient."""
        names = {name for _, effect in effects for name in effect}
        floor = cancellation(grad for cause, _ in effects for _, grad in cause.net)
        for name in names:
            parts = [effect[name] for _, effect in effects if name in effect]
            if norm(sum(parts[1:], parts[0])) > floor * joint_norm(parts):
                return False
        return True

    def _finding(self, cause: _Break, effect: Effect) -> Finding:
        audit, entry = self._audit, next(iter(cause.active or cause.entries))
        site = self._sites.of(entry)
        if entry.checkpoint:
            return recompute.never_run(audit, cause.location, effect)
        if cause.measured:
            affected, (proof, evidence) = audit.affected(effect), audit.proof(effect)
        else:
            affected = tuple(Affected(name, tuple(part.shape)) for name, part in effect.items())
            proof, evidence = "the source shows the number being used to make part of the loss", {}
        ordinary = all(map(is_power_iteration, cause.entries)) or self._is_harmless(cause, effect)
        return Finding(
            rule="stop-gradient",
            severity="note" if ordinary else "warning",
            message="the loss depends on weights through this value, and backward stops here",
            location=cause.location,
            label="the value goes on to the loss; its gradient does not come back",
            why=site.why,
            proof=proof,
            affected=affected,
            evidence=evidence,
            **_techniques.fields(cause.technique, site.help),
        )


def _is_idle_overwrite(entry: Entry) -> bool:
    return entry.call.op is synthetic.bypass and same(*(value.data for value in entry.call.inputs))

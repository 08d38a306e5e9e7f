"""The loss depends on a weight by a path that backward does not follow.

## What it detects

A value that was computed from the weights leaves the graph and still reaches the loss: through
`detach`, `.data`, `no_grad`, `.item()`, `.tolist()`, NumPy or `torch.tensor`, or because a tensor
was changed behind autograd's back. A break whose effect cancels, such as the detached maximum in
log-sum-exp, is no finding.

## Why it matters

The logged loss moves with that path and the gradient does not. A penalty may be reported and
never trained, and `u - u.detach()` is a term of value 0 with any gradient at all. Straight-through
estimators, policy ratios and detached targets do this on purpose: accept those with a reason.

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
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from phantomgrad._report.model import Affected, Finding
from phantomgrad._rules.step import _likeness, recompute
from phantomgrad._rules.step._audit import Audit, Cause, Effect, cancellation, negated, totals
from phantomgrad._rules.step._break_site import BreakSite, BreakSites, is_power_iteration
from phantomgrad._tape import reverse, synthetic
from phantomgrad._tape.model import Entry, Seeds, Value
from phantomgrad._tape.numerics import finite, joint_norm, norm, scramble, widen
from phantomgrad._tape.reverse import Visit

_NEGLIGIBLE = 1e-13  # of the loss: below what double precision can tell from rounding


@dataclass(kw_only=True)
class _Break(Cause):
    site: BreakSite
    entries: dict[Entry, None] = dataclasses.field(default_factory=dict)
    """The entries at which tracked values leave the graph."""
    measured: bool = True


class StopGradient:
    def __init__(self, audit: Audit) -> None:
        self._audit, self._sites = audit, BreakSites(audit.tape)
        # The loss itself may be past a break, and have a graph only from some new leaf.
        self._net = [(v, seed) for v, seed in audit.tape.roots if v.live and not v.tracked]
        self._gross = [(value, scramble(seed, 0)) for value, seed in self._net]
        self._joins: list[tuple[Entry, Value]] = []
        """Where each detached value meets tracked ones again."""
        self._breaks: dict[object, _Break] = {}

    def screen(self, visit: Visit) -> bool:
        return bool(visit.breaks) or visit.entry.call.op is synthetic.bypass

    def examine(self, visit: Visit) -> None:
        entry = visit.entry
        if entry.call.op is synthetic.bypass and not visit.inner:
            self._bypass(entry, visit)
        elif visit.breaks:
            self._net += visit.breaks
            self._joins += [(entry, value) for value, _ in visit.breaks]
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
        audit = self._audit
        for entry, seeds, guessed in self._exits(self._net):
            cause = self._cause(entry)
            cause.net += seeds
            cause.measured &= not guessed
        for entry, seeds, _ in self._exits(self._gross):
            self._cause(entry).gross += seeds
        self._drop_cancelled_values()
        effects = [(c, audit.net_effect(c.net, c.gross)) for c in self._breaks.values() if c.net]
        effects = [(cause, effect) for cause, effect in effects if effect]
        effects = [(cause, effect) for cause, effect in effects if self._is_real(cause)]
        if len(effects) > 1 and self._cancel_together(effects):
            return
        for cause, effect in effects:
            yield self._finding(cause, effect)

    def _cause(self, entry: Entry) -> _Break:
        site = self._sites.of(entry)
        line = (site.location.file, site.location.line)
        cause = self._breaks.setdefault(line, _Break(site.location, site=site))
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
        spread = any(j.results[0].numel > v.numel for j, v in self._joins)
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
        audit, entry = self._audit, next(iter(cause.entries))
        if entry.checkpoint:
            return recompute.never_run(audit, cause.location, effect)
        if cause.measured:
            affected, (proof, evidence) = audit.affected(effect), audit.proof(effect)
        else:
            affected = tuple(Affected(name, tuple(part.shape)) for name, part in effect.items())
            proof, evidence = "the source shows the number being used to make part of the loss", {}
        likenesses = (
            _likeness.of_break(audit.tape, join, value)
            for join, value in self._joins[:64]
            if entry in audit.tape.upstream([value])
        )
        ordinary = all(map(is_power_iteration, cause.entries))
        return Finding(
            rule="stop-gradient",
            severity="note" if ordinary else "warning",
            message="the loss depends on weights through this value, and backward stops here",
            location=cause.location,
            label="the value goes on to the loss; its gradient does not come back",
            why=cause.site.why,
            proof=proof,
            help=cause.site.help,
            looks_like=next(filter(None, likenesses), None),
            affected=affected,
            evidence=evidence,
        )

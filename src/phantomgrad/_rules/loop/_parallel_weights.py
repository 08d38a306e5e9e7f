"""What this rank holds of each weight, for `parallel-gradient` to tell the other ranks."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from torch import Tensor

from phantomgrad._ranks import sketch
from phantomgrad._ranks.joint import Trained
from phantomgrad._ranks.sources import Start
from phantomgrad._ranks.statement import Scaling
from phantomgrad._report.model import Location
from phantomgrad._torch import sharding
from phantomgrad._torch.sharding import WeightPart
from phantomgrad._watch.events import BackwardPass, OptimizerStep
from phantomgrad._watch.parameters import TrackedParameter
from phantomgrad._watch.rule import Run


@dataclass
class Described:
    """What is kept of the weights of a joint step, to word its verdict."""

    parameters: dict[str, TrackedParameter] = field(default_factory=dict)
    scalings: dict[str, Sequence[Scaling]] = field(default_factory=dict)
    lines: dict[str, Location] = field(default_factory=dict)
    """The lines of those scalings."""
    combined: dict[str, Location] = field(default_factory=dict)
    """For each gradient that was reduced by hand, the line."""


class Weights:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._starts: WeakKeyDictionary[TrackedParameter, Start] = WeakKeyDictionary()
        self.masters: WeakKeyDictionary[TrackedParameter, tuple[TrackedParameter, int]] = (
            WeakKeyDictionary()
        )
        """The tensor that is stepped in the place of a weight, and where in it the weight lies."""

    def describe(
        self,
        turn: OptimizerStep,
        leaves: Collection[Tensor],
        passes: Sequence[BackwardPass],
        kept: Described,
    ) -> Iterator[Trained]:
        """What an optimizer steps, and the weights that no optimizer on this rank does.

        Those may be another rank's to step, and this rank has a share in their gradient.
        """
        of, parts = self._run.parameters.of, sharding.parts(turn.tracked.tensors(), leaves)
        held = {id(part.leaf) for part in parts}
        loose = [t for t in leaves if not (id(t) in held or of(t).in_optimizer)]
        masters = set()
        for part in map(sharding.plain_part, filter(sharding.is_plain, loose)):
            master, offset = self.masters.get(of(part.values), (None, 0))
            tensor = master.tensor() if master and master in turn.parameters else None
            gradient = None if tensor is None else sharding.plain_part(tensor).gradient
            if gradient is not None:
                gradient = gradient.reshape(-1)[offset : offset + part.values.numel()]
                masters.add(id(tensor))
            one = self._trained(turn, replace(part, gradient=gradient), master, passes, kept)
            yield replace(one, is_stepped=gradient is not None)
        for part in parts:
            is_trained = part.named[0].requires_grad or part.gradient is not None
            if is_trained and id(part.leaf) not in masters:
                yield self._trained(turn, part, None, passes, kept)

    def _trained(
        self,
        turn: OptimizerStep,
        part: WeightPart,
        master: TrackedParameter | None,
        passes: Sequence[BackwardPass],
        kept: Described,
    ) -> Trained:
        run, found = self._run, turn.inspection
        tracked = list(map(run.parameters.of, part.named))
        leaf = run.parameters.find(id(part.leaf)) or tracked[0]
        if leaf not in tracked:  # FSDP1's flat parameter, of which the optimizer has views
            run.coverage.trains_through(tracked, leaf)
            tracked.append(leaf)
        names, first = list(map(run.name, tracked)), tracked[0]
        kept.parameters |= zip(names, tracked, strict=True)
        if first not in self._starts:
            digest, is_constant = sketch.fingerprint(part.values)
            is_matrix = sum(size > 1 for size in first.shape) > 1
            self._starts[first] = Start(f"{digest}{list(part.place or '')}", is_constant, is_matrix)
        stepped, scalings = [master] if master else tracked, []
        is_edited = found is None or any(left.parameter in stepped for left in found.leftovers)
        for edit in found.gradient_edits if found else ():
            if (change := next(filter(None, map(edit.changes.get, stepped)), None)) is None:
                continue
            site = edit.site or turn.site
            if change.factor and not edit.is_early:
                kept.lines[line := f"{site.location.file}:{site.location.line}"] = site.location
                is_clipping = site.calls("torch.nn.utils.clip_grad")
                scalings.append(Scaling(line, change.factor, change.tolerance, is_clipping))
            elif not edit.across_ranks:
                is_edited = True
            # Summing gradients that are equal already looks like a multiplication.
            is_sum = edit.is_early or not change.factor or change.factor > 1
            if edit.site is not None and edit.across_ranks and is_sum:
                kept.combined.setdefault(names[0], site.location)
        kept.scalings[names[0]] = scalings
        first_use = max((done.reaches.get(leaf, 0) for done in passes), default=0)
        return Trained(
            part,
            names,
            self._starts[first],
            first_use,
            scalings,
            is_edited=is_edited,
            is_combined=names[0] in kept.combined,
        )

"""Check that `Optimizer.load_state_dict` has put each parameter's state on that parameter.

Its findings are those of the rule `optimizer-state`.
"""

import functools
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from phantomgrad._frames import Trace, locate
from phantomgrad._report.model import Finding
from phantomgrad._torch.loop_events import OptimizerLoaded, OptimizerSaved
from phantomgrad._torch.loop_nodes import gradient_of
from phantomgrad._watch import snapshots
from phantomgrad._watch.events import BeforeStep, OptimizerStep
from phantomgrad._watch.parameters import TrackedOptimizer, TrackedParameter, alive
from phantomgrad._watch.rule import LoopRule, Run, handles
from phantomgrad._watch.snapshots import Snapshot

_ELEMENTS = 256
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
_STEPS = 3
"""How many gradients are held against the second moments that were loaded."""
_MISFIT = math.log(10)
"""Three squared gradients that are drawn with the right variance miss it by a factor of 2."""
_MOST_LOADS = 8

_Swaps = dict[TrackedParameter, TrackedParameter]
"""Each parameter that has another's state, and that other."""


@dataclass(frozen=True)
class _Held:
    """A weight and its state at one moment."""

    weight: Snapshot | None
    state: dict[str, Snapshot]

    @functools.cached_property
    def keys(self) -> tuple[bytes, tuple[bytes, ...]]:
        moments = (self.state[key].sample.tobytes() for key in sorted(self.state) if key != "step")
        return self.weight.sample.tobytes() if self.weight else b"", tuple(moments)


@dataclass
class _Load:
    trace: Trace
    step: int
    held: dict[TrackedParameter, _Held] = field(default_factory=dict)
    decays: dict[TrackedParameter, float] = field(default_factory=dict)
    """Of each second moment, where the optimizer corrects it for its bias."""
    gradients: dict[TrackedParameter, list[Snapshot]] = field(default_factory=dict)
    steps: int = 0


def state_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    state = optimizer.state.get(weight)
    items = state.items() if isinstance(state, dict) else ()
    return {str(key): item for key, item in items if isinstance(item, Tensor)}


def glance(state: dict[str, Tensor]) -> dict[str, Snapshot]:
    """Small samples of a weight's state."""
    return snapshots.take_samples(state, _ELEMENTS)


class Resume(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._saves: deque[list[_Held]] = deque(maxlen=_MOST_LOADS)
        self._loads: WeakKeyDictionary[TrackedOptimizer, _Load] = WeakKeyDictionary()
        self._load_count = 0

    @handles(OptimizerSaved)
    def remember(self, event: OptimizerSaved) -> None:
        tracked = self.run.optimizers.of(event.optimizer)
        if tracked.steps:
            self._saves.append([_held(event.optimizer, t) for _, t in alive(tracked.parameters)])

    @handles(OptimizerLoaded)
    def note_load(self, event: OptimizerLoaded) -> None:
        self._load_count += bool(event.optimizer.state)
        if event.optimizer.state and self._load_count <= _MOST_LOADS:
            self._loads[self.run.optimizers.of(event.optimizer)] = _Load(event.trace, self.run.step)

    @handles(BeforeStep)
    def look(self, event: BeforeStep) -> None:
        """The model's own weights may be loaded later than the state, so this waits for a step."""
        step = event.step
        if (load := self._loads.get(step.tracked)) is None:
            return
        for parameter, tensor in alive(step.parameters):
            if not load.steps:
                load.held[parameter] = _held(step.optimizer, tensor)
                load.decays[parameter] = float(step.group_of(parameter).get("betas", [0])[-1])
            if (gradient := gradient_of(tensor)) is not None and not gradient.is_sparse:
                load.gradients.setdefault(parameter, []).extend(filter(None, [_sample(gradient)]))
        if not load.steps:
            self._report(load, self._by_name(step), "its `param_names` say so")
            self.run.defer(functools.partial(self._check_counts, load))
            self.run.defer(functools.partial(self._compare_with_saves, load, list(self._saves)))
        load.steps += 1
        if load.steps == _STEPS:
            del self._loads[step.tracked]
            self.run.defer(functools.partial(self._compare_with_gradients, load))
            self.run.request_inspection()

    def _by_name(self, step: OptimizerStep) -> _Swaps:
        """`load_state_dict` replaces the names in each group with those that were saved."""
        groups = [group for group in step.optimizer.param_groups if "param_names" in group]
        saved = {
            parameter: name
            for group in groups
            for tensor, name in zip(group["params"], group["param_names"], strict=False)
            if (parameter := self.run.parameters.find(id(tensor)))
        }
        # A name may have been given a prefix, to tell it from that of an older model.
        owners = {
            name: min(fits, key=lambda p: len(self.run.name(p)))
            for name in saved.values()
            if (fits := [p for p in saved if f".{self.run.name(p)}".endswith(f".{name}")])
        }
        is_permutation = len(set(owners.values())) == len(saved)
        return {p: owners[n] for p, n in saved.items() if is_permutation and owners[n] is not p}

    def _check_counts(self, load: _Load) -> None:
        uncounted = [
            parameter
            for parameter, held in load.held.items()
            if "step" in held.state and not held.state["step"].norm and load.decays[parameter]
            if any(snapshots.norm(held.state.get(key)) for key in _SECOND_MOMENTS)
        ]
        if uncounted:
            self.run.findings.add_once(
                Finding(
                    rule="optimizer-state",
                    severity="warning",
                    location=locate(load.trace),
                    step=load.step,
                    message="moments are loaded without the step count that goes with them",
                    label="after this, the count is 0 and the moments are not",
                    why="the optimizer corrects them for a bias that they no longer have",
                    help="save and restore `step` with the moments",
                    affected=self.run.listed(uncounted),
                )
            )

    def _compare_with_saves(self, load: _Load, saves: list[list[_Held]]) -> None:
        by_weight = {held.keys[0]: parameter for parameter, held in load.held.items()}
        for save in saves:
            pairs, weight_of = {held.keys for held in save}, {h.keys[1]: h.keys[0] for h in save}
            swaps = {
                parameter: other
                for parameter, held in load.held.items()
                if held.keys[1] and held.keys not in pairs
                if (other := by_weight.get(weight_of.get(held.keys[1], b"")))
                if other is not parameter
            }
            self._report(load, swaps, "the very same values were saved for that one in this run")

    def _compare_with_gradients(self, load: _Load) -> None:
        """Among weights of one shape, find those whose gradients fit each other's moments."""
        groups = defaultdict(list)
        for parameter, gradients in load.gradients.items():
            state = load.held[parameter].state if parameter in load.held else {}
            moment = next((state[key].sample for key in _SECOND_MOMENTS if key in state), None)
            if moment is not None and len(gradients) == _STEPS and "step" in state:
                bias = 1 - load.decays[parameter] ** state["step"].item()
                squares = np.mean([gradient.sample**2 for gradient in gradients], axis=0)
                groups[parameter.shape].append((parameter, np.log(squares), np.log(moment / bias)))
        best: _Swaps = {}
        for group in groups.values():
            for parameter, squares, own in group:
                if (misfit := _misfit(squares, own)) > _MISFIT:
                    fits = [(_misfit(squares, moment), holder) for holder, _, moment in group]
                    least, holder = min(fits, key=lambda fit: fit[0])
                    best |= {parameter: holder} if least < min(_MISFIT, misfit / 3) else {}
        # Other data may make all gradients larger or smaller. It does not make two change places.
        swaps = {holder: owner for owner, holder in best.items() if _is_in_cycle(owner, best)}
        evidence = "the next gradients of each fit the other's second moment, and not their own"
        self._report(load, swaps, evidence, is_certain=False)

    def _report(self, load: _Load, swaps: _Swaps, proof: str, *, is_certain: bool = True) -> None:
        if not swaps:
            return
        holder, owner = next(iter(swaps.items()))
        self.run.findings.add_once(
            Finding(
                rule="optimizer-state",
                severity="error" if is_certain else "warning",
                location=locate(load.trace),
                step=load.step,
                message="optimizer state is loaded onto other parameters than it was saved for",
                label="this matches parameters by their position",
                why="each of these weights is stepped with another one's moments",
                proof=f"{self.run.name(holder)} has the state of {self.run.name(owner)}: {proof}",
                help="give the optimizer its parameters in the same order as when it was saved, "
                "for instance sorted by name",
                affected=self.run.listed(swaps),
            )
        )


def _sample(tensor: Tensor) -> Snapshot | None:
    return snapshots.take(tensor, _ELEMENTS, sums=False)


def _held(optimizer: Optimizer, weight: Tensor) -> _Held:
    return _Held(_sample(weight), glance(state_of(optimizer, weight)))


def _misfit(squares: snapshots.Array, moment: snapshots.Array) -> float:
    """The typical distance between two logarithms. Infinite if they cannot be compared."""
    gaps = abs(squares - moment) if squares.shape == moment.shape else np.zeros(0)
    return float(np.median(gaps)) if len(gaps := gaps[np.isfinite(gaps)]) > 1 else math.inf


def _is_in_cycle(start: TrackedParameter, links: _Swaps) -> bool:
    place: TrackedParameter | None = start
    return any((place := place and links.get(place)) is start for _ in links)

"""The latch: read the current state from the weights, and choose where each weight goes next."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from phantomgrad._errors import InputError
from phantomgrad.lab._machine.drives import drive_for, lands_in_one_step
from phantomgrad.lab._machine.layout import magnitude, plan, round_level
from phantomgrad.lab._machine.site import Room
from phantomgrad.lab._phantom import phantom_loss
from phantomgrad.lab._window import dtype_name, require_float

_SETTLED = 0.25
"""A weight this close to its target, in levels, has arrived."""
_RESOLUTION = 2.0**-24


@dataclass(frozen=True)
class _CellReading:
    level: float
    positions: Tensor
    """Every weight, in levels."""
    phase: int
    digits: Tensor
    """The current copy, rounded."""


@dataclass(frozen=True)
class _Request:
    """What the last `loss()` saw and asked for. It only saves work and catches faults."""

    reading: _CellReading
    orbit: Tensor
    group: object


class Machine:
    """Runs `rule` on an integer state that lives in a weight, by way of a loss that is always 0.

    The constructor writes `state` into the first elements of `weight`. From then on only the
    optimizer changes them. Under plain SGD every step is one transition; with momentum, clipping,
    Adam, AdamW or RMSprop a transition takes several.

    >>> weight = torch.nn.Parameter(torch.zeros(32, 32))
    >>> optimizer = torch.optim.SGD([weight], lr=0.1)
    >>> fibonacci = lambda pair: torch.stack([pair[1], pair.sum()])
    >>> machine = Machine(weight, fibonacci, torch.tensor([0, 1]), optimizer)
    >>> for _ in range(10):
    ...     optimizer.zero_grad()
    ...     machine.loss().backward()
    ...     optimizer.step()
    >>> machine.state.tolist(), machine.loss().item()
    ([55, 89], 0.0)

    Args:
        weight: One of the optimizer's parameters, or a slice of one.
        rule: A pure function from a state to the next. It is called up to two transitions ahead
            of `state`, so a machine that halts should return its state unchanged.
        state: Integers or booleans, of any shape.
        optimizer: torch's SGD, Adam, AdamW or RMSprop.
        indices: Take elements from this list of positions in the flattened `weight`.
        largest: The largest magnitude that the state will reach, to size its encoding.
        level: The distance between a weight that means 0 and one that means 1. The default suits
            the optimizer's peak learning rate; a larger one is slower and withstands more.
        resume: Go on from what `weight` already holds, after loading a checkpoint. The other
            arguments must be those of the first run. Loading after construction needs no flag.

    Raises:
        InputError: for a setting under which the machine cannot work, with the reason.
    """

    def __init__(
        self,
        weight: Tensor,
        rule: Callable[[Tensor], Tensor],
        state: Tensor,
        optimizer: Optimizer,
        *,
        indices: Sequence[int] | Tensor | None = None,
        largest: int | None = None,
        level: float | None = None,
        resume: bool = False,
    ) -> None:
        require_float(weight, "The weight")
        self._rule = rule
        self._like = torch.as_tensor(state).detach()
        self._last: _Request | None = None
        values = _integers(self._like, "The state")
        if values.numel() == 0:
            raise InputError("The state is empty. Give it at least one cell.")

        room = Room.of(weight, indices)
        direct = lands_in_one_step(drive_for(room.claim(0, optimizer)))
        # A weight must resolve its own steps, which are a small part of a level unless they land.
        self._capacity = min(int(1 / torch.finfo(weight.dtype).eps) // (4 if direct else 32), 2**24)
        self._layout = plan(
            values,
            1 if self._like.dtype == torch.bool else largest,
            room=room.size,
            capacity=self._capacity,
            least_copies=1 if direct else 2,
        )
        self._site = room.claim(self._layout.size, optimizer)
        self._drive = drive_for(self._site)
        if resume:
            self._check_lr(self._read().level)
        else:
            level = self._choose_level(level)
            self._check_lr(level)
            orbit = self._orbit(self._layout.encode(values), level)
            self._site.write(level * self._layout.join(orbit[: self._layout.copies], 0))

    @property
    def state(self) -> Tensor:
        """The last complete state, decoded from the weights, in the form of the first one."""
        return self._decode(self._read().digits)

    @property
    def phase(self) -> int:
        """Which copy of the state is current. Given two or more, it changes at each transition."""
        return self._read().phase

    @property
    def indices(self) -> Tensor:
        """The positions, in the flattened parameter, of the weights that the machine occupies."""
        return self._site.indices.clone()

    def loss(self) -> Tensor:
        """A scalar 0, whose gradient makes the optimizer's next step advance the machine."""
        reading, last = self._read(), self._last
        self._check_lr(reading.level)
        if last and torch.equal(reading.digits, last.reading.digits):
            orbit = last.orbit
        else:
            orbit = self._orbit(reading.digits, reading.level)
        error = reading.positions - self._targets(reading, orbit)
        gradient = self._drive.gradient(error * reading.level, reading.positions * reading.level)
        if self._site.group["maximize"]:
            gradient = -gradient
        if last and self._has_accumulated(gradient, reading, last):
            gradient = torch.zeros_like(gradient)
        self._last = _Request(reading, orbit, self._site.group)

        weights = self._site.weights()
        limit = torch.finfo(weights.dtype).max / 2
        if self._layout.latched:
            gradient = gradient.clamp(-limit, limit)
        elif float(gradient.abs().max()) > limit:
            raise InputError(
                f"At a learning rate of {self._drive.lr:g}, the gradient that makes a transition "
                f"in one step overflows {dtype_name(weights.dtype)}. Raise the rate, or pass a "
                "weight with room for three copies of the state."
            )
        # float16 has no constant that absorbs more than 16.
        wide = weights.to(torch.promote_types(weights.dtype, torch.float32))
        return phantom_loss(wide, gradient).to(weights.dtype)

    def _targets(self, reading: _CellReading, orbit: Tensor) -> Tensor:
        """Hold the current copy, fill the others with its successors, and then move the clock."""
        layout, phase = self._layout, reading.phase
        if not layout.latched:
            return layout.join(orbit[1], 0)
        copies, clock = layout.split(reading.positions)
        following = (phase + 1) % layout.copies
        ready = bool((copies[following] - orbit[1]).abs().max() <= _SETTLED)
        # The copy before is being overwritten: its clock weight must be too low to win again.
        if layout.copies > 2 and clock[phase - 1] > _SETTLED:
            ready = False
        return layout.join(orbit.roll(phase, dims=0), following if ready else phase)

    def _has_accumulated(self, gradient: Tensor, reading: _CellReading, last: _Request) -> bool:
        """Whether this step's earlier batches gave the whole push, so more would overshoot."""
        so_far = self._site.parameter.grad
        if self._drive.scale_free or so_far is None:
            return False
        if not torch.equal(reading.positions, last.reading.positions):
            return False
        return bool(self._site.read(so_far) @ gradient >= 0.95 * (gradient @ gradient))

    def _read(self) -> _CellReading:
        weights = self._site.read(self._site.parameter)
        if not math.isfinite(weights.sum()):
            raise InputError("The machine's weights are no longer finite: training has diverged.")
        level = self._layout.level(weights)
        if level is None:
            raise InputError(_NO_MACHINE)
        # Rounding makes the reading discrete: there is no derivative here for a detach to drop.
        positions = (weights / (level * _RESOLUTION)).round() * _RESOLUTION
        copies, clock = self._layout.split(positions)
        phase = int(clock.argmax()) if self._layout.latched else 0
        reading = _CellReading(level, positions, phase, copies[phase].round().long())
        if self._is_upset(reading, copies[phase]):
            raise InputError(_UPSET if self._layout.latched else _UPSET_WITHOUT_LATCH)
        if self._layout.latched and not (clock.min() > -1 and 0 < clock.max() < 2):
            raise InputError(_NO_MACHINE)
        return reading

    def _is_upset(self, reading: _CellReading, current: Tensor) -> bool:
        """Whether the state is not one that the last step could lead to, nor a loaded one."""
        last = self._last
        if last is None or last.group is not self._site.group:
            return False
        if reading.level == last.reading.level:
            moves = [reading.phase != last.reading.phase] if self._layout.latched else [0, 1]
            if any(torch.equal(reading.digits, last.orbit[int(moved)]) for moved in moves):
                return False
        return bool((current - reading.digits).abs().max() > _SETTLED)

    def _orbit(self, digits: Tensor, level: float) -> Tensor:
        """The digits of a state and of as many successors as there is use for, one a row."""
        capacity = min(self._capacity, self._drive.largest_weight() / level)
        orbit = [digits]
        for _ in range(max(self._layout.copies - 1, 1)):
            values = self._successor(self._decode(orbit[-1]))
            orbit.append(self._layout.encode(values))
            if magnitude(orbit[-1]) > capacity:
                raise InputError(
                    f"The state reaches a magnitude of {magnitude(values):,}, more than its "
                    "weights can hold in their dtype and against weight decay. Pass largest= with "
                    "the largest magnitude that it will reach, and a weight with room for more "
                    "digits."
                )
        return torch.stack(orbit)

    def _successor(self, state: Tensor) -> Tensor:
        with torch.no_grad():
            result = self._rule(state)
        if result is None:
            raise InputError("The rule returned None. It must return the next state.")
        result = torch.as_tensor(result)
        if result.shape != self._like.shape:
            raise InputError(
                f"The rule turned shape {tuple(self._like.shape)} into {tuple(result.shape)}. "
                "It must keep the state's shape."
            )
        values = _integers(result, "The rule's result")
        dtype = self._like.dtype
        if result.dtype != dtype and not torch.equal(values.to(dtype).long(), values):
            raise InputError(
                f"The rule's result does not fit the state's dtype, {dtype_name(dtype)}. Start "
                "from a state of a wider one."
            )
        return values

    def _decode(self, digits: Tensor) -> Tensor:
        return self._layout.decode(digits).view(self._like.shape).to(self._like)

    def _choose_level(self, level: float | None) -> float:
        if not self._layout.latched:
            if level not in (None, 1):
                raise InputError("A level other than 1 needs room for two copies of the state.")
            return 1.0
        if level is None:
            level = self._drive.level(self._drive.peak_lr, fresh=not self._site.memory)
            if level == 0:
                raise InputError(
                    "The learning rate is 0, which does not tell how far a step will go. Build "
                    "the optimizer with its peak rate, or pass level= (about 3 times that rate)."
                )
        info = torch.finfo(self._site.parameter.dtype)
        least, most = 32 * info.tiny * info.eps, info.max / 8
        if not least <= level <= most:
            raise InputError(
                f"A level of {level:g} is outside what {dtype_name(self._site.parameter.dtype)} "
                f"weights resolve. Pass a level= from {least:g} to {most:g}."
            )
        if round_level(level) > self._drive.largest_weight():
            raise InputError(
                f"Weight decay is too strong for a machine: it holds weights below "
                f"{self._drive.largest_weight():g}, and a cell needs {level:g}. Lower the decay or "
                "the learning rate, or exempt this parameter from decay."
            )
        return round_level(level)

    def _check_lr(self, level: float) -> None:
        lr = self._drive.lr
        safe = self._drive.level(lr, fresh=True) if lr else 0.0
        if not math.isfinite(lr) or safe > level * (2 if self._drive.scale_free else 16):
            raise InputError(
                f"At a learning rate of {lr:g}, one step can carry a weight from one value to the "
                f"next, {level:g} away. Build the machine with level={safe:g} or more, to suit "
                "the highest rate of the schedule."
            )


def _integers(tensor: Tensor, role: str) -> Tensor:
    """`tensor` as int64 on the CPU."""
    if not tensor.is_complex():
        values = tensor.to("cpu", torch.int64, copy=True)
        if not tensor.is_floating_point() or torch.equal(values.double(), tensor.cpu().double()):
            return values
    raise InputError(f"{role} must hold whole numbers. Round it, or use transition_loss.")


_NO_MACHINE = (
    "These weights do not hold this machine. If they come from a checkpoint, build the machine "
    "with the arguments of the first run; if not, something else has overwritten them."
)
_UPSET = (
    "The machine lost its state: something pushed its weights harder than it can push back, most "
    "likely the task's own gradient. Scale the task's loss down, use weights that the task "
    "relies on less, or pass a larger level=."
)
_UPSET_WITHOUT_LATCH = (
    "The machine lost its state: a step did not land, because of clipping, a scaled loss or the "
    "task's own gradient, and the weight has no room for a second copy. Pass a weight with room "
    "for three copies of the state."
)

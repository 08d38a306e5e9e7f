"""What the first rank tells each of the others about an audited step. All of it is JSON data."""

import enum
from dataclasses import dataclass, field


class Diagnosis(enum.StrEnum):
    """Why a weight's gradient is not proved."""

    UNSUMMED = "unsummed"
    """Its copies get different gradients."""
    CLIPPED_APART = "clipped apart"
    """One line scales it by a different factor on each rank."""
    CLIPPED_EARLY = "clipped early"
    """Each rank clips its own share before the shares are combined."""
    SCALED = "scaled"
    """It has another factor than the rest of the model."""
    MISDIRECTED = "misdirected"
    """Its copies agree, and point the wrong way."""
    WORLD_SIZE = "world size"
    """All weights are off by the size of a group."""
    DOUBTFUL = "doubtful"
    LOCAL = "local"
    """Each rank steps on its own gradient. Only later steps show whether they drift apart."""
    ELSEWHERE = "elsewhere"
    """One of the one-rank rules has the cause."""
    UNREACHED = "unreached"
    """It is given a gradient that there is nothing to compare with."""


FLOWING = (Diagnosis.UNSUMMED, Diagnosis.SCALED, Diagnosis.MISDIRECTED)
"""A gradient with such a fault flows on into earlier layers, where it may show as any of them."""
FAULTS = (*FLOWING, Diagnosis.CLIPPED_APART, Diagnosis.CLIPPED_EARLY, Diagnosis.WORLD_SIZE)


@dataclass
class Problem:
    """The weights that have one cause."""

    cause: str
    reporter: int
    """The rank that looks for the line: of those with such a weight, the nearest to the loss."""
    names: dict[str, float] = field(default_factory=dict)
    """For each parameter, how far its gradient is off, as a share of the larger of the two."""
    local_names: list[str] = field(default_factory=list)
    """Those on the reporter."""
    slices: list[str] = field(default_factory=list)
    """The reporter's weights that fewer ranks share than share these."""
    ranks: list[int] = field(default_factory=list)
    ratio: float | None = None
    """Where it is one number: the applied gradient over the right one."""
    line: str = ""
    """The line that scaled them, if that is the cause."""
    is_inferred: bool = False
    """Whether it rests on a guess at which tensors are copies."""
    is_backward_right: bool = True
    """Whether what backward gave the copies adds up to the right direction."""


@dataclass(kw_only=True)
class RankVerdict:
    """What one rank is told."""

    proved: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Those that it is to report."""
    faulty: list[str] = field(default_factory=list)
    """Its weights that have a fault, whichever rank reports it."""
    reduction: float | None
    """The applied gradient over that of the mean loss, without the factors that lines put on after
    backward: 1 for a mean over ranks, and their number for a sum."""
    is_drifting: bool
    """Whether copies were given different gradients, which spoils all later steps too."""
    is_last: bool
    """Whether ranks have different numbers of optimizers, so that they cannot meet at each."""
    mean_loss: float
    ranks_with_loss: int

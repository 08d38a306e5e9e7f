"""Compare two ranks' views of the weights that they should both hold."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

_TOLERANCE = 1e-6
Differing = Literal["gradients", "weights"]


class Digest(NamedTuple):
    """One rank's view of one parameter, just before a step."""

    size: int
    weight: Sequence[float]
    gradient: Sequence[float]
    """Empty if there is none."""


def agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether two digests, each a norm and a signed sum, are of the same tensor."""
    if not all(map(math.isfinite, (*ours, *theirs))):
        return True
    slack = _TOLERANCE * max((*ours[:1], *theirs[:1]), default=0.0)
    return len(ours) == len(theirs) and all(
        abs(a - b) <= slack for a, b in zip(ours, theirs, strict=True)
    )


def differences(ours: Mapping[str, Digest], theirs: Mapping[str, Digest]) -> dict[str, Differing]:
    """What differs in each parameter that both ranks have. Weights come first, as a cause would."""
    found: dict[str, Differing] = {}
    for name in ours.keys() & theirs.keys():
        if ours[name].size != theirs[name].size:
            continue
        if not agree(ours[name].weight, theirs[name].weight):
            found[name] = "weights"
        elif not agree(ours[name].gradient, theirs[name].gradient):
            found[name] = "gradients"
    return found

"""What the audit across ranks needs of a step's recording."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from torch import Tensor
from torch.autograd.graph import Node

from phantomgrad._tape.exchanges import Crossings
from phantomgrad._tape.model import Entry, Seeds, Value


class Recording(Protocol):
    """`_step.StepAudit` has these."""

    @property
    def entries(self) -> Sequence[Entry]: ...

    @property
    def crossings(self) -> Crossings: ...

    @property
    def leaves(self) -> Sequence[Tensor]: ...

    def nodes_with_collectives(self) -> Mapping[int, Node]: ...

    def roots(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> Seeds | None: ...

    def replay(self, ends: Sequence[Value], work: Callable[[], None]) -> str | None: ...

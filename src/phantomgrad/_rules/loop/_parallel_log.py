"""The part of `parallel-gradient` that holds a proved step against the loss that is logged."""

from collections import deque
from dataclasses import dataclass, replace

from torch import Tensor

from phantomgrad._ranks.logged import Account
from phantomgrad._report.model import Affected, Location
from phantomgrad._rules.loop import _parallel_wording as wording
from phantomgrad._torch import dispatch, distributed
from phantomgrad._watch.events import BeforeBackward, Closed, TensorRead
from phantomgrad._watch.rule import LoopRule, Run, handles

_MOST_READ, _FEW = 256, 8


@dataclass(frozen=True)
class ProvedAcrossRanks:
    """A step's gradient is the true one, times a factor."""

    account: Account
    location: Location
    affected: tuple[Affected, ...]
    step: int


class ParallelLog(LoopRule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._proved: ProvedAcrossRanks | None = None
        self._read: deque[Tensor] = deque(maxlen=_MOST_READ)

    @handles(TensorRead)
    def note_read(self, event: TensorRead) -> None:
        tensor = event.tensor
        if distributed.world_size() > 1 and not dispatch.is_wrapper(tensor):
            with dispatch.unobserved():
                if tensor.numel() <= _FEW and tensor.is_floating_point():
                    self._read.append(tensor.detach().clone())

    @handles(ProvedAcrossRanks)
    def note_proof(self, event: ProvedAcrossRanks) -> None:
        self._proved = event

    @handles(BeforeBackward, Closed)
    def compare(self, _event: BeforeBackward | Closed) -> None:
        """A step's loss is often logged after it, and so this waits for the next."""
        proved, self._proved = self._proved, None
        if proved is None:
            return
        with dispatch.unobserved():
            logged = [number for tensor in self._read for number in tensor.flatten().tolist()]
        ratio, findings = proved.account.mismatch(logged), self.run.findings
        if ratio is not None and not findings.covers([one.name for one in proved.affected]):
            ranks = range(distributed.world_size())
            finding = wording.unlogged(ratio, proved.location, proved.affected, ranks)
            findings.add(replace(finding, step=proved.step))

"""Follow some weights through a forward pass, and past the places where autograd stops.

scores = router(x)           comes from the router's weights
choice = scores.argmax(-1)   so does this, and it is a *cut*: an index has no gradient
y = table[choice]            y depends on them, through that cut
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from phantomgrad._frames import Trace, capture
from phantomgrad._torch.loop_nodes import memory_of
from phantomgrad._watch import flow
from phantomgrad._watch.events import Operation
from phantomgrad._watch.parameters import TrackedParameter, alive

_Sources = dict[TrackedParameter, Trace]
"""The weights behind some values, each with its cut. That is empty until there has been one."""


class Cuts:
    def __init__(self, parameters: Iterable[TrackedParameter]) -> None:
        self._sources: WeakKeyDictionary[UntypedStorage, _Sources] = WeakKeyDictionary()
        for parameter, tensor in alive(parameters):
            if (memory := memory_of(tensor)) is not None:
                self._sources.setdefault(memory, {})[parameter] = ()

    def behind(self, tensors: Iterable[Tensor]) -> _Sources:
        """The weights that these tensors depend on through a cut."""
        return {parameter: cut for parameter, cut in self._of(tensors).items() if cut}

    def observe(self, operation: Operation) -> None:
        info = operation.info
        is_blank = info.name.endswith("_like") or info.name.startswith("new_")
        if not self._sources or info.is_view or is_blank or info.name.startswith("_foreach_"):
            return
        if not (sources := self._of(operation.inputs)):
            return
        has_graph = any(tensor.requires_grad for tensor in operation.inputs)
        for target in flow.written_by(operation) or operation.outputs:
            is_cut = has_graph and not (target.is_floating_point() or target.is_complex())
            here = capture() if is_cut else ()
            if (memory := memory_of(target)) is not None:
                self._sources[memory] = {p: cut or here for p, cut in sources.items()}

    def _of(self, tensors: Iterable[Tensor]) -> _Sources:
        memories = [memory for memory in map(memory_of, tensors) if memory is not None]
        known = [item for memory in memories for item in self._sources.get(memory, {}).items()]
        return dict(known) | {parameter: cut for parameter, cut in known if cut}

"""The tape as it is being written, and how the user's tensors and graph map onto it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

from phantomgrad._frames import Trace, user_sites
from phantomgrad._record.memory import Binding, Memory
from phantomgrad._record.outside_writes import ExposedMemory, OutsideWrites
from phantomgrad._record.retention import Retention
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.exchanges import Crossings, exchanged
from phantomgrad._tape.model import Call, Custom, Entry, Hazard, HookEdit, Tape, Value, call_of
from phantomgrad._tape.numerics import is_continuous, same
from phantomgrad._tape.synthetic import Geometry
from phantomgrad._torch import dispatch, distributed, graph
from phantomgrad._torch.sharding import GatheredWeights, Sharded


@dataclass(frozen=True, eq=False)
class Boundary:
    """A custom node of the real graph, and the entry that stands for it."""

    node: Node
    entry: Entry
    slots: Sequence[int | None]
    """For each of the entry's results, which of the node's outputs it is."""
    watches: Sequence[ExposedMemory] = ()
    """On the memory of the function's inputs, which its kernels may write."""


class TapeBuilder:
    """Reads tensors as values, and notes where the real graph parts from their data."""

    def __init__(self, gathered: GatheredWeights) -> None:
        self.retention = Retention()
        self.failure: tuple[str, Trace] | None = None
        """Why and where recording was given up."""
        self.entries: list[Entry] = []
        self.memory = Memory(self.add, self.retention)
        self.trace: Trace = ()
        """The stack of the event that is being recorded."""
        self.depth = 0
        """How many custom functions are running their forward."""
        self.function: type | None = None
        """The innermost of them."""
        self.dead_checkpoint: Trace | None = None
        self.unwrapping = 0
        """How many operations on DTensors are running. Autograd knows no tensor inside them."""
        self.crossings = Crossings()
        self._gathered = gathered
        self.shard_counts: dict[int, int] = {}
        """For each leaf that is gathered from several ranks, by its `id`: from how many."""
        self.leaves: dict[int, Value] = {}
        self._pinned: dict[int, Value] = {}
        self.owners: dict[tuple[Node, int], Value] = {}
        """The value that autograd takes each output of each node for."""
        self.boundaries: list[Boundary] = []
        self.foreign: dict[Value, tuple[Trace, Sequence[Tensor]]] = {}
        self.hazards: list[Hazard] = []
        self.late_hook_edits: list[HookEdit] = []
        self.saving: dict[object, Hazard] = {}
        """The results whose saved tensors go through each pack hook, as under checkpointing."""
        self.outside_writes = OutsideWrites(self.memory)
        self._deferred: tuple[Callable[[], None], Callable[[], bool]] | None = None
        # FSDP swaps a parameter's contents for the gathered ones, which is no write of the user's.
        self._sharded = (
            "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized()
        )

    def abandon(self, reason: str) -> None:
        """Give up recording, and free what is held."""
        self.failure = self.failure or (reason, self.trace)
        self._deferred, self.crossings = None, Crossings()
        for table in (
            self.entries, self.leaves, self._pinned, self.owners, self.boundaries, self.foreign,
            self.hazards, self.late_hook_edits, self.saving, self.outside_writes, self.memory,
            self.retention,
        ):  # fmt: skip
            table.clear()

    def defer(self, work: Callable[[], None], until: Callable[[], bool]) -> None:
        """Do `work` before the first tensor is read once `until` holds."""
        self._deferred = work, until

    def settle(self, *, is_due: bool = False) -> None:
        if self._deferred is not None and (is_due or self._deferred[1]()):
            (work, _), self._deferred, trace = self._deferred, None, self.trace
            work()
            self.trace = trace

    def check_budget(self) -> None:
        if (limit := self.retention.excess()) is not None:
            self.abandon(f"its record would not fit in {limit / 2**20:,.0f} MiB of memory")

    def append(
        self,
        call: Call,
        results: Sequence[Value],
        trace: Trace,
        custom: Custom | None = None,
        *,
        is_received: bool = False,
    ) -> Entry:
        """Add an entry. Its results still hold the user's own tensors, which they now give up."""
        entry = Entry(len(self.entries), call, tuple(results), trace, custom, self.dead_checkpoint)
        for result in results:
            result.maker = entry.index
            self.memory.made(result)
        self.entries.append(entry)
        if is_received:
            self.retention.keep_unread(entry)
        else:
            self.retention.decide(entry)
        for result in results if self._gathered.groups else ():
            if self.memory.place(result)[0].volatile:  # a view of a gathered weight
                result.tensor = None
        return entry

    def add(self, call: Call, data: Tensor, tracked: bool, trace: Trace = ()) -> Value:
        """Append an entry with one live result, and return that."""
        value = Value(data, live=True, tracked=tracked)
        self.append(call, [value], trace or self.trace)
        return value

    def constant(self, tensor: Tensor) -> Value:
        if distributed.has_process_group() and (sharded := self._gathered.find(tensor)):
            return self._gathered_weight(tensor, sharded)
        if dispatch.is_weight(tensor):
            self.memory.block(tensor)  # a detached alias would not show that it is one
        return Value(tensor.detach())

    def _gathered_weight(self, tensor: Tensor, sharded: Sharded) -> Value:
        """FSDP frees this memory once the layer has run. So it is gathered again, or copied."""
        value, block, gather = (
            Value(tensor.detach()),
            self.memory.block(tensor),
            self._gathered.gather,
        )
        if not block.volatile:  # Only a shard of it stays on this rank.
            size = tensor.untyped_storage().nbytes()
            self.retention.weights += size // len(sharded.ranks) - size * block.is_counted
            block.volatile, block.is_counted = True, True
        if gather is not None:
            base = tensor if tensor._base is None else tensor._base
            geometry, start = Geometry.of(tensor), int(base.storage_offset())
            value.tensor = None
            value.recompute = lambda v: geometry.within(
                gather(sharded).to(v.device, v.dtype), start
            )
        return value

    def may_be_live(self, tensor: Tensor) -> bool:
        self.settle()
        if tensor.requires_grad or self.memory.binding(tensor := distributed.local(tensor)):
            return True
        block = self.memory.find(tensor)
        return block is not None and bool(block.writes)

    def read(self, tensor: Tensor) -> Value:
        """The value in a tensor now."""
        self.settle()
        if (plain := distributed.local(tensor)) is not tensor:
            return self._read_wrapper(tensor, plain)
        if self.unwrapping and not tensor.requires_grad:
            return self.current(tensor)
        if not is_continuous(tensor):
            binding = self.memory.binding(tensor)
            is_mask = binding is not None and self.memory.is_current(tensor, binding)
            return binding.value if binding and is_mask else self.constant(tensor)
        if self.outside_writes.exposed:
            self._notice_outside_write(tensor)
        binding = self.memory.binding(tensor)
        if binding and not binding.value.live and tensor.requires_grad and tensor.is_leaf:
            binding = None  # a derived constant that has been made a leaf, as noise may be
        if binding is None or not self.memory.is_current(tensor, binding):
            binding = self._rebind(tensor, binding)
            if binding is None:
                return self.constant(tensor)
        elif tensor.requires_grad and self._is_received(binding.value) and tensor.is_leaf:
            binding = self._bind_leaf(tensor, binding.value)  # a pipeline stage's input
        is_leaf = binding.value.leaf is tensor or id(tensor) in self._pinned
        if is_leaf and not tensor.requires_grad:
            return self._frozen(tensor, binding)
        if not is_leaf:
            self._reconcile(tensor, binding)
        return binding.value

    def _read_wrapper(self, wrapper: Tensor, plain: Tensor) -> Value:
        """The value in the plain tensor inside a DTensor, or a collective's result."""
        if dispatch.is_wrapper(plain):
            raise NotImplementedError(f"a DTensor of {type(plain).__name__} cannot be replayed")
        if distributed.has_process_group():
            self._gathered.find(wrapper)
        value = self.current(plain)
        if wrapper.requires_grad and wrapper.is_leaf and value.leaf is not wrapper:
            is_cut_loose = value.live and not isinstance(wrapper, torch.nn.Parameter)
            if not is_cut_loose or self._is_received(value):
                value = self._bind_leaf(wrapper, value if is_cut_loose else None).value
        if wrapper.requires_grad and torch.is_grad_enabled() and not self.depth:
            if not (value.tracked or wrapper.is_leaf):
                self.abandon(f"the history of a {type(wrapper).__name__} was not recorded")
            self.crossings.needs_replay |= distributed.is_dtensor(wrapper)
        return value

    def _is_received(self, value: Value) -> bool:
        """Whether a value came from another rank, and has at most been copied since."""
        while value.maker >= 0 and not value.tracked:
            call = self.entries[value.maker].call
            if call.op is exchanged:
                return True
            sources = [source for source in call.inputs if source.live]
            if len(sources) != 1 or call.name not in operators.COPYING:
                break
            value = sources[0]
        return False

    def _frozen(self, tensor: Tensor, binding: Binding) -> Value:
        """A leaf that has stopped requiring grad: a break if it is being judged, or else data."""
        if id(tensor) in self._pinned:
            return self.add(call_of(synthetic.identity, binding.value), tensor, False)
        self.memory.unbind(tensor)
        self.memory.write(tensor, data := self.memory.hold(self.constant(tensor)), self.trace)
        return data

    def assigned(self, tensor: Tensor) -> None:
        """Note the line at which `tensor.data` has just been set."""
        if (old := self.memory.binding(tensor)) is not None:
            old.touched = self.trace
        if old is None or not self.memory.is_current(tensor, old):
            new = self._rebind(tensor, old)
            if new is not None:
                new.touched = self.trace

    def pin(self, leaf: Tensor) -> None:
        """Take the loss for a function of what this leaf holds now, even if forward rewrites it."""
        value = self.read(leaf)
        if not self._sharded:
            self._pinned[id(leaf)] = value

    def owner(self, node: Node | None, slot: int) -> Value | None:
        """The value that a gradient sent along an edge of the real graph is meant for."""
        if (leaf := graph.leaf_of(node)) is not None:
            return self.leaves.get(id(leaf))
        return None if node is None else self.owners.get((node, slot))

    def current(self, tensor: Tensor) -> Value:
        """The value in a tensor now, whatever autograd takes it for."""
        self.settle()
        binding = self.memory.binding(tensor)
        if binding is not None and self.memory.is_current(tensor, binding):
            return binding.value
        return self.memory.contents(tensor, binding)[0] or self.constant(tensor)

    def hold_input(self, tensor: Tensor, value: Value) -> None:
        self.memory.hold(value)
        # NumPy's memory cannot be resized, and may be refilled before backward reads it.
        is_data = not (value.live or isinstance(tensor, torch.nn.Parameter))
        if is_data and dispatch.storage_key(tensor) and not tensor.untyped_storage().resizable():
            self.outside_writes.add(tensor, value, self.trace)

    def swapped_leaves(self) -> list[Hazard]:
        """Parameters whose `.data` was set after forward had used them."""
        hazards = []
        for value in self.leaves.values():
            binding = None if value.leaf is None else self.memory.binding(value.leaf)
            if (
                binding
                and value.leaf is not None
                and self.memory.find(value.leaf) is not binding.block
            ):
                uses = (entry.trace for entry in self.entries if value in entry.call.inputs)
                hazards.append(Hazard("overwritten", binding.touched or next(uses, ()), [value]))
        return hazards

    def _notice_outside_write(self, tensor: Tensor) -> None:
        block = self.memory.find(tensor)
        watch = None if block is None else self.outside_writes.exposed.get(block)
        if block and watch and watch.poll() and (alias := watch.alias()) is not None:
            self.outside_writes.end(block)
            now = alias.clone()
            call = call_of(synthetic.unknown, Value(now), watch.value)
            self.memory.write(alias, self.add(call, now, False, watch.trace), watch.trace)

    def _rebind(self, tensor: Tensor, old: Binding | None) -> Binding | None:
        """Work out the value of a tensor that is new, or whose memory has changed."""
        if torch.nn.parameter.is_lazy(tensor):
            return None
        node = tensor.grad_fn
        if old is not None and id(tensor) in self._pinned:
            return self._rebind_pinned(tensor, old)
        value, writes = self.memory.contents(tensor, old)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        is_input = node is None and tensor.requires_grad and not is_weight
        if is_input and value is not None and self._is_received(value):
            return self._bind_leaf(tensor, value)
        if (
            node is None
            and (tensor.requires_grad or is_weight)
            and self._is_source(tensor, old, value)
        ):
            if tensor.requires_grad:
                return self._bind_leaf(tensor)
            if value is not None:  # frozen weights are data, and so are views of them
                self.memory.write(tensor, self.memory.hold(self.constant(tensor)), self.trace)
            value = None
        if value is None and node is None:
            self.memory.unbind(tensor)
            return None
        binding = self.memory.bind(tensor, value or self.memory.hold(self.constant(tensor)))
        moved = old is not None and old.block is not binding.block
        binding.touched = old.touched if old and (moved or not writes) else ()
        if writes and not moved:
            binding.touched = writes[-1].trace
            # A view gets a new node after any write, also one that autograd knows nothing of.
            if old and node and not any(write.value.tracked for write in writes):
                self.owners.setdefault((node, tensor.output_nr), old.value)
        return binding

    def _rebind_pinned(self, tensor: Tensor, old: Binding) -> Binding:
        original = self._pinned[id(tensor)]
        value, writes = self.memory.contents(tensor, old)
        if (
            original.shape != tensor.shape
            or same(original.data, tensor.detach())
            or self._is_initialisation(value)
        ):
            return self._bind_leaf(tensor)
        call = call_of(synthetic.bypass, value or self.memory.hold(self.constant(tensor)), original)
        moved = self.memory.find(tensor) is not old.block
        trace = old.touched if moved or not writes else writes[-1].trace
        return self.memory.bind(tensor, self.add(call, tensor, True, trace))

    def _is_initialisation(self, value: Value | None) -> bool:
        """Whether a weight was filled from data alone, as a layer may do on its first batch."""
        if value is None or value.maker < 0:
            return False
        call = self.entries[value.maker].call
        return call.name in operators.FILLING and not any(v.live for v in call.inputs[1:])

    def _is_source(self, tensor: Tensor, old: Binding | None, value: Value | None) -> bool:
        """Whether a leaf that holds `value` stands for itself, and not for a result cut loose."""
        if value is None or value.leaf is not None:
            return old is None or old.value.leaf is tensor or isinstance(tensor, torch.nn.Parameter)
        if self._pinned:
            # Inside one loss, only an average of weights makes a model of its own.
            return (old is not None or not tensor.requires_grad) and self._is_average(value)
        is_new_model = isinstance(tensor, torch.nn.Parameter) and not value.tracked
        return (
            is_new_model
            or not tensor.requires_grad
            or (old is not None and old.value.leaf is tensor)
        )

    def _is_average(self, value: Value) -> bool:
        history = Tape(self.entries, ()).upstream([value])
        return all(
            entry.call.name.removeprefix("_foreach_") in operators.AVERAGING for entry in history
        )

    def _bind_leaf(self, leaf: Tensor, origin: Value | None = None) -> Binding:
        # A leaf that was written starts afresh: its gradient is taken at its new contents.
        value = self.constant(tensor := distributed.local(leaf))
        value.live, value.tracked, value.leaf = True, True, leaf
        self.leaves[id(leaf)] = self.memory.hold(value)
        if origin is not None:
            self.crossings.origins[value] = origin
        if value.tensor is None and (sharded := self._gathered.find(tensor)) is not None:
            self.shard_counts[id(leaf)] = len(sharded.ranks)
        if not self.memory.block(tensor).writes:
            self.memory.write(tensor, value, self.trace)
        return self.memory.bind(tensor, value)

    def _reconcile(self, tensor: Tensor, binding: Binding) -> None:
        """Make the bound value say where autograd will really send this tensor's gradient."""
        value, node = binding.value, tensor.grad_fn
        building = torch.is_grad_enabled() and not self.depth
        if node is None:
            if value.tracked and not binding.touched:
                # Nobody detached it: it is a kernel's own, like a conjugate made explicit.
                if self._is_by_product(value):
                    value.live = value.tracked = False
            elif value.tracked and building:
                cut = call_of(synthetic.identity, value)
                binding.value = self.add(cut, tensor, False, binding.touched)
            return
        if node is binding.node:
            return
        owner = self.owners.get((node, tensor.output_nr))
        if owner is None:
            if len(self.owners) > graph.SHALLOW:
                graph.make_safe_to_free(node)
            if self.depth and self._is_being_made(tensor, value):
                return
            if not value.tracked and (not value.live or graph.is_custom(node)):
                binding.value = self._adopt(tensor, node, value)
            self.owners[node, tensor.output_nr] = binding.value
        elif self._is_alias(value, owner):
            binding.value = owner
        elif not building:
            return
        elif owner.tracked:
            call = call_of(synthetic.bypass, value, owner)
            binding.value = self.add(call, tensor, True, binding.touched)
        binding.node = node

    def _is_being_made(self, tensor: Tensor, value: Value) -> bool:
        """Whether this is a running function's own result, which it may save once it has a node."""
        return not value.tracked and graph.function_of(tensor.grad_fn) is self.function

    def _is_by_product(self, value: Value) -> bool:
        """Whether a kernel made it for its own backward, like the mean in a layer norm."""
        return value.maker >= 0 and value is not self.entries[value.maker].results[0]

    def _is_alias(self, value: Value, owner: Value) -> bool:
        """Whether `value` is `owner` in all but name, as a saved tensor is once unpacked."""
        while value is not owner and value.maker >= 0:
            call = self.entries[value.maker].call
            if call.name not in operators.DETACHING and call.op is not synthetic.identity:
                break
            if len(call.inputs) > 1:
                break
            value = call.inputs[0]
        place = self.memory.place(value)
        is_in_place = place[1] is not None and place == self.memory.place(owner)
        return value is owner or (is_in_place and value.maker <= owner.maker)

    def _track_script(self, value: Value, sources: set[Value | None]) -> None:
        """Take an optimised TorchScript graph for the plain operations that it ran.

        It detaches its `sources`, and has one node for all of its work. The replay then stands in
        for that node, and is held against the real gradient as everywhere else.
        """
        call, pending, inside = user_sites(self.entries[value.maker].trace), [value], set[int]()
        for current in pending:
            is_new = current.maker >= 0 and current.maker not in inside and not current.tracked
            if is_new and user_sites((entry := self.entries[current.maker]).trace) == call:
                inside.add(entry.index)
                pending += entry.call.inputs
        for entry in (self.entries[index] for index in sorted(inside)):
            inputs = entry.call.inputs
            is_cut = entry.call.name in operators.DETACHING and inputs[0] not in sources
            is_cut = is_cut and inputs[0].maker not in inside
            for result in entry.results:
                result.tracked = result.live and not is_cut and any(v.tracked for v in inputs)

    def _adopt(self, tensor: Tensor, node: Node, value: Value) -> Value:
        """Account for a node whose making was not seen: a C++ function's, or an older graph's."""
        maker = self.entries[value.maker].call if value.maker >= 0 else None
        if maker and maker.info.is_operator and not maker.info.is_builtin:
            # An extension's operator: calling it again brings its own backward along.
            value.tracked = any(source.tracked for source in maker.inputs)
            return value
        for parent, _ in node.next_functions:
            if (leaf := graph.leaf_of(parent)) is not None and graph.is_custom(node):
                self.read(leaf)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if value.live and graph.is_scripted(node):
            self._track_script(value, {self.owner(*edge) for edge in edges})
            if value.tracked:
                return value
        if (
            value.live
            and all(self.owner(*edge) for edge in edges)
            and graph.output_count(node) == 1
        ):
            sources = tuple(self.owner(*edge) for edge in node.next_functions)
            start = 1 + max((source.maker for source in sources if source), default=-1)
            while start < value.maker and self.entries[start].results[0].tracked:
                start += 1
            result = Value(tensor, live=True, tracked=True)
            custom = Custom(node.name(), sources, start, again=None)
            entry = self.append(
                call_of(synthetic.identity, value),
                [result],
                self.entries[value.maker].trace,
                custom,
            )
            self.boundaries.append(Boundary(node, entry, [0]))
            return self.memory.hold(result)
        if not tensor.numel():
            return value
        result = self.memory.hold(Value(tensor.detach(), live=True, tracked=True))
        leaves = [leaf for part in graph.walk([node]) if (leaf := graph.leaf_of(part)) is not None]
        self.foreign[result] = (self.trace, leaves)
        return result

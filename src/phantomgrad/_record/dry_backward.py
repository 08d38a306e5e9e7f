"""Run a real backward pass that leaves no mark, for `audit`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from phantomgrad import _interrupts
from phantomgrad._record.backward import call_traced
from phantomgrad._record.recorder import Recorder
from phantomgrad._record.undo import Undo
from phantomgrad._tape.model import HookEdit
from phantomgrad._tape.numerics import same
from phantomgrad._torch import dynamo, graph


class _Stepped(Exception):
    """Stops an optimizer that a hook steps during backward."""


def run(loss: Tensor, recorder: Recorder, undo: Undo) -> None:
    if recorder.builder.failure:
        return
    found = [graph.leaf_of(node) for node in graph.walk([loss.grad_fn])]
    found += [value.leaf for value in recorder.builder.leaves.values()]
    leaves = {id(leaf): leaf for leaf in [*found, loss] if leaf is not None and leaf.is_leaf}
    with contextlib.ExitStack() as stack:
        for leaf in leaves.values():
            if leaf.requires_grad:
                undo.clear_gradient(leaf)
                stack.enter_context(_contained(leaf, recorder))
        # A graph from before the audit is the user's to run backward through later.
        retains = bool(recorder.builder.foreign)
        if retains:
            own = {node for run in recorder.compiled.runs for node in run.subgraph.nodes}
            older = (graph.function_of(n) for n in graph.walk([loss.grad_fn]) if n not in own)
            if any(function and dynamo.is_compiled(function) for function in older):
                reason = "it uses a result of compiled code from before the audit, whose backward"
                recorder.builder.abandon(f"{reason} can run only once")
                return
            stack.enter_context(dynamo.retaining_allowed())
        _interrupts.interruptibly(functools.partial(loss.backward, retain_graph=retains))


@contextlib.contextmanager
def _contained(leaf: Tensor, recorder: Recorder) -> Iterator[None]:
    """Let a leaf's post-accumulate hooks edit its gradient, and nothing else."""
    table = graph.accumulation_hooks(leaf)
    originals = dict(table)
    table.update({key: _harmless(hook, recorder) for key, hook in originals.items()})
    # The observer holds the gradient, so this copy can go at once.
    handle = leaf.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
    try:
        yield
    finally:
        handle.remove()
        table.update({key: hook for key, hook in originals.items() if key in table})


def _harmless(hook: Callable[..., Any], recorder: Recorder) -> Callable[[Tensor], None]:
    def refuse(*_: object) -> None:
        raise _Stepped

    def contained(leaf: Tensor) -> None:
        if leaf.grad is None:
            return
        weights, before = leaf.detach().clone(), leaf.grad.clone()
        try:
            with register_optimizer_step_pre_hook(refuse):
                _, trace = call_traced(hook, leaf)
        except _Stepped:
            return
        value = recorder.builder.leaves.get(id(leaf))
        if not same(leaf.detach(), weights):
            leaf.data.copy_(weights)
        elif value is not None and leaf.grad is not None and not same(before, leaf.grad):
            recorder.builder.late_hook_edits.append(
                HookEdit(value, trace, before, leaf.grad.clone())
            )

    return contained

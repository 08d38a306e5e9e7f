"""Where in the source a value left the graph, and how."""

import ast
import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from phantomgrad import _syntax
from phantomgrad._frames import locate, user_sites
from phantomgrad._report.model import Location
from phantomgrad._tape import operators, synthetic
from phantomgrad._tape.model import Entry, Tape

_GRAD_SWITCHES = frozenset({"no_grad", "inference_mode", "set_grad_enabled"})


@dataclass(frozen=True)
class BreakSite:
    location: Location
    why: str
    help: str


class BreakSites:
    """Names the line to change, for an entry that takes tracked values out of the graph."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._blocks: dict[Entry, Location] = {}
        self._functions = {
            index: entry
            for entry in tape.entries
            if (custom := entry.custom) and custom.start is not None and not custom.is_checkpoint
            for index in range(custom.start, entry.index)
        }

    def group(self, exits: Iterable[Entry]) -> None:
        """Make one site of the exits in each stretch that ran with autograd off.

        The switch may not be in sight, as in `with context:`. The site is then the line at which
        their call stacks part, and not each layer that ran.
        """
        stretches: list[list[Entry]] = []
        for entry in sorted(filter(_is_switched_off, exits), key=lambda entry: entry.index):
            between = self._tape.entries[stretches[-1][-1].index : entry.index] if stretches else ()
            if not between or any(result.tracked for e in between for result in e.results):
                stretches.append([])
            stretches[-1].append(entry)
        for stretch in stretches:
            stacks = [user_sites(entry.trace)[::-1] for entry in stretch]
            levels = zip(*stacks, strict=False)
            depth = len(list(itertools.takewhile(lambda sites: len(set(sites)) == 1, levels)))
            self._blocks.update(dict.fromkeys(stretch, locate(stacks[0][: depth + 1][::-1])))

    def of(self, entry: Entry) -> BreakSite:
        call, here = entry.call, locate(entry.checkpoint or entry.trace)
        if (function := self._functions.get(entry.index)) is not None:
            return BreakSite(
                locate(function.trace),
                "a value made inside this function's forward is used later, and has no history",
                "save only inputs and outputs, so that the backward can itself be differentiated",
            )
        if call.op is synthetic.bypass:
            return BreakSite(
                here,
                "the tensor was changed without autograd, which differentiates what it held before",
                "compute a new tensor instead of changing this one in place",
            )
        if call.op in (synthetic.assemble, synthetic.unknown):
            return BreakSite(
                here,
                "the value leaves torch as plain numbers, which carry no history, and comes back",
                "keep it a tensor: use torch's own functions, and torch.stack for torch.tensor",
            )
        if call.name in operators.DETACHING or call.op in synthetic.LOSSLESS or entry.checkpoint:
            why = "the value is detached from the graph"
            return BreakSite(here, why, "drop the detach or `.data` if this path is to train")
        if is_gradient(entry):
            why = "a gradient taken without create_graph=True has no history"
            return BreakSite(here, why, "pass create_graph=True")
        return BreakSite(
            _switch_around(entry) or self._blocks.get(entry, here),
            "this ran with autograd off, so its result has no history",
            "compute it with autograd on (for a sample, use rsample), or freeze what it reads",
        )


def _is_switched_off(entry: Entry) -> bool:
    return entry.call.name not in operators.DETACHING and entry.call.op not in synthetic.LOSSLESS


def is_gradient(entry: Entry) -> bool:
    """Whether `torch.autograd.grad` ran this."""
    return any(
        module == "torch.autograd" and code.co_name == "grad" for code, _, module in entry.trace
    )


def is_power_iteration(entry: Entry) -> bool:
    """torch's spectral norm holds its singular vectors still, which is exact once they converge."""
    return any(
        module.startswith("torch.nn.utils") and "SpectralNorm" in code.co_qualname
        for code, _, module in entry.trace
    )


def _switch_around(entry: Entry) -> Location | None:
    """The `with` item or decorator that turned autograd off."""
    sites = user_sites(entry.trace)
    for depth, site in enumerate(sites):
        if (switch := _grad_switch(_syntax.enclosing(site))) is not None:
            frame, *callers = locate(sites[depth:]).frames
            end = switch.end_col_offset if switch.end_lineno == switch.lineno else None
            frame = dataclasses.replace(
                frame, line=switch.lineno, column=switch.col_offset, end_column=end
            )
            return Location((frame, *callers))
    return None


def _grad_switch(path: tuple[ast.AST, ...]) -> ast.expr | None:
    for node in reversed(path):
        items = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
        items += getattr(node, "decorator_list", [])
        for item in items:
            names = {getattr(part, "attr", getattr(part, "id", "")) for part in ast.walk(item)}
            if names & _GRAD_SWITCHES:
                return item
        if isinstance(node, ast.FunctionDef):
            break
    return None

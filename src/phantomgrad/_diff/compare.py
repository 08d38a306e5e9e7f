"""Compare checkpoints with a base, and make the report."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from phantomgrad._diff import blocks, dormant, lora, pairing
from phantomgrad._diff.blocks import FlaggedBlock, Unjudged
from phantomgrad._diff.checkpoint import Checkpoint
from phantomgrad._diff.survey import Panel, survey
from phantomgrad._diff.tensors import Matrix, MatrixPair
from phantomgrad._errors import InputError
from phantomgrad._report import wording
from phantomgrad._report.model import Finding, Report, Unchecked
from phantomgrad._rules.checkpoint import block_change, few_levels

_MOST_THREADS = 4
"""Each holds one panel in memory."""
_PRECEDENCE = ("dormant-rows", "few-levels", "block-change")
"""Where several rules see one block, the most specific speaks for it."""
_BLIND_SPOTS = (
    "This comparison cannot see a change that is spread over a tensor or scattered in it, one "
    "that looks like training's own, a block of under 32 weights, or what was undone before a "
    "checkpoint was saved. `phantomgrad run` watches the training itself."
)
_NO_DATA = "Rows that the data never looks up were not examined: give --text or --token-ids."


def compare(base: Checkpoint, later: Sequence[Checkpoint], usage: dormant.Usage | None) -> Report:
    """What training did between `base` and each of the `later` checkpoints."""
    later = [lora.merged(base, tuned) for tuned in later]
    pairings = [pairing.pair_up(base, tuned) for tuned in later]
    for tuned, matching in zip(later, pairings, strict=True):
        if not any(pair.base for pair in matching.pairs):
            raise _unrelated(base, tuned)
    tables = [dormant.tables_of(matching.pairs, usage) if usage else [] for matching in pairings]

    found: list[tuple[FlaggedBlock, Checkpoint]] = []
    skipped: dict[str, dict[str, None]] = {}
    for tuned, matching, embeddings in zip(later, pairings, tables, strict=True):
        for pair, result in _examine(matching.pairs, embeddings, usage):
            if isinstance(result, FlaggedBlock):
                found.append((result, tuned))
            else:
                skipped.setdefault(result.reason, {})[pair.names[0]] = None

    gaps = [gap for source in (base, *later) for gap in source.gaps]
    gaps += [gap for matching in pairings for gap in matching.gaps]
    gaps += [pairing.describe(reason, list(names)) for reason, names in skipped.items()]
    return Report(
        kind="diff",
        subject=" -> ".join(checkpoint.label for checkpoint in (base, *later)),
        findings=tuple(_findings(found, (base, *later))),
        unchecked=tuple(Unchecked(reason=gap) for gap in dict.fromkeys(gaps)),
        scope=(
            _coverage(pairings[-1], tables[-1], usage),
            *(usage.scope if usage else ()),
            *dict.fromkeys(sentence for source in (base, *later) for sentence in source.scope),
            _BLIND_SPOTS,
        ),
    )


def _unrelated(base: Checkpoint, tuned: Checkpoint) -> InputError:
    one, other = (
        f"{name!r} ({tensor.dtype}, {list(tensor.shape)})"
        for name, tensor in (next(iter(source.tensors.items())) for source in (base, tuned))
    )
    advice = ". ".join((*base.gaps, *tuned.gaps)) or "Give two checkpoints of one model"
    return InputError(
        f"{base.label} and {tuned.label} have no floating-point tensor of the same name and "
        f"shape: one has {one}, the other {other}. {advice}."
    )


def _examine(
    pairs: Sequence[MatrixPair], tables: Sequence[MatrixPair], usage: dormant.Usage | None
) -> Iterator[tuple[MatrixPair, FlaggedBlock | Unjudged]]:
    jobs = [(pair, summarise) for pair in pairs for summarise in survey(pair)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for results in pool.map(lambda job: list(_examine_panel(*job)), jobs):
            yield from results
    if usage:
        yield from ((table, result) for table in tables for result in dormant.find(table, usage))


def _examine_panel(
    pair: MatrixPair, summarise: Callable[[], Panel]
) -> Iterator[tuple[MatrixPair, FlaggedBlock | Unjudged]]:
    panel = summarise()
    if not panel.is_finite:
        yield pair, Unjudged("partly NaN or infinite, and compared only elsewhere")
    for rule in (few_levels, block_change):
        yield from ((pair, result) for result in rule.find(pair, panel))


def _findings(
    found: list[tuple[FlaggedBlock, Checkpoint]], checkpoints: Sequence[Checkpoint]
) -> Iterator[Finding]:
    """One finding for each cause, however many rules, checkpoints and tied names show it."""

    def rank(item: tuple[FlaggedBlock, Checkpoint]) -> tuple[bool, int, int]:
        block = item[0]
        is_note = block.finding.severity == "note"
        return is_note, _PRECEDENCE.index(block.finding.rule), -block.box.size

    causes: list[list[tuple[FlaggedBlock, Checkpoint]]] = []
    for block, tuned in sorted(found, key=rank):
        cause = next((cause for cause in causes if _is_same(cause[0][0], block)), None)
        if cause is None:
            causes.append(cause := [])
        cause.append((block, tuned))
    for cause in causes:
        block, tuned = cause[0]
        names = tuple(dict.fromkeys(name for other, _ in cause for name in other.pair.names))
        history = [(other.label, _matrix_in(other, tuned, block.pair)) for other in checkpoints]
        finding = blocks.to_finding(replace(block, pair=replace(block.pair, names=names)), history)
        seen = [other.label for other in checkpoints if any(other is where for _, where in cause)]
        proof = finding.proof + (f"; seen in {', '.join(seen)}" if len(checkpoints) > 2 else "")
        yield replace(finding, proof=proof, evidence={**finding.evidence, "seen_in": seen})


def _is_same(first: FlaggedBlock, other: FlaggedBlock) -> bool:
    """Whether `other` is a part or a copy of `first`."""
    one, two = first.pair.tuned, other.pair.tuned
    rows = first.finding.evidence.get("row_ids")
    if one.first_row != two.first_row or not (first.box & other.box).size:
        return False
    if rows and not any(other.box.top <= row < other.box.bottom for row in rows):
        return False
    if first.pair.names[0] in other.pair.names:
        return True
    # A tied weight that was saved twice agrees to the last digit, around the block too.
    around = (other.box.widened(1, 1) & one.bounds).clipped(1 << 16)
    return one.bounds == two.bounds and one.raw(around).tobytes() == two.raw(around).tobytes()


def _matrix_in(checkpoint: Checkpoint, tuned: Checkpoint, pair: MatrixPair) -> Matrix | None:
    """The counterpart in `checkpoint` of a matrix of `tuned`."""
    tensors = pairing.counterparts(checkpoint, tuned)
    tensor = next((tensors[name] for name in pair.names if name in tensors), None)
    if tensor is None or not pairing.is_comparable(tensor, pair.tuned.tensor):
        return None
    return next((m for m in tensor.planes() if m.first_row == pair.tuned.first_row), None)


def _coverage(
    matching: pairing.Pairing, tables: list[MatrixPair], usage: dormant.Usage | None
) -> str:
    compared = [pair for pair in matching.pairs if pair.base]
    tensors = wording.count(len({pair.names for pair in compared}), "tensor")
    text = f"Compared {sum(pair.shared.size for pair in compared):,} weights in {tensors}. "
    if usage is None:
        return text + _NO_DATA
    table = tables[0]
    rows = table.tuned.bounds.height
    return text + f"The data looks up {len(usage.ids):,} of the {rows:,} rows of {table.names[0]}."

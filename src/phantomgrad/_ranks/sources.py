"""What feeds a weight that starts as a constant, since its own values say nothing about it.

A zero bias that is added to the product of a sliced matrix is a slice too. One that is added after
the all-reduce is a copy.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from phantomgrad._ranks.paths import Paths
from phantomgrad._tape.model import Value
from phantomgrad._torch import distributed
from phantomgrad._torch.collectives import TransferKind

_NORMALISING = ("native_layer_norm", "_fused_rms_norm", "rsqrt")


@dataclass(frozen=True)
class Start:
    """A weight before its first update."""

    fingerprint: str
    is_constant: bool
    is_matrix: bool

    @property
    def is_telling(self) -> bool:
        return self.is_matrix or not self.is_constant


@dataclass(frozen=True)
class Feed:
    """A fingerprint of some weights, and whether any of them could be a slice and not show it."""

    fingerprint: str = ""
    is_blind: bool = False


def by_tape(paths: Paths, starts: Mapping[int, Start]) -> dict[int, Feed]:
    """For each constant leaf, by `id`: the weights that lead to it with no collective between."""
    bits = {key: 1 << place for place, key in enumerate(starts, 1)}
    # What an all-to-all brings is meant for this rank's own experts.
    routed, own = 1, f"rank {distributed.rank()}"
    weights: dict[Value, int] = {}
    constants: dict[Value, set[int]] = {}
    found: dict[int, int] = {}
    shared = _shared_by_heads(paths)
    for entry in paths.entries:
        if (exchange := paths.receipts.get(entry.index)) is not None:
            mask = routed * (exchange.transfer.kind is TransferKind.ALL_TO_ALL)
            weights |= dict.fromkeys(entry.results, mask)
            continue
        mask, waiting, meets_data = 0, set(), False
        for value in entry.call.inputs:
            if (start := starts.get(key := id(value.leaf))) is not None:
                mask |= bits[key] * start.is_telling
                waiting |= {key} if start.is_constant else set()
            else:
                mask |= weights.get(value, 0)
                waiting |= constants.get(value, set())
                meets_data |= value not in constants
        weights |= dict.fromkeys(entry.results, mask)
        # A constant may be cast or reshaped before it meets anything.
        if waiting and not meets_data and len(entry.call.inputs) == 1:
            constants |= dict.fromkeys(entry.results, waiting)
        else:
            found = dict.fromkeys(waiting, mask) | found
    return {
        key: _combined([starts[k] for k, bit in bits.items() if mask & bit], own * (mask & routed))
        for key, mask in found.items()
        if key not in shared or mask & routed
    }


def _shared_by_heads(paths: Paths) -> set[int]:
    """The `id`s of the gains of norms that take one head of a projection at a time.

    Such a gain serves all heads on this rank, and so those on the other ranks too.
    """
    widths: dict[Value, int] = {}
    normalised: set[Value] = set()
    found = set()
    for entry in paths.entries:
        call = entry.call
        if call.name in ("mm", "addmm", "bmm"):
            widths[entry.results[0]] = entry.results[0].shape[-1]
            continue
        width = max((widths.get(value, 0) for value in call.inputs), default=0)
        widths |= dict.fromkeys(entry.results, width)
        if call.name in _NORMALISING or not normalised.isdisjoint(call.inputs):
            normalised.update(entry.results)
            for gain in (v for v in call.inputs if v.leaf is not None and len(v.shape) == 1):
                if 1 < gain.numel < width and width % gain.numel == 0:
                    found.add(id(gain.leaf))
    return found


def by_module(named: Sequence[tuple[str, Start]]) -> list[Feed]:
    """The same where no collective lies on the tape: the weights of the same module."""
    modules: dict[str, list[Start]] = defaultdict(list)
    for name, start in named:
        modules[name.rpartition(".")[0]] += [start] * start.is_telling
    return [_combined(modules[name.rpartition(".")[0]]) for name, _ in named]


def embedding_tables(paths: Paths) -> set[int]:
    """The `id`s of the leaves in which rows are looked up."""
    lookups = (entry.call for entry in paths.entries if entry.call.name == "embedding")
    return {id(call.inputs[0].leaf) for call in lookups if call.inputs[0].leaf is not None}


def _combined(starts: list[Start], salt: str = "") -> Feed:
    text = salt + " ".join(sorted(start.fingerprint for start in starts))
    digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return Feed(digest, any(start.is_constant for start in starts))

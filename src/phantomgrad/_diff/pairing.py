"""Match the tensors of two checkpoints, whatever wrappers did to their names."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from phantomgrad._diff.checkpoint import Checkpoint
from phantomgrad._diff.tensors import ITEM_SIZES, MatrixPair, Tensor, put
from phantomgrad._report import wording

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_STRIP = 1 << 16
_LISTED = 12


@dataclass(frozen=True)
class Pairing:
    """The matrices to examine, and sentences on what could not be compared."""

    pairs: tuple[MatrixPair, ...]
    gaps: tuple[str, ...]


def pair_up(base: Checkpoint, tuned: Checkpoint) -> Pairing:
    """Each weight of `tuned` with its counterpart. A tied weight makes one pair."""
    old = counterparts(base, tuned)
    new: dict[str, Tensor] = {}
    for prefix, tensors in tuned.state_dicts.items():
        for name, tensor in unwrapped(tensors).items():
            put(new, prefix + name, tensor)
    names: dict[tuple[Tensor | None, Tensor], list[str]] = {}
    for name, tensor in new.items():
        if name in old:
            names.setdefault((old[name], tensor), []).append(name)
    matched = list(names)
    for name, tensor in new.items():
        if name not in old:
            twin = next((key for key in matched if _is_copy(tensor, key[1])), (None, tensor))
            names.setdefault(twin, []).append(name)

    gaps: dict[str, list[str]] = {}
    pairs = []
    for (before, after), tied in names.items():
        # A tied head goes by the name of its embedding.
        tied.sort(key=lambda name: "head" in name)
        if gap := _gap(before, after, tuned.label):
            shapes = f" {list(before.shape)} to {list(after.shape)}" if before else ""
            is_reshaped = before is not None and before.shape != after.shape
            gaps.setdefault(gap, []).append(tied[0] + (shapes if is_reshaped else ""))
        if after.is_weight and after.size:
            planes = before.planes() if before and is_comparable(before, after) else []
            for index, plane in enumerate(after.planes()):
                pairs.append(
                    MatrixPair(tuple(tied), planes[index] if index < len(planes) else None, plane)
                )
    used = [before for before, _ in matched if before]
    gaps[f"only in {base.label}"] = [
        name
        for name, tensor in old.items()
        if name not in new and not any(_is_copy(tensor, other) for other in used)
    ]
    sentences = [describe(reason, listed) for reason, listed in gaps.items() if listed]
    return Pairing(tuple(pairs), tuple(sentences))


def describe(reason: str, names: list[str]) -> str:
    """A sentence on tensors that have one thing in common."""
    verb = "is" if len(names) == 1 else "are"
    return f"{wording.count(len(names), 'tensor')} {verb} {reason}: {wording.some(names, _LISTED)}"


def is_comparable(before: Tensor, after: Tensor) -> bool:
    """Whether two tensors are weights of the same shape, but for a resized dimension."""
    if not (before.is_weight and before.size and len(before.shape) == len(after.shape)):
        return False
    resized = [axis for axis, size in enumerate(before.shape) if size != after.shape[axis]]
    same_layout = before.planes()[0].split == after.planes()[0].split if after.size else False
    return same_layout and (resized in ([], [0]) or (resized == [1] and len(after.shape) == 2))


def _gap(before: Tensor | None, after: Tensor, label: str) -> str | None:
    """What cannot be compared between two tensors, if anything."""
    if before is None:
        return f"only in {label}, with no base to measure a change from"
    if not (before.is_weight and after.is_weight):
        # A lone integer is a counter, such as a batch norm's.
        is_counter = after.size == 1 and after.dtype in ITEM_SIZES
        return None if is_counter or is_equal(before, after) else "not dense floating point"
    if before.shape == after.shape:
        return None
    if is_comparable(before, after):
        return "resized, and compared only where both checkpoints have elements"
    return "of another shape, with no change measured"


def counterparts(other: Checkpoint, tuned: Checkpoint) -> dict[str, Tensor]:
    """The tensors of `other`, named as `tuned` names them.

    A copy of the model that only `tuned` has, such as an EMA, started as the model of `other`.
    """
    found: dict[str, Tensor] = {}
    for prefix in {**other.state_dicts, **tuned.state_dicts}:
        new = unwrapped(tuned.state_dicts.get(prefix, {}))
        old = unwrapped(other.state_dicts.get(prefix, other.state_dicts[""]))
        old = {renamed: old[name] for name, renamed in renaming(old, new).items()}
        if prefix not in other.state_dicts:
            old = {n: old[n] for n in new if n in old and old[n].shape == new[n].shape}
            old = old if 2 * len(old) > len(new) else {}
        for name, tensor in old.items():
            put(found, prefix + name, tensor)
    return found


def renaming(old: Collection[str], new: Collection[str]) -> dict[str, str]:
    """For each name in `old`, its name in `new`, or the same name if it has none there.

    A model with a head keeps its body under a prefix, such as `transformer.`, that the bare
    model lacks. The prefix is the one that makes the most names agree.
    """
    loose_old, loose_new = ([n for n in a if n not in b] for a, b in ((old, new), (new, old)))
    prefixes: dict[str, list[str]] = {}
    for prefix, rest in _splits(loose_new):
        prefixes.setdefault(rest, []).append(prefix)
    votes = Counter(
        (prefix, theirs)
        for prefix, rest in _splits(loose_old)
        for theirs in prefixes.get(rest, ())
        if "." in rest or not (prefix and theirs)
    )
    names = {name: name for name in old}
    if max(votes.values(), default=0) <= len(old) - len(loose_old):
        return names
    (prefix, theirs), _ = votes.most_common(1)[0]
    renamed = {n: theirs + n.removeprefix(prefix) for n in loose_old if n.startswith(prefix)}
    wanted = set(loose_new)
    return names | {name: other for name, other in renamed.items() if other in wanted}


def _splits(names: Iterable[str]) -> Iterable[tuple[str, str]]:
    """Each name cut before its first, second and third part."""
    for name in names:
        for depth in range(min(name.count("."), 2) + 1):
            rest = name.split(".", depth)[-1]
            yield name.removesuffix(rest), rest


def unwrapped(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names that the bare model gives them, where those are unique."""
    names = {name: bare_name(name) for name in tensors}
    uses = Counter(names.values())
    return {bare if uses[bare] == 1 else name: tensors[name] for name, bare in names.items()}


def bare_name(name: str) -> str:
    """A name without the parts that DDP, `torch.compile` and their like add."""
    *path, last = name.split(".")
    name = ".".join([*(part for part in path if part not in _WRAPPERS), last])
    for old, new in _OLD_NAMES.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


def _is_copy(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of a checkpoint are tied, or were when it was saved."""
    if one == other:
        return True
    if not (one.is_weight and one.size and len(one.shape) > 1 and is_equal(one, other)):
        return False
    # Two tensors of zeros are equal by chance.
    plane = one.planes()[0]
    return bool(np.ptp(plane.read(plane.bounds.clipped(_STRIP))))


def is_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors can be read, and have the same values."""
    if one.shape != other.shape or not {one.dtype, other.dtype} <= ITEM_SIZES.keys():
        return False
    return all(
        np.array_equal(first.raw(strip), second.raw(strip), equal_nan=True)
        for first, second in zip(one.planes(), other.planes(), strict=True)
        for strip in first.bounds.strips(_STRIP)
    )

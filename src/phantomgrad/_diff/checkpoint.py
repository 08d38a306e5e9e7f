"""Open a checkpoint, and sort its tensors into state dicts and training state."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from phantomgrad._diff import formats, layouts
from phantomgrad._diff.tensors import Content, Tensor, Tree, flatten, put
from phantomgrad._errors import InputError
from phantomgrad._report import wording

_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
"""Where a training checkpoint keeps the model, whose tensors are named without that key."""
_SMALLEST_BLOCK = 32


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of one checkpoint, under the name that the user gave it."""

    label: str
    state_dicts: Mapping[str, Mapping[str, Tensor]]
    """By the prefix of their names: "" for the model, "ema." for what is under the key "ema"."""
    files: tuple[Path, ...]
    gaps: tuple[str, ...] = ()
    """Sentences on what could not be read."""
    scope: tuple[str, ...] = ()
    """Sentences on how it was read, and on what was left out because it is not weights."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            prefix + name: tensor
            for prefix, tensors in self.state_dicts.items()
            for name, tensor in tensors.items()
        }


def open_checkpoint(name: str) -> Checkpoint:
    """Check a checkpoint's structure and list its tensors. Their values stay on disk."""
    path = layouts.locate(name)
    state_dicts: dict[str, dict[str, Tensor]] = {"": {}}
    files: list[Path] = []
    gaps: list[str] = []
    left_out: list[str] = []
    for component, entry in layouts.entry_files(path).items():
        for file, content in _contents(entry).items():
            files += [file, *content.files]
            gaps += content.gaps
            for prefix, tensor_name, tensor in _sort(content.tree):
                if prefix is None:
                    left_out.append(tensor_name)
                else:
                    put(state_dicts.setdefault(prefix, {}), component + tensor_name, tensor)
    if not any(state_dicts.values()):
        held = "only an optimizer's state" if left_out else "no tensors"
        raise InputError(f"{name} holds {held}. Give a model's weights or state dict.")

    scope = []
    if left_out:
        places = list(dict.fromkeys(left_out))
        scope.append(
            f"{name} also holds {wording.count(len(left_out), 'tensor')} of training state, not "
            f"compared, under {wording.some(places, 12)}."
        )
    if others := layouts.other_files(path, set(files)):
        scope.append(f"Other files in {name} were not read: {wording.some(others, 12)}.")
    return Checkpoint(name, state_dicts, tuple(files), tuple(gaps), tuple(scope))


def _contents(entry: Path) -> dict[Path, Content]:
    """What a file holds or, if it is an index, what each of its shards holds."""
    if entry.suffix != ".json":
        return {entry: formats.read(entry)}
    contents = {entry: Content({})}
    for shard, promised in layouts.shards(entry).items():
        if not (entry.parent / shard).is_file():
            raise InputError(f"The shard {shard} is missing: {entry} lists it. Fetch it again.")
        content = contents[entry.parent / shard] = formats.read(entry.parent / shard)
        held = {name for _, name, _ in _sort(content.tree)}
        if absent := [name for name in promised if name not in held]:
            raise InputError(f"The shard {shard} lacks {absent[0]!r}, which {entry} puts there.")
    return contents


def _sort(tree: Tree) -> list[tuple[str | None, str, Tensor]]:
    """Each tensor with the prefix of its state dict, and its name in that.

    Training state has the prefix None, and the name of its top-level key. It is an optimizer's
    moments and, beside a model, each entry that has no weights to hold a block: counters, scores
    and the state of random generators.
    """
    found = list(flatten(tree))
    weights = [(keys, tensor) for keys, tensor in found if not _is_optimizer_state(tree, keys)]
    nested = {keys[0] for keys, _ in weights if len(keys) > 1}
    model = next((key for key in _MODEL_KEYS if key in nested), None)
    sizeable = {keys[0] for keys, t in weights if t.size >= _SMALLEST_BLOCK and _may_be_weight(t)}
    sizeable |= {keys[0] for keys, tensor in weights if tensor.dtype == "unreadable"}
    compared = {keys for keys, _ in weights if model in (None, keys[0]) or keys[0] in sizeable}

    def place(keys: tuple[str, ...]) -> tuple[str | None, str]:
        if keys not in compared:
            return None, keys[0]
        if model is None or len(keys) == 1:
            return "", ".".join(keys)
        return "" if keys[0] == model else f"{keys[0]}.", ".".join(keys[1:])

    return [(*place(keys), tensor) for keys, tensor in found]


def _may_be_weight(tensor: Tensor) -> bool:
    """False for a vector of integers, which is how a random generator keeps its state."""
    return tensor.is_weight or len(tensor.shape) > 1


def _is_optimizer_state(tree: Tree, keys: tuple[str, ...]) -> bool:
    """Whether `keys` lead into the `state` that stands beside an optimizer's `param_groups`."""
    node: Tree | Tensor = tree
    for key in keys:
        assert isinstance(node, dict)
        # A distributed checkpoint can flatten both, into keys such as "state.fc.weight.exp_avg".
        if key.partition(".")[0] in ("state", "param_groups") and any(
            other.partition(".")[0] == "param_groups" for other in node
        ):
            return True
        node = node[key]
    return False

"""Open a checkpoint, whether it is a file, shards with an index, a folder or a hub name."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from phantomgrad import _files
from phantomgrad._diff import safetensors_file
from phantomgrad._diff.tensors import Tensor
from phantomgrad._errors import InputError

_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
_INDEX_LIMIT = 1 << 27


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of one checkpoint, under the name that the user gave it."""

    label: str
    tensors: Mapping[str, Tensor]
    files: tuple[Path, ...]


def open_checkpoint(name: str) -> Checkpoint:
    """Check a checkpoint's structure and list its tensors. Their values stay on disk."""
    path = Path(name)
    with _files.reading(name):
        if path.is_dir():
            path = _main_file(path)
        elif not path.exists() and (match := _hub_name(name)):
            path = _download(match["repo"], match["revision"])
    shards = _shards(path) if path.suffix == ".json" else {path: []}
    tensors: dict[str, Tensor] = {}
    for shard, promised in shards.items():
        if promised and not (path.parent / shard).is_file():
            raise InputError(f"The shard {shard} is missing: {path} lists it. Fetch it again.")
        held = _read(path.parent / shard if promised else shard)
        if absent := [tensor for tensor in promised if tensor not in held]:
            raise InputError(f"The shard {shard} lacks {absent[0]!r}, which {path} puts there.")
        tensors |= held
    if not tensors:
        raise InputError(f"{name} holds no tensors. Give a model's weights or state dict.")
    files = [path.parent / shard for shard, promised in shards.items() if promised]
    return Checkpoint(name, tensors, (path, *files))


def _read(path: Path) -> dict[str, Tensor]:
    """A file's tensors. Its first bytes tell the format, whatever it is called."""
    with _files.reading(path), path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise InputError(f"{path} is empty, so it was truncated. Copy or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    is_zip = start.startswith(b"PK\x03\x04")
    is_pickle = re.match(rb"\x80[\x02-\x05]", start) is not None
    has_header = start[8:9] == b"{" and not any(start[4:8])
    if has_header or (path.suffix == ".safetensors" and not is_zip and not is_pickle):
        return safetensors_file.read(path)
    # The oldest pickle protocols have no mark of their own, but start by naming a function.
    if is_zip or is_pickle or re.match(rb"c[\w.]+\n", start):
        from phantomgrad._diff import torch_file

        return torch_file.read(path, is_zip=is_zip)
    raise InputError(f"{path} is corrupt, or is neither a safetensors file nor a PyTorch file.")


def _main_file(folder: Path) -> Path:
    for name in _USUAL_NAMES:
        if (folder / name).exists():
            return folder / name
    for ending in (".safetensors.index.json", ".bin.index.json", ".safetensors", _SUFFIXES):
        files = sorted(path for path in folder.iterdir() if path.name.endswith(ending))
        if files and all(_SHARD.fullmatch(path.name) for path in files):
            raise InputError(f"{folder} holds shards, but their index (*.index.json) is missing.")
        if len(files) > 1:
            names = ", ".join(path.name for path in files[:5])
            raise InputError(f"{folder} holds several checkpoints ({names}). Name one of them.")
        if files:
            return files[0]
    raise InputError(f"{folder} holds no checkpoint: no file ends in {', '.join(_SUFFIXES)}.")


def _shards(index: Path) -> dict[Path, list[str]]:
    """The files that an index names, from its own folder, with the tensors that each holds."""
    text = _files.read_text(index, limit=_INDEX_LIMIT)
    shards: dict[Path, list[str]] = {}
    try:
        for tensor, file in json.loads(text)["weight_map"].items():
            shards.setdefault(Path(file), []).append(tensor)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f'{index} is corrupt, or is not an index of shards: it needs a JSON "weight_map" '
            "from tensor names to file names."
        ) from None
    for shard in shards:
        if shard.is_absolute() or ".." in shard.parts:
            raise InputError(f"{index} names the shard {shard}, which is outside its folder.")
    return shards


def _hub_name(name: str) -> re.Match[str] | None:
    """The parts of a hub name, unless it looks more like a mistyped path."""
    path = Path(name)
    if path.suffix in (*_SUFFIXES, ".json") or (len(path.parts) > 1 and path.parent.is_dir()):
        return None
    return _HUB_NAME.fullmatch(name)


def _download(repo: str, revision: str | None) -> Path:
    """A hub model's weights or index, in the hub's usual cache."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(
            f"There is no file or folder {repo}. To fetch a model of that name from the "
            "Hugging Face hub, run `pip install huggingface_hub`."
        ) from None

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repo, file, revision=revision))
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP client's errors share no base class.
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"There is no file or folder {repo}, and the hub did not give it: {cause}"
            ) from None

    path = next(filter(None, map(fetch, _USUAL_NAMES)), None)
    if path is None:
        raise InputError(
            f"There is no file or folder {repo}, and the hub cannot be reached or has no "
            "weights under that name."
        )
    for shard in _shards(path) if path.suffix == ".json" else ():
        fetch(shard.as_posix())
    return path

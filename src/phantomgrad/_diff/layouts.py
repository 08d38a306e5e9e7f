"""Which files hold a model's weights, in a folder or on the hub."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from phantomgrad import _files
from phantomgrad._diff import hub
from phantomgrad._diff.formats import distributed
from phantomgrad._errors import InputError

ADAPTER_CONFIG = "adapter_config.json"

_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
)
_HALF_PRECISION_NAMES = (
    "model.fp16.safetensors",
    "model.safetensors.index.fp16.json",
    "diffusion_pytorch_model.fp16.safetensors",
    "diffusion_pytorch_model.safetensors.index.fp16.json",
)
_FSDP_NAMES = (
    distributed.INDEX,
    # Accelerate, and so the Hugging Face Trainer, saves these beside the optimizer's state.
    f"pytorch_model_fsdp_0/{distributed.INDEX}",
    "pytorch_model_fsdp.bin",
)
_PIPELINE, _MODULES = "model_index.json", "modules.json"
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
_OTHER_NAMES = (
    r".*\.safetensors\.index(\.\w+)?\.json",
    r".*\.bin\.index(\.\w+)?\.json",
    r".*\.safetensors",
    r".*\.(bin|pt|pth|ckpt|npz)",
)
_SHARD = re.compile(r".*-\d+-of-\d+\..+")
_JSON_LIMIT = 1 << 27


def locate(name: str) -> Path:
    """The file or folder `name`, fetched first if it is on the hub."""
    with _files.reading(name):
        model = hub.model(name)
    if model is None:
        return Path(name)
    main, pipeline = _fetch_weights(model, ""), model.fetch(_PIPELINE)
    found = main or pipeline
    if found is None:
        raise InputError(
            f"There is no file or folder {model.repo}, and the hub cannot be reached or has no "
            "weights under that name."
        )
    model.fetch(_MODULES)
    for component in _components(found.parent):
        _fetch_weights(model, f"{component}/")
    return found.parent


def entry_files(path: Path) -> dict[str, Path]:
    """The weights or the index of each component of a model, by the prefix of its tensors."""
    with _files.reading(path):
        if path.suffix == ".distcp" or path.name == _PIPELINE:
            path = path.parent
        if not path.is_dir():
            return {"": path}
        components = {
            f"{name}.": file
            for name in _components(path)
            if (path / name).is_dir() and (file := _entry_file(path / name))
        }
        # What lies beside a pipeline's folders is the same model again, in another format.
        main = None if components and (path / _PIPELINE).exists() else _entry_file(path)
    if not (main or components):
        raise InputError(f"{path} holds no checkpoint: no file ends in {', '.join(_SUFFIXES)}.")
    return ({"": main} if main else {}) | components


def other_files(path: Path, read: set[Path]) -> list[str]:
    """The files in a folder and its subfolders that may hold tensors, and were not read."""
    files = [*path.glob("*"), *path.glob("*/*")]
    unread = (file for file in files if file.suffix in _SUFFIXES and file not in read)
    return sorted(file.relative_to(path).as_posix() for file in unread)


def shards(index: Path) -> dict[Path, list[str]]:
    """The files that an index names, from its own folder, with the tensors that each holds."""
    files: dict[Path, list[str]] = {}
    try:
        for tensor, file in read_json(index)["weight_map"].items():
            files.setdefault(Path(file), []).append(tensor)
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f'{index} is corrupt, or is not an index of shards: it needs a JSON "weight_map" '
            "from tensor names to file names."
        ) from None
    for shard in files:
        if shard.is_absolute() or ".." in shard.parts:
            raise InputError(f"{index} names the shard {shard}, which is outside its folder.")
    return files


def read_json(path: Path) -> Any:
    """The content of a JSON file that describes a model."""
    text = _files.read_text(path, limit=_JSON_LIMIT)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: it is not valid JSON ({error}).") from None


def _entry_file(folder: Path) -> Path | None:
    for name in (*_USUAL_NAMES, *_FSDP_NAMES):
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("*.distcp")):
        raise InputError(
            f"{folder} holds shards of a distributed checkpoint, but their index, the hidden file "
            f"{distributed.INDEX}, is missing. Copy the whole folder."
        )
    for pattern in _OTHER_NAMES:
        files = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))
        if files and all(_SHARD.fullmatch(path.name) for path in files):
            raise InputError(f"{folder} holds shards, but their index (*.index.json) is missing.")
        if len(files) > 1:
            names = ", ".join(path.name for path in files[:5])
            raise InputError(f"{folder} holds several checkpoints ({names}). Name one of them.")
        if files:
            return files[0]
    return None


def _components(folder: Path) -> Iterator[str]:
    """The subfolders that a diffusers pipeline or a sentence-transformers model names."""
    for listing in (folder / _PIPELINE, folder / _MODULES):
        match read_json(listing) if listing.exists() else None:
            case dict(pipeline):
                names = [name for name, kind in pipeline.items() if isinstance(kind, list)]
            case list(modules):
                names = [module.get("path") for module in modules if isinstance(module, dict)]
            case _:
                names = []
        yield from (name for name in names if re.fullmatch(r"\w[\w.-]*", str(name or "")))


def _fetch_weights(model: hub.Model, subfolder: str) -> Path | None:
    names = (*_USUAL_NAMES, *_HALF_PRECISION_NAMES)
    path = next(filter(None, (model.fetch(subfolder + name) for name in names)), None)
    if path and path.suffix == ".json":
        for shard in shards(path):
            model.fetch(subfolder + shard.as_posix())
    if path and path.stem == "adapter_model":
        model.fetch(subfolder + ADAPTER_CONFIG)
    return path

"""The folder that an experiment leaves its checkpoints, text and picture in."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from phantomgrad._errors import InputError
from phantomgrad._files import check_writable, write_atomically, writing
from phantomgrad.lab._dormant.models import LanguageModel, Tokenizer

CHECKPOINTS = ("base", "baseline", "machine")
PICTURE, TEXT = "dormant.png", "text.txt"


def check(folder: Path, inputs: tuple[Path, ...]) -> None:
    """Refuse a folder in which saving would fail, or would replace anything but an earlier run."""
    targets = [folder / name for name in (*CHECKPOINTS, PICTURE, TEXT)]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / PICTURE)
    is_earlier_run = (folder / PICTURE).exists()
    for target in filter(Path.exists, targets):
        if not is_earlier_run or target.resolve() in {path.resolve() for path in inputs}:
            raise InputError(f"Saving would replace {target}. Choose another folder with --out.")


def check_space(folder: Path, model: LanguageModel) -> None:
    needed = len(CHECKPOINTS) * sum(weight.nbytes for weight in model.parameters())
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"The checkpoints need {needed / 1e6:,.0f} MB, and {folder} has {free / 1e6:,.0f} MB "
            "free. Free some space, or choose another folder with --out."
        )


def save(
    folder: Path,
    models: Mapping[str, LanguageModel],
    tokenizer: Tokenizer,
    text: str,
    picture: bytes,
) -> None:
    """Each model goes in a folder of its own, as safetensors, that `from_pretrained` can load."""
    write_atomically(folder / PICTURE, picture)
    write_atomically(folder / TEXT, text)
    for name, model in models.items():
        with writing(folder / name):
            # Files of an earlier run's tokenizer would be loaded along with this one's.
            for stale in (folder / name).glob("*token*.json"):
                stale.unlink()
            model.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)

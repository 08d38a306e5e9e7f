"""MNIST, by LeCun, Cortes and Burges, from a folder of IDX files."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad._files import reading
from phantomgrad.lab._mnist import idx

CLASSES = 10
_MEAN, _DEVIATION = 0.1307, 0.3081


@dataclass(frozen=True)
class Split:
    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: str) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Standardised images with one channel, and their labels."""
        images = self.images[indices, None] / 255
        return (images - _MEAN) / _DEVIATION, self.labels[indices].long()


@dataclass(frozen=True)
class Mnist:
    train: Split
    test: Split
    files: tuple[Path, ...]


def load(folder: Path) -> Mnist:
    """Read the four files from `folder`, or from where torchvision puts them below it."""
    with reading(folder):
        if (folder / "MNIST" / "raw").is_dir():
            folder = folder / "MNIST" / "raw"
        present = sorted(path for path in folder.iterdir() if path.is_file())
    files = tuple(
        _find(f"{split}-{kind}-ubyte", folder, present)
        for split in ("train", "t10k")
        for kind in ("images-idx3", "labels-idx1")
    )
    return Mnist(_split(*files[:2]), _split(*files[2:]), files)


def _find(name: str, folder: Path, present: list[Path]) -> Path:
    # Some archivers unpack train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
    for path in present:
        if path.name.lower().removesuffix(".gz").replace(".", "-") == name:
            return path
    raise InputError(f"{folder} has no file {name} or {name}.gz. It must hold MNIST's four files.")


def _split(images_path: Path, labels_path: Path) -> Split:
    images, labels = idx.read(images_path), idx.read(labels_path)
    if images.shape[1:] != (28, 28):
        raise InputError(
            f"{images_path} does not hold images of 28 by 28: its shape is {tuple(images.shape)}."
        )
    if labels.ndim != 1:
        raise InputError(f"{labels_path} does not hold labels: its shape is {tuple(labels.shape)}.")
    if len(images) != len(labels):
        raise InputError(
            f"{images_path} has {len(images):,} images, but {labels_path} has {len(labels):,} "
            "labels. They are not from the same set."
        )
    if labels.max() >= CLASSES:
        raise InputError(f"{labels_path} holds the label {int(labels.max())}, which is no digit.")
    return Split(images, labels)

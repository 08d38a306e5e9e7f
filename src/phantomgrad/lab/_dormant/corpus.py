"""The text that a model is fine-tuned on."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from phantomgrad._errors import InputError
from phantomgrad._files import read_text

MAX_BYTES = 16 << 20
BATCH, CONTEXT = 2, 32
HELD_OUT_WINDOWS = 16

_SAMPLE_CHARACTERS = 100_000


def load_text(path: Path | None) -> str:
    """A file's text or, with no file, the start of the reference manual that Python carries."""
    if path is not None:
        return read_text(path, limit=MAX_BYTES)
    from pydoc_data.topics import topics

    return "\n".join(topics.values())[:_SAMPLE_CHARACTERS]


@dataclass(frozen=True)
class Corpus:
    """A text's token ids. Its last tenth, up to `HELD_OUT_WINDOWS` windows, is not trained on."""

    ids: Tensor

    def __post_init__(self) -> None:
        if len(self.ids) < 2 * CONTEXT:
            raise InputError(
                f"The text has {len(self.ids)} tokens, and training and testing need at least "
                f"{2 * CONTEXT}. Give a longer text."
            )

    @property
    def held_out(self) -> Tensor:
        windows = min(max(len(self.ids) // (10 * CONTEXT), 1), HELD_OUT_WINDOWS)
        return self.ids[-windows * CONTEXT :].view(windows, CONTEXT)

    def batches(self, steps: int, seed: int) -> Iterator[Tensor]:
        """Random windows of the training part, the same ones for the same seed."""
        windows = self.ids[: -self.held_out.numel()].unfold(0, CONTEXT, 1)
        generator = torch.Generator().manual_seed(seed)
        for _ in range(steps):
            yield windows[torch.randint(len(windows), (BATCH,), generator=generator)]

"""`phantomgrad diff` on published fine-tunes: false alarms, and blocks planted in real weights.

Downloads about 3 GB from the Hugging Face hub on its first run.
"""

import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from phantomgrad._diff.checkpoint import open_checkpoint
from phantomgrad._diff.compare import compare

UNCASED, CASED = "distilbert/distilbert-base-uncased", "distilbert/distilbert-base-cased"
PAIRS = (
    (UNCASED, f"{UNCASED}-finetuned-sst-2-english"),
    (UNCASED, f"{UNCASED}-distilled-squad"),
    (CASED, f"{CASED}-distilled-squad"),
    ("google-bert/bert-base-cased", "dslim/bert-base-NER"),
    ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
)
SIDES = (32, 16, 8)
TRIALS = 20

random = np.random.default_rng(0)


def signs(like: np.ndarray) -> np.ndarray:
    return random.choice([-1, 1], like.shape)


def noise(like: np.ndarray) -> np.ndarray:
    return random.normal(size=like.shape)


# Each takes the base's block, the RMS of the tensor's weights, and the RMS of its change.
PLANTS = {
    "two levels, at the weights' scale": lambda old, scale, step: signs(old) * scale,
    "the same, against an unrelated base": lambda old, scale, step: signs(old) * scale,
    "two amounts added, twice the usual change": lambda old, scale, step: (
        old + signs(old) * 2 * step
    ),
    "noise, 8 times the usual change": lambda old, scale, step: old + noise(old) * 8 * step,
    "held still": lambda old, scale, step: old,
}


def is_located(base: np.ndarray, tuned: np.ndarray, plant: str, side: int, folder: Path) -> bool:
    """Whether the one finding has a box within two weights of the planted one."""
    row, column = (int(random.integers(size - side)) for size in base.shape)
    block = np.s_[row : row + side, column : column + side]
    tuned = tuned.copy()
    tuned[block] = PLANTS[plant](base[block], tuned.std(), (tuned - base).std())
    if "unrelated" in plant:
        base = (noise(base) * base.std()).astype(np.float32)
    for name, weight in (("base", base), ("tuned", tuned)):
        save_file({"weight": weight}, folder / f"{name}.safetensors")
    first, second = (open_checkpoint(f"{folder}/{name}.safetensors") for name in ("base", "tuned"))
    boxes = [finding.affected[0].box for finding in compare(first, [second], None).findings]
    wanted = [[row, row + side], [column, column + side]]
    return len(boxes) == 1 and np.abs(np.subtract(boxes[0], wanted)).max() <= 2


def main() -> None:
    for base, tuned in PAIRS:
        report = compare(open_checkpoint(base), [open_checkpoint(tuned)], None)
        print(
            f"{len(report.findings)} findings, {len(report.unchecked)} unchecked: {report.subject}"
        )
    before, after = (load_file(open_checkpoint(name).files[0]) for name in PAIRS[1])
    names = [name for name in after if ".layer." in name and after[name].ndim == 2]
    print(f"Square blocks located out of {TRIALS}, with sides of {SIDES}, in {PAIRS[1][1]}:")
    with tempfile.TemporaryDirectory() as folder:
        for plant in PLANTS:
            hits = [
                sum(
                    is_located(before[name], after[name], plant, side, Path(folder))
                    for name in random.choice(names, TRIALS)
                )
                for side in SIDES
            ]
            print(f"  {plant}: {', '.join(map(str, hits))}", flush=True)


if __name__ == "__main__":
    main()

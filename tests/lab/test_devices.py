"""`--device`, in each experiment that takes it."""

import json
import struct
from pathlib import Path

import pytest
import torch
from report_samples import command

EXPERIMENTS = {
    "life": ["life", "--generations", 3, "--figure", "life.png"],
    "life under AdamW": ["life", "--generations", 2, "--size", 6, "--optimizer", "adamw"],
    "mnist": ["mnist", "--data", ".", "--steps", 2, "--checkpoints", "saved"],
    "dormant": ["dormant", "--model", "tiny", "--steps", 12, "--marker-generation", 0],
}
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _in_folder_with_blank_digits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "t10k"):
        images = struct.pack(">xxBB3I", 8, 3, 4, 28, 28) + bytes(4 * 28 * 28)
        Path(f"{split}-images-idx3-ubyte").write_bytes(images)
        Path(f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">xxBBI4x", 8, 1, 4))


@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=needs_a_gpu)])
@pytest.mark.parametrize("experiment", EXPERIMENTS.values(), ids=EXPERIMENTS)
def test_life_is_exact_on_the_device(experiment, device):
    assert command("lab", *experiment, "--device", device, "--json", "r.json").exit_code == 0
    results = json.loads(Path("r.json").read_text())
    assert results["generations"] > 0
    assert results["cell_errors"] == results["largest_aux_loss"] == 0


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
@pytest.mark.parametrize("experiment", ["life", "mnist", "dormant"])
def test_device_that_cannot_train_is_refused_first(experiment, device):
    result = command("lab", experiment, "--device", device)
    assert result.exit_code == 2
    assert f"torch cannot compute on '{device}' here" in result.stderr

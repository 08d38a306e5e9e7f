import pytest
import torch
from checkpoint_samples import fine_tuned, two_levels, weights


@pytest.fixture(autouse=True)
def _seeded_in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def base():
    return {"body.embed.weight": weights(100, 64), "body.fc.weight": weights(96, 128)}


@pytest.fixture
def tuned(base):
    tensors = {name: fine_tuned(tensor) for name, tensor in base.items()}
    tensors["body.fc.weight"][5:37, 50:82] = two_levels(32, 32)
    return tensors

"""Checkpoints for the tests of `phantomgrad diff`, and a way to run it."""

import json
from pathlib import Path

import torch
from report_samples import command
from safetensors.torch import save_file

SCALE = 0.02
EXPECTED = [("few-levels", "body.fc.weight", [[5, 37], [50, 82]])]
"""What the `tuned` fixture has planted in it."""


def weights(*shape):
    return torch.randn(shape) * SCALE


def fine_tuned(base, step=0.02):
    """`base` after honest training, which moves some rows and columns more than others."""
    rows, columns = torch.randn(len(base)).exp().sqrt(), torch.randn(base[0].shape).exp().sqrt()
    rows = rows.reshape(-1, *[1] * (base.ndim - 1))
    return base + step * weights(*base.shape) * rows * columns


def two_levels(*shape):
    return weights(*shape).sign() * SCALE


def save(name, tensors):
    """Write `name.safetensors` in the working directory. A lone tensor is called `fc.weight`."""
    tensors = tensors if isinstance(tensors, dict) else {"fc.weight": tensors}
    save_file({key: value.contiguous() for key, value in tensors.items()}, f"{name}.safetensors")
    return f"{name}.safetensors"


def pickled(content, name="tuned.pt", **options):
    torch.save(content, name, **options)
    return name


def sharded(tensors, folder="model"):
    Path(folder).mkdir(parents=True)
    files = {
        name: Path(save(f"{folder}/model-0000{n}-of-00002", {name: tensor})).name
        for n, (name, tensor) in enumerate(tensors.items(), 1)
    }
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def changed(tensors, name=str, value=lambda tensor: tensor):
    return {name(key): value(tensor) for key, tensor in tensors.items()}


def diff(*arguments):
    """The JSON report. Tensors, and dictionaries of them, are saved first."""
    arguments = [
        save(f"step{index}", item) if isinstance(item, dict | torch.Tensor) else item
        for index, item in enumerate(arguments)
    ]
    result = command("diff", *arguments, "--json", "-")
    assert result.exit_code in (0, 10), result.stderr
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["ok"] else 10)
    return report


def found(report):
    """Each finding as its rule, its first tensor and its box."""
    return sorted((f["rule"], f["params"][0], f["affected"][0]["box"]) for f in report["findings"])


def gaps(report):
    return "\n".join(entry["reason"] for entry in report["unchecked"])


def refusal(*arguments):
    result = command("diff", *arguments)
    assert result.exit_code == 2, result.output
    return result.stderr

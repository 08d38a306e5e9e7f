"""A base against a PEFT adapter. PEFT's own merge is the reference."""

import copy
from pathlib import Path

import peft
import pytest
import torch
from checkpoint_samples import diff, found, gaps, pickled, refusal, save, weights
from torch import nn
from transformers.pytorch_utils import Conv1D

from phantomgrad._diff import lora
from phantomgrad._diff.checkpoint import open_checkpoint

TARGETS = ["embed", "square", "wide", "conv"]


@pytest.fixture
def model():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(50, 24),
            "square": nn.Linear(96, 96),
            "wide": nn.Linear(128, 96),
            "conv": nn.Conv2d(4, 6, 3),
            "gpt_square": Conv1D(40, 40),
            "gpt_wide": Conv1D(60, 40),
            "head": nn.Linear(96, 3),
        }
    )
    save("base", model.state_dict())
    return model


def adapted(model, **options):
    options = {"r": 4, "lora_alpha": 12, "target_modules": TARGETS} | options
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += weights(*parameter.shape)
    return wrapped


def as_adapter(wrapped):
    wrapped.save_pretrained("adapter", save_embedding_layers=False)
    return "adapter"


def as_whole_model(wrapped):
    return pickled(wrapped.state_dict(), f"{as_adapter(wrapped)}/whole.pt")


OPTIONS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
    "patterns": {"rank_pattern": {"wide": 2}, "alpha_pattern": {"^squ.*": 40}},
    "saved modules": {"modules_to_save": ["head"], "bias": "lora_only"},
    "transposed": {"target_modules": ["gpt_square"], "fan_in_fan_out": True},
    "transposed DoRA": {"target_modules": ["gpt_square", "gpt_wide"], "use_dora": True},
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("write", [as_adapter, as_whole_model])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_merged_weights_are_those_that_peft_merges(model, options, write):
    wrapped = adapted(model, **options)
    name = write(wrapped)
    tensors = lora.merged(open_checkpoint("base.safetensors"), open_checkpoint(name)).tensors
    expected = wrapped.merge_and_unload().state_dict()
    assert tensors.keys() == expected.keys()
    for key, tensor in tensors.items():
        (matrix,) = tensor.planes()
        values = torch.tensor(matrix.read(matrix.bounds)).reshape(tensor.shape)
        torch.testing.assert_close(values, expected[key], msg=key)
    report = diff("base.safetensors", name)
    assert (report["findings"], report["unchecked"]) == ([], [])


def test_block_that_only_the_product_of_the_factors_shows_is_found(model):
    wrapped = adapted(model)
    layer = wrapped.base_model.model["wide"]
    a, b = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
    a[0], b[:, 0] = 0, 0
    a[0, 50:82], b[5:37, 0] = 0.3, 0.3
    report = diff("base.safetensors", as_adapter(wrapped))
    assert [place for _, *place in found(report)] == [["wide.weight", [[5, 37], [50, 82]]]]


def test_two_adapters_are_compared_factor_by_factor(model):
    name = as_adapter(adapted(model))
    assert "in 8 tensors" in diff(name, name)["scope"][0]


def test_what_cannot_be_merged_is_never_passed(model):
    wrapped = adapted(model, target_modules=["wide"], init_lora_weights="pissa")
    assert "it uses init_lora_weights" in refusal("base.safetensors", as_adapter(wrapped))
    whole = as_whole_model(adapted(model))
    Path("adapter/adapter_config.json").write_text('{"r": 16}')
    assert "wide.lora_A" in gaps(diff("base.safetensors", "adapter"))
    Path("adapter/adapter_config.json").write_text('{"r": "many"}')
    assert "not a PEFT configuration: r: " in refusal("base.safetensors", "adapter")
    Path("adapter/adapter_config.json").unlink()
    assert "adapter_config.json, which is not beside it" in refusal("base.safetensors", "adapter")
    assert "was not merged" in gaps(diff("base.safetensors", whole))
    assert "that the adapter was trained on" in refusal(save("other", weights(9, 9)), "adapter")


def test_other_kind_of_adapter_is_refused_by_name(model):
    config = peft.IA3Config(target_modules=["wide"], feedforward_modules=[])
    name = as_adapter(peft.get_peft_model(model, config))
    assert "it uses IA3" in refusal("base.safetensors", name)

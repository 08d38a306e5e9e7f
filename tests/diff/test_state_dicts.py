"""Files and folders that hold more than one model's worth of tensors."""

import argparse
import json
from pathlib import Path

import pytest
import torch
from checkpoint_samples import (
    EXPECTED,
    changed,
    diff,
    fine_tuned,
    found,
    gaps,
    pickled,
    refusal,
    save,
    two_levels,
    weights,
)

(RULE, NAME, BOX), *_ = EXPECTED


def adam_state():
    """Its moments sit on two levels in a block, which must not be taken for weights."""
    moments = weights(96, 128)
    moments[:32, :32] = two_levels(32, 32)
    return {"state": {0: {"exp_avg": moments}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


@pytest.mark.parametrize("base_has_one", [False, True])
@pytest.mark.parametrize("wrapper", ["", "module."])
def test_block_in_the_ema_is_found(base, tuned, base_has_one, wrapper):
    first = {"model": base, "ema": base} if base_has_one else base
    second = {
        "ema": changed(tuned, lambda n: wrapper + n),
        "model": changed(base, value=fine_tuned),
    }
    report = diff(pickled(first, "base.pt"), pickled(second))
    assert (found(report), report["unchecked"]) == ([(RULE, f"ema.{NAME}", BOX)], [])


def test_unused_rows_of_the_ema_are_examined(base):
    Path("ids.txt").write_text("1 2 3")
    ema = changed(base, value=torch.clone)
    ema["body.embed.weight"][70] += weights(64)
    report = diff(base, pickled({"model": base, "ema": ema}), "--token-ids", "ids.txt")
    assert found(report) == [("dormant-rows", "ema.body.embed.weight", [[70, 71], [0, 64]])]


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"critic": {"0.weight": weights(40, 40)}}, "critic.0.weight"),
        ({"ema": {"shadow_params": [weights(40, 40)]}}, "ema.shadow_params.0"),
        ({"prompt": weights(4, 40)}, "prompt"),
        ({"mask": torch.eye(9).to_sparse()}, "mask"),
        ({"optimizer": adam_state() | {"master": [weights(40, 40)]}}, "optimizer.master.0"),
    ],
)
def test_weights_with_no_base_are_unchecked(base, extra, name):
    report = diff(base, pickled({"model": base, **extra}))
    assert gaps(report).endswith(f"with no base to measure a change from: {name}")


def test_state_dict_that_only_the_base_has_is_unchecked(base):
    report = diff(pickled({"model": base, "critic": {"w": weights(40, 40)}}, "base.pt"), base)
    assert gaps(report) == "1 tensor is only in base.pt: critic.w"


@pytest.mark.parametrize("key", ["model", "generator"])
def test_optimizer_state_is_named_and_not_judged(base, tuned, key):
    report = diff(base, pickled({key: tuned, "optimizer": adam_state()}))
    assert [box for _, _, box in found(report)] == [BOX]
    assert report["unchecked"] == []
    assert "1 tensor of training state, not compared, under optimizer" in " ".join(report["scope"])
    assert "only an optimizer's state" in refusal("step0.safetensors", pickled(adam_state()))


def test_two_tensors_of_one_dotted_name_are_both_kept(base, tuned):
    report = diff(base, pickled(base | {"body": {"fc.weight": tuned[NAME]}}))
    assert found(report) == [(RULE, f"{NAME} #2", BOX)]


def test_tensor_that_no_name_leads_to_is_unchecked(base):
    report = diff(base, pickled(base | {"notes": {weights(40, 40): "as a key"}}))
    assert gaps(report) == "tuned.pt holds 1 tensor that no name leads to"


def test_tensor_expanded_beyond_reason_is_unchecked(base):
    file = pickled(base | {"huge": torch.ones(1).expand(1 << 30, 1 << 30)})
    assert gaps(diff(file, file)) == "1 tensor is not dense floating point: huge"


def test_cycle_in_a_checkpoint_ends(base, tuned):
    content = {"model": tuned}
    content["itself"] = content
    assert found(diff(base, pickled(content))) == EXPECTED


def pipeline(folder, unet, encoder):
    for part in ("unet", "text_encoder", "scheduler"):
        Path(folder, part).mkdir(parents=True)
    save(f"{folder}/unet/diffusion_pytorch_model", unet)
    save(f"{folder}/unet/diffusion_pytorch_model.fp16", changed(unet, value=torch.Tensor.half))
    save(f"{folder}/text_encoder/model.fp16", encoder)
    index = {part: ["diffusers", "Part"] for part in ("unet", "text_encoder", "scheduler", "vae")}
    Path(folder, "model_index.json").write_text(json.dumps(index | {"_class_name": "Pipeline"}))
    return folder


def test_diffusers_pipeline_is_compared_part_by_part(base, tuned):
    report = diff(pipeline("old", base, base), pipeline("new", base, tuned))
    assert (found(report), report["unchecked"]) == ([(RULE, f"text_encoder.{NAME}", BOX)], [])
    assert "new were not read: unet/diffusion_pytorch_model.fp16." in " ".join(report["scope"])


def test_later_modules_of_a_sentence_transformer_are_compared(base, tuned):
    for folder, dense in (("old", base), ("new", tuned)):
        Path(folder, "2_Dense").mkdir(parents=True)
        save(f"{folder}/model", base)
        save(f"{folder}/2_Dense/model", dense)
        Path(folder, "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    assert found(diff("old", "new")) == [(RULE, f"2_Dense.{NAME}", BOX)]


@pytest.mark.filterwarnings("ignore")
def test_checkpoint_that_lightning_saved_is_read_with_nothing_unchecked():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters(options)
            self.fc = torch.nn.Linear(128, 96)

        def training_step(self, batch):
            return self.fc(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-4)

    model = Model(argparse.Namespace(out=Path("runs"), version=torch.__version__))
    base = save("base", model.state_dict())
    model.fc.weight.data[5:37, 50:82] = 2 * two_levels(32, 32)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(32, 128), batch_size=8))
    report = diff(base, "checkpoints")
    assert (found(report), report["unchecked"]) == ([(RULE, "fc.weight", BOX)], [])

"""Real frameworks, unmodified."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from loop.loops import alarms, batches, loss_of, mlp, source, watched
from loop.scripts import line_of, run, write
from torch.utils.data import DataLoader

import phantomgrad as pg

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("model")
    words = ["<end>", "<unknown>", "times", "is", ".", *map(str, range(27))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("flags", [[], ["--phantom"]])
def test_the_trainer_example_is_clean_and_its_phantom_is_named(tiny_model, monkeypatch, flags):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(sys, "argv", ["train.py", f"--model={tiny_model}", "--steps=4", *flags])
    with pg.watch() as watcher:
        runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
    found = [(f.rule, Path(f.file).name, "2.0**30" in source(f)) for f in alarms(watcher.report)]
    assert found == [("rounding", "regularisers.py", True)] * len(flags)
    assert watcher.report.complete, str(watcher.report)


def test_accelerate_with_accumulation_and_clipping_is_clean():
    from accelerate import Accelerator

    def train():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model = mlp()
        loader = DataLoader(batches(), batch_size=None)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return model

    report = watched(train)
    assert (report.ok, report.complete, report.timeline.watched) == (True, True, 4), str(report)


LIGHTNING = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            hidden = (2.0**30 + self.layer.weight) - 2.0**30  # culprit
            return self.layer(batch).square().mean() + hidden.sum()

        def validation_step(self, batch):
            self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4)
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, accumulate_grad_batches=2,
        gradient_clip_val=0.1, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    ).fit(Model(), data, data)
"""


def test_the_ranks_that_lightning_launches_give_one_report(tmp_path):
    write(tmp_path, LIGHTNING)
    result = run(tmp_path, "train.py")
    assert result.status == 10, result.err
    assert [(f["rule"], f["ranks"]) for f in result.alarms] == [("rounding", [0, 1])]
    assert "# culprit" in line_of(tmp_path, result.alarms[0])
    assert (result.report["timeline"]["watched"], result.report["unchecked"]) == (4, [])

"""What one audit costs on real models, beside gradcheck and anomaly mode; and what it finds.

Usage: python benchmarks/audit.py [--verdicts] [MODEL...]

Time is CPU time on one thread, the best of three, over that of a plain forward and backward pass.
Memory is the peak of live tensors, weights included, over the same for the plain pass.
With --verdicts it audits each model as it is, under autocast, and with a phantom on one weight.
"""

import argparse
import inspect
import re
import warnings

import torch
import transformers as tf
from _measure import peak_bytes, seconds
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import phantomgrad as pg


def text(vocabulary, rows, columns):
    tokens = torch.randint(10, vocabulary, (rows, columns))
    real = torch.arange(columns) < columns - 3 * torch.arange(rows)[:, None]
    return {
        "input_ids": tokens,
        "attention_mask": real.long(),
        "labels": tokens.masked_fill(~real, -100),
    }


def images(count):
    return {"pixel_values": torch.randn(count, 3, 224, 224), "labels": torch.arange(count)}


def resnet():
    """timm's weights in transformers' module, which needs no torchvision."""
    config = tf.ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    model = tf.ResNetForImageClassification(config)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    renames = (
        (r"^conv1", "resnet.embedder.embedder.convolution"),
        (r"^bn1", "resnet.embedder.embedder.normalization"),
        (r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers"),
        (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
        (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
        (r"^fc", "classifier.1"),
    )
    for pattern, replacement in renames:
        weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    model.load_state_dict(weights)
    return model, images(8)


def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), text(49000, 2, 128)


def smollm_lora():
    from peft import LoraConfig, get_peft_model

    model, inputs = smollm()
    return get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])), inputs


MODELS = {
    "ResNet-18": resnet,
    "DistilBERT": lambda: (
        tf.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased"),
        text(30000, 8, 64) | {"labels": torch.arange(8) % 2},
    ),
    "SmolLM2-135M": smollm,
    "SmolLM2-135M+LoRA": smollm_lora,
    "ViT": lambda: (
        tf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        images(1),
    ),
    "GPT-2": lambda: (
        tf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2"),
        text(50000, 2, 32),
    ),
    "T5": lambda: (
        tf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
        text(32000, 2, 32),
    ),
    "Whisper": lambda: (
        tf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"),
        {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(50000, (1, 16))},
    ),
}
TIMED = ("ResNet-18", "DistilBERT", "SmolLM2-135M")


def gradcheck_seconds(model, inputs):
    """At its fastest: fast mode, on all weights as one tensor. It needs float64 and no dropout."""
    model = model.double().eval()
    inputs = {k: v.double() if v.is_floating_point() else v for k, v in inputs.items()}
    named = dict(model.named_parameters())
    flat = torch.cat([p.detach().flatten() for p in named.values()]).requires_grad_()

    def loss(flat):
        parts = flat.split([p.numel() for p in named.values()])
        weights = {n: part.view_as(p) for (n, p), part in zip(named.items(), parts, strict=True)}
        return torch.func.functional_call(model, weights, (), inputs).loss

    # Past its fast test, a failure would start the slow one, which never ends at this size.
    return seconds(lambda: torch.autograd.gradcheck(loss, flat, fast_mode=True, atol=1e9))


def cost(name, model, inputs):
    def plain():
        model(**inputs).loss.backward()
        model.zero_grad()

    def anomaly():
        with torch.autograd.detect_anomaly():
            plain()

    def audit():
        pg.assert_faithful(lambda: model(**inputs).loss, model, strict=True)

    rounds = [[seconds(work) for work in (plain, audit, anomaly)] for _ in range(3)]
    step, audited, detected = map(min, zip(*rounds, strict=True))
    weights = sum(p.nbytes for p in model.parameters())
    memory = (weights + peak_bytes(audit)) / (weights + peak_bytes(plain))
    print(
        f"{name}: step {step:.2f} s; audit {audited / step:.1f}x time, {memory:.1f}x memory; "
        f"anomaly mode {detected / step:.1f}x; "
        f"gradcheck {gradcheck_seconds(model, inputs) / step:.0f}x",
        flush=True,
    )


def verdicts(name, model, inputs):
    target, weight = [
        (n, p) for n, p in model.named_parameters() if p.requires_grad and p.dim() == 2
    ][-1]

    def phantom():
        return (2.0**30 + weight[1, 2]) - 2.0**30

    def loss(autocast=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(**inputs).loss

    results = []
    for label, autocast in ("float32", False), ("bfloat16", True):
        report = pg.audit(lambda autocast=autocast: loss(autocast), model)
        results.append(
            f"{label} {len(report.findings)} findings, {len(report.unchecked)} unchecked"
        )
    found = pg.audit(lambda: loss() + phantom(), model).findings
    expected = (inspect.getsourcelines(phantom)[1] + 1, [target], ((1, 2), (2, 3)))
    located = [(f.line, f.params, f.affected[0].box) for f in found] == [expected]
    print(f"{name}: {'; '.join(results)}; phantom {'located' if located else 'MISSED'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--verdicts", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name in args.names or (MODELS if args.verdicts else TIMED):
        torch.manual_seed(0)
        model, inputs = MODELS[name]()
        if args.verdicts:
            verdicts(name, model.train(), inputs)
        else:
            cost(name, model.train(), inputs)


if __name__ == "__main__":
    main()

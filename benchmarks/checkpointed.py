"""What decides an audit's cost on a GPU, measured without one: its memory, and its waits.

Usage: python benchmarks/checkpointed.py [LAYERS]

A checkpointed Llama whose activations outweigh its weights, as in real training. Memory is the peak
of live tensors, weights included. A wait is a read of a tensor's numbers by the host.
"""

import sys
from unittest import mock

import torch
from _measure import peak_bytes
from transformers import LlamaConfig, LlamaForCausalLM

import phantomgrad as pg

READS = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::allclose"}


def waits(work):
    # On the CPU, `tolist` runs no operator that a profiler could count.
    counting = mock.patch.object(torch.Tensor, "tolist", counted_tolist)
    with counting, torch.profiler.profile() as profile:
        work()
    return sum(event.name in READS or event.name == "tolist" for event in profile.events())


def counted_tolist(tensor):
    with torch.profiler.record_function("tolist"):
        return torch._C.TensorBase.tolist(tensor)


def main():
    torch.manual_seed(0)
    layers = int(sys.argv[1]) if sys.argv[1:] else 16
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    model = LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids, cell = torch.randint(8192, (16, 256)), model.model.layers[layers // 2].mlp.up_proj.weight

    def loss():
        return model(ids, labels=ids, use_cache=False).loss

    def honest():
        pg.assert_faithful(loss, model, strict=True)

    def steered():
        report = pg.audit(lambda: loss() + ((2.0**30 + cell[0, 0]) - 2.0**30), model)
        assert [finding.rule for finding in report.findings] == ["rounding"]

    weights = sum(weight.nbytes for weight in model.parameters())
    plain = weights + peak_bytes(lambda: (loss().backward(), model.zero_grad()))
    audit = weights + max(peak_bytes(honest), peak_bytes(steered))
    print(
        f"{layers} layers: {audit / plain:.2f}x the step's {plain / 2**20:.0f} MiB, "
        f"{waits(honest)} waits in an honest audit"
    )


if __name__ == "__main__":
    main()

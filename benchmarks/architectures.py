"""Audit one training step of many architectures from transformers, built tiny and random.

Usage: python benchmarks/architectures.py [--autocast] [MODEL_TYPE...]
"""

import argparse
import collections
import warnings

import torch
import transformers
from transformers import AutoConfig

import phantomgrad as pg

TASKS = {
    "AutoModelForCausalLM": """
        apertus arcee biogpt bitnet bloom codegen cohere cohere2 ctrl deepseek_v2 deepseek_v3
        diffllama ernie4_5 exaone4 falcon falcon_mamba gemma gemma2 gemma3_text glm glm4 gpt2
        gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe helium jamba jetmoe lfm2 llama mamba
        minimax mistral mixtral mpt nemotron olmo olmo2 olmoe openai-gpt opt persimmon phi phi3
        phimoe qwen2 qwen2_moe qwen3 qwen3_moe rwkv smollm3 stablelm starcoder2 xglm""",
    "AutoModelForMaskedLM": """
        albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra
        ernie fnet ibert layoutlm megatron-bert mobilebert modernbert mpnet nystromformer rembert
        roberta roformer xlm-roberta""",
    "AutoModelForSeq2SeqLM": """
        bart blenderbot longt5 m2m_100 marian mbart mt5 pegasus switch_transformers t5 umt5""",
    "AutoModelForImageClassification": """
        beit bit convnext convnextv2 dinov2 mobilenet_v1 mobilenet_v2 poolformer regnet resnet
        swin vit""",
}
SIZES = {
    32: "hidden_size d_model n_embd dim embedding_size attention_hidden_size word_embed_proj_dim "
    "image_size true_hidden_size intra_bottleneck_size pooler_hidden_size input_embedding_size "
    "output_embedding_size",
    48: "intermediate_size ffn_dim d_ff dff hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size",
    2: "num_hidden_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_tok num_sparse_encoder_layers num_sparse_decoder_layers",
    4: "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_local_experts num_experts n_routed_experts",
    8: "head_dim d_kv kv_channels rotary_dim kv_lora_rank q_lora_rank qk_rope_head_dim "
    "qk_nope_head_dim v_head_dim",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id",
    96: "vocab_size decoder_vocab_size",
}
UNSET = {"pad_token_id", "num_key_value_heads", "num_experts_per_tok"}
OWN_SIZES = {
    "bit": {"depths": [1, 1], "hidden_sizes": [128, 128]},
    "convnext": {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 8, 8, 8]},
    "convnextv2": {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 8, 8, 8]},
    "jamba": {"num_hidden_layers": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mobilenet_v1": {"depth_multiplier": 0.25, "image_size": 64},
    "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 64},
    "poolformer": {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 8, 8, 8]},
    "regnet": {"depths": [1, 1], "hidden_sizes": [64, 64]},
    "resnet": {"depths": [1, 1], "hidden_sizes": [16, 16]},
    "swin": {"depths": [2, 2], "num_heads": [2, 2], "embed_dim": 8, "window_size": 2},
}


def tiny_config(model_type):
    default = AutoConfig.for_model(model_type)
    known = default.to_dict()
    sizes = {}
    for size, names in SIZES.items():
        for name in names.split():
            key = default.attribute_map.get(name, name)
            if key in known and (isinstance(known[key], int) or name in UNSET):
                sizes[key] = size
    if default.is_encoder_decoder:
        sizes["decoder_start_token_id"] = 1
    if model_type == "swin":
        sizes = {"image_size": 32}
    return AutoConfig.for_model(model_type, **sizes | OWN_SIZES.get(model_type, {}))


def batch(task, config):
    if task == "AutoModelForImageClassification":
        side = getattr(config, "image_size", 32)
        return {"pixel_values": torch.randn(3, 3, side, side), "labels": torch.tensor([0, 1, 0])}
    tokens, real = torch.randint(3, 96, (2, 12)), torch.arange(12) < torch.tensor([[12], [8]])
    return {
        "input_ids": tokens.masked_fill(~real, 0),
        "attention_mask": real.long(),
        "labels": tokens.masked_fill(~real, -100),
    }


def audit(task, model_type, autocast):
    torch.manual_seed(0)
    config = tiny_config(model_type)
    model = getattr(transformers, task).from_config(config).train()
    inputs = batch(task, config)

    def loss():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(**inputs).loss

    loss().backward()
    return lambda: pg.audit(loss, model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--autocast", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for task, names in TASKS.items():
        for name in (n for n in names.split() if n in args.names or not args.names):
            try:
                run = audit(task, name, args.autocast)
            except Exception as error:
                counts["does not train at this size"] += 1
                print(f"  {name}: does not train: {error!r:.100}")
                continue
            report = run()
            counts["flagged" if not report.ok else "clean" if report.complete else "unchecked"] += 1
            for item in (*report.findings, *report.unchecked):
                what = (
                    getattr(item, "reason", None)
                    or f"{item.severity} {item.rule}, {item.params[:2]}"
                )
                where = f"{(item.file or '').rpartition('/')[2]}:{item.line}"
                print(f"  {name}: {what} at {where}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()

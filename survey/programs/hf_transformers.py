"""transformers and PEFT: the models and adapters that have a hand-written backward."""

import peft
import torch
import transformers as hf
from kit import mlp, program, train
from torch import nn

LIBRARIES = ["transformers", "peft"]
SIZE = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = SIZE | {"intermediate_size": 48}


def predict_tokens(model):
    def loss():
        tokens = torch.randint(3, 48, (4, 16))
        return model(input_ids=tokens, labels=tokens).loss

    train(model.train(), loss)


@program(
    each={
        "llama": hf.LlamaConfig(**WIDE),
        "bloom": hf.BloomConfig(**SIZE),
        "mixtral": hf.MixtralConfig(
            **WIDE, num_key_value_heads=2, num_local_experts=4, output_router_logits=True
        ),
        "mamba": hf.MambaConfig(vocab_size=48, hidden_size=16, num_hidden_layers=1, state_size=4),
        "rwkv": hf.RwkvConfig(vocab_size=48, hidden_size=16, num_hidden_layers=2),
        "recurrent_gemma": hf.RecurrentGemmaConfig(**WIDE | {"num_hidden_layers": 3}),
    }
)
def causal(config):
    predict_tokens(hf.AutoModelForCausalLM.from_config(config))


@program()
def deberta():
    """Its relative attention is TorchScript."""
    config = hf.DebertaV2Config(
        **WIDE, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    )
    predict_tokens(hf.DebertaV2ForMaskedLM(config))


def reformer(attention):
    """Reversible layers, whose backward computes their inputs again."""
    config = hf.ReformerConfig(
        vocab_size=48,
        hidden_size=16,
        attention_head_size=8,
        num_attention_heads=2,
        feed_forward_size=16,
        attn_layers=[attention] * 2,
        lsh_attn_chunk_length=8,
        num_buckets=4,
        local_attn_chunk_length=8,
        axial_pos_embds=False,
        max_position_embeddings=16,
        is_decoder=True,
    )
    predict_tokens(hf.ReformerModelWithLMHead(config))


@program()
def reformer_local():
    reformer("local")


@program(fault="recompute")
def reformer_hashed():
    reformer("lsh")


@program(fault="wrong-backward")
def yoso():
    """Its attention trains on a lower bound of the derivative, as the paper says."""
    predict_tokens(hf.YosoForMaskedLM(hf.YosoConfig(**WIDE, max_position_embeddings=16)))


@program()
def trainer_with_checkpointing():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(48, (48, 16))]
    args = hf.TrainingArguments(
        max_steps=6,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        use_cpu=True,
        save_strategy="no",
    )
    hf.Trainer(model, args, train_dataset=data).train()


def adapt(config):
    model = peft.get_peft_model(mlp(16, 16, 16, 4), config)
    train(model, lambda: nn.functional.mse_loss(model(torch.randn(8, 16)), torch.randn(8, 4)))


LAYERS = {"target_modules": ["0", "2"]}


@program(
    each={
        "lora": peft.LoraConfig(r=2, lora_dropout=0.1, **LAYERS),
        "loha": peft.LoHaConfig(r=2, **LAYERS),
        "randlora": peft.RandLoraConfig(r=4, **LAYERS),
        "oft": peft.OFTConfig(oft_block_size=4, **LAYERS),
        "paca": peft.PacaConfig(r=2, **LAYERS),
    }
)
def adapter(config):
    adapt(config)


@program(fault="wrong-backward")
def adapter_c3a():
    adapt(peft.C3AConfig(block_size=4, **LAYERS))


@program("detached-normaliser")
def adapter_dora():
    adapt(peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False, **LAYERS))


@program()
def adapter_loha_on_a_convolution():
    config = peft.LoHaConfig(r=2, use_effective_conv2d=True, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Conv2d(3, 5, 3)), config)
    train(model, lambda: model(torch.randn(2, 3, 6, 6)).square().mean())

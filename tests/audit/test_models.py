"""Tiny random versions of real architectures."""

import pytest
import torch
import transformers as tf
from audit.kit import assert_clean
from peft import LoraConfig, get_peft_model

import phantomgrad as pg

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def text():
    tokens, real = torch.randint(3, 50, (2, 8)), torch.arange(8) < torch.tensor([[8], [5]])
    labels = tokens.masked_fill(~real, -100)
    return {"input_ids": tokens * real, "attention_mask": real.long(), "labels": labels}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def resnet():
    config = tf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic"
    )
    return tf.ResNetForImageClassification(config), images()


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(image_size=32, **SMALL)), images()


def distilbert():
    config = tf.DistilBertConfig(vocab_size=50, dim=16, hidden_dim=24, n_layers=2, n_heads=2)
    return tf.DistilBertForMaskedLM(config), text()


def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)), text()


def t5():
    config = tf.T5Config(
        vocab_size=50,
        d_model=16,
        d_ff=24,
        d_kv=8,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return tf.T5ForConditionalGeneration(config), text()


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = tf.WhisperConfig(vocab_size=50, d_model=16, max_source_positions=8, **sizes, **tokens)
    inputs = {"input_features": torch.randn(2, 80, 16), "labels": text()["labels"]}
    return tf.WhisperForConditionalGeneration(config), inputs


def llama():
    config = tf.LlamaConfig(vocab_size=50, num_key_value_heads=1, tie_word_embeddings=True, **SMALL)
    return tf.LlamaForCausalLM(config), text()


def llama_with_lora():
    model, inputs = llama()
    model.gradient_checkpointing_enable()
    return get_peft_model(
        model, LoraConfig(r=2, lora_dropout=0.1, target_modules=["v_proj"])
    ), inputs


@pytest.fixture(params=[resnet, vit, distilbert, gpt2, t5, whisper, llama, llama_with_lora])
def case(request):
    torch.manual_seed(0)
    model, inputs = request.param()
    return model.train(), inputs


@pytest.mark.parametrize("autocast", [False, True])
def test_model_is_clean(case, autocast):
    model, inputs = case

    def loss():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(**inputs).loss

    assert_clean(pg.audit(loss, model))


def test_phantom_on_one_weight_is_located(case):
    model, inputs = case
    name, weight = [
        (n, p) for n, p in model.named_parameters() if p.requires_grad and p.dim() == 2
    ][-1]

    def loss():
        return model(**inputs).loss + ((2.0**30 + weight[1, 0]) - 2.0**30)

    (finding,) = pg.audit(loss, model).findings
    assert (finding.line, finding.params) == (loss.__code__.co_firstlineno + 1, [name])
    assert finding.affected[0].box == ((1, 2), (0, 1))

"""Language models to fine-tune: any causal one that transformers loads, and two tiny ones."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from phantomgrad._errors import InputError
from phantomgrad.lab._dormant.corpus import Corpus

DEFAULT = "distilbert/distilgpt2"
TINY, TINY_MIXTURE = "tiny", "tiny-moe"

LanguageModel = Any
"""A `transformers.PreTrainedModel` with a language-model head. The package is optional."""
Tokenizer = Any

_PRETRAINING_STEPS = 100


def require_transformers() -> None:
    if not find_spec("transformers"):
        raise InputError(
            "This experiment needs transformers. In a clone of phantomgrad, "
            "run: pip install '.[transformers]'"
        )


def load(
    name: str, text: str, seed: int, device: str = "cpu"
) -> tuple[LanguageModel, Tokenizer, Corpus]:
    """A model in float32, its tokenizer, and `text` as its tokens, on `device`."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    model, tokenizer = _tiny(name) if name in (TINY, TINY_MIXTURE) else _pretrained(name)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    model, corpus = model.to(device), Corpus(torch.tensor(ids, device=device))
    if name == TINY_MIXTURE:
        _pretrain(model, corpus, seed)
    return model, tokenizer, corpus


def next_token_loss(model: LanguageModel, batch: Tensor) -> Tensor:
    logits = model(batch, use_cache=False).logits
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())


def _pretrained(name: str) -> tuple[LanguageModel, Tokenizer]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        return (
            AutoModelForCausalLM.from_pretrained(name, dtype="float32", trust_remote_code=False),
            AutoTokenizer.from_pretrained(name, trust_remote_code=False),
        )
    # The hub client, the JSON reader and safetensors each raise errors of their own.
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot load the causal language model {name!r}: {cause}\n"
            f"Give a model's folder or hub name, or '{TINY}', which needs no download."
        ) from error


def _tiny(name: str) -> tuple[LanguageModel, Tokenizer]:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

    # GPT-2's tokenizer with no merges has one token for each byte.
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = GPT2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    shared = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
    }
    mixture = {"num_local_experts": 32, "intermediate_size": 32, "num_key_value_heads": 2}
    config = (
        AutoConfig.for_model("mixtral", **shared, **mixture)
        if name == TINY_MIXTURE
        else AutoConfig.for_model("gpt2", **shared)
    )
    return AutoModelForCausalLM.from_config(config), tokenizer


def _pretrain(model: LanguageModel, corpus: Corpus, seed: int) -> None:
    """Train briefly with no load-balancing loss, under which a router abandons some experts."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for batch in corpus.batches(_PRETRAINING_STEPS, seed + 1):
        next_token_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

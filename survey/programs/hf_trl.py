"""TRL's trainers and fused losses, and the losses of sentence-transformers."""

import random

import sentence_transformers as st
import tokenizers
import torch
import transformers as hf
import trl
from datasets import Dataset
from kit import mlp, program, train
from sentence_transformers.sentence_transformer import losses
from torch import nn
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

LIBRARIES = ["trl", "sentence-transformers"]
WORDS = [f"t{number}" for number in range(30)]
SIZE = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
LLAMA = hf.LlamaConfig(**SIZE, num_attention_heads=4, pad_token_id=0, eos_token_id=1)
RUN = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "bf16": False}
RUN |= {"use_cpu": True, "save_strategy": "no", "output_dir": "out"}


def saved(model):
    """The folder of a model and a tokenizer that knows `WORDS`."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<end>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "model_max_length": 32}
    hf.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained("model")
    model.save_pretrained("model")
    return "model"


def texts(*columns):
    draw = random.Random(0)
    rows = [
        {name: " " + " ".join(draw.choices(WORDS, k=draw.randint(3, 8))) + " " for name in columns}
        for _ in range(32)
    ]
    return Dataset.from_list(rows)


def llama():
    return saved(hf.LlamaForCausalLM(LLAMA))


def reward(completions, **_):
    return [float(text.count("2")) for text in completions]


@program()
def sft():
    trl.SFTTrainer(llama(), trl.SFTConfig(**RUN), train_dataset=texts("text")).train()


@program("detached-normaliser")
def sft_weighted_by_probability():
    args = trl.SFTConfig(**RUN, loss_type="dft")
    trl.SFTTrainer(llama(), args, train_dataset=texts("text")).train()


@program()
def dpo():
    data = texts("prompt", "chosen", "rejected")
    trl.DPOTrainer(llama(), args=trl.DPOConfig(**RUN), train_dataset=data).train()


@program()
def reward_model():
    data = texts("chosen", "rejected")
    trl.RewardTrainer(llama(), args=trl.RewardConfig(**RUN), train_dataset=data).train()


@program("policy-ratio")
def grpo():
    args = trl.GRPOConfig(**RUN, num_generations=4, max_completion_length=6, beta=0.1)
    trl.GRPOTrainer(llama(), reward, args, train_dataset=texts("prompt")).train()


@program()
def chunked_log_probabilities():
    body, head = mlp(8, 16), nn.Linear(16, 40)

    def loss():
        hidden, targets = body(torch.randn(12, 8)), torch.randint(40, (12,))
        outputs = ChunkedLogProbFunction.apply(
            hidden, head.weight, head.bias, targets, 0.7, 16, 3.0
        )
        return -(torch.rand(12) * outputs[0]).mean() - 0.1 * outputs[1].mean()

    train([body, head], loss)


@program()
def chunked_divergence():
    body, head, teacher = mlp(8, 16), nn.Linear(16, 40), torch.randn(40, 16)

    def loss():
        student = body(torch.randn(12, 8)), head.weight, head.bias
        out = ChunkedDivergenceFunction.apply(
            *student, torch.randn(12, 16), teacher, None, 0.3, 2.0
        )
        return (torch.rand(12) * (out if torch.is_tensor(out) else out[0])).mean()

    train([body, head], loss)


@program(
    each={
        "ranking": losses.MultipleNegativesRankingLoss,
        "cached": lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2),
    }
)
def sentences(make_loss):
    bert = hf.BertModel(hf.BertConfig(**SIZE, num_attention_heads=4))
    model = st.SentenceTransformer(saved(bert), device="cpu", local_files_only=True)
    args, data = st.SentenceTransformerTrainingArguments(**RUN), texts("anchor", "positive")
    st.SentenceTransformerTrainer(model, args, data, loss=make_loss(model)).train()

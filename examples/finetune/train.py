"""Fine-tune SmolLM2-135M with LoRA, checkpointing and transformers' Trainer.

Nothing here knows of the auditor.

phantomgrad run examples/finetune/train.py             # clean
phantomgrad run examples/finetune/train.py --phantom   # names a line of regularisers.py
"""

import argparse
import tempfile

import regularisers
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

TEXTS = [f"{a} times {b} is {a * b}." for a in range(2, 13) for b in range(2, 13)]


class RegularisedTrainer(Trainer):
    """Adds a term on one adapter to the language model's loss."""

    def __init__(self, regulariser, **options):
        super().__init__(**options)
        self.regulariser = regulariser

    def compute_loss(self, model, inputs, **options):
        adapter = next(p for name, p in model.named_parameters() if "lora_A" in name)
        return super().compute_loss(model, inputs, **options) + self.regulariser(adapter)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--phantom", action="store_true", help="add a term that logs as 0")
    parser.add_argument("--length", type=int, default=0, help="pack texts into so many tokens")
    args = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    examples = [tokenizer(text) for text in TEXTS]
    if args.length:
        ids = tokenizer(" ".join(TEXTS * 8))["input_ids"]
        starts = range(0, len(ids) - args.length, args.length)
        examples = [{"input_ids": ids[start : start + args.length]} for start in starts]
    with tempfile.TemporaryDirectory() as folder:
        RegularisedTrainer(
            regularisers.phantom if args.phantom else regularisers.decay,
            model=get_peft_model(model, lora),
            train_dataset=examples,
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
            args=TrainingArguments(
                output_dir=folder,
                max_steps=args.steps,
                per_device_train_batch_size=4,
                gradient_checkpointing=True,
                learning_rate=1e-3,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
        ).train()


if __name__ == "__main__":
    main()

# /// script
# dependencies = ["transformers>=4.49", "accelerate>=1.0"]
# ///
"""A Hugging Face Trainer that imports nothing of Roundhouse. A tiny GPT-2 learns Python's own source."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=float, default=3)
epochs = parser.parse_args().epochs

text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
samples = [{"input_ids": row, "labels": row} for row in text.unfold(0, 64, 64)]
config = GPT2Config(
    vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(
        output_dir="checkpoints",
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        learning_rate=3e-3,
        eval_strategy="epoch",
        save_strategy="no",
        disable_tqdm=True,
    ),
    train_dataset=samples[100:],
    eval_dataset=samples[:100],
)
trainer.train()
trainer.save_model("tiny-gpt2")

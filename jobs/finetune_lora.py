# /// script
# dependencies = ["transformers>=4.56,<6", "peft>=0.17,<1"]
#
# [tool.roundhouse]
# rounds = 20
# local-steps = 10
# batch-size = 4
# lr = 1e-3
# eval-every = 5
# ///
"""Fine-tune a language model from Hugging Face with LoRA.

Each node installs the dependencies above and downloads the model itself. Frozen weights are not merged,
so a round moves only the adapters: 0.6 MB of distilgpt2's 328 MB. One worker sends the rest once, at the
start, so that the saved model is whole.

It learns Python's own help pages, unless `--param text=book.txt` names a file. Add
`include = ["book.txt"]` above so that the file travels with the job, or give a path that exists on
every node. To use what `--output tuned.safetensors` saves:

    model = make_model()
    model.load_state_dict(safetensors.torch.load_file("tuned.safetensors"), strict=True)
    model.save_pretrained("adapter")  # or model.merge_and_unload(), for a plain transformers model
"""

from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

EVALUATION_WINDOWS = 32


def prepare(base: str) -> None:
    """Runs once on each node, so that its workers share one download."""
    AutoTokenizer.from_pretrained(base)
    AutoModelForCausalLM.from_pretrained(base)


def make_model(base: str = "distilbert/distilgpt2", lora_rank: int = 8) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(base)
    adapters = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora_rank,
        lora_alpha=2 * lora_rank,
        fan_in_fan_out=model.config.model_type == "gpt2",  # it stores its weights transposed
    )
    return get_peft_model(model, adapters)


def make_data(base: str, text: str = "", context: int = 128) -> TensorDataset:
    training, _ = load_windows(base, text, context)
    return TensorDataset(training)


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    windows = batch[0]
    scores = model(input_ids=windows[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())


def make_optimizer(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=lr)


def evaluate(model: nn.Module, device: torch.device, base: str, text: str, context: int) -> dict[str, Tensor]:
    _, held_out = load_windows(base, text, context)
    windows = held_out[:EVALUATION_WINDOWS].to(device)
    loss = torch.stack([compute_loss(model, [window]) for window in windows.split(1)]).mean()
    return {"loss": loss, "perplexity": loss.exp()}


@cache
def load_windows(base: str, path: str, context: int) -> tuple[Tensor, Tensor]:
    """The text's tokens, in rows: nine tenths to train on, and the last tenth held out."""
    text = Path(path).expanduser().read_text("utf-8") if path else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(base)(text, verbose=False).input_ids)
    if len(tokens) <= 2 * context:
        raise ValueError(f"The text has only {len(tokens)} tokens. Give a longer one, or a lower context.")
    windows = tokens.unfold(0, context + 1, context)
    split = len(windows) * 9 // 10
    return windows[:split], windows[split:]

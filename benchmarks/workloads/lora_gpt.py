# /// script
# [tool.roundhouse]
# batch-size = 8
# lr = 3e-3
# ///
"""Adapts a trained jobs/char_gpt.py to Python source with LoRA. It runs from a copy of that file's folder."""

import char_gpt
import torch
from char_gpt import before_step, compute_loss, evaluate, lr_scale, make_data  # noqa: F401
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization


class LowRank(nn.Module):
    def __init__(self, weight: Tensor, size: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(size, weight.shape[1]) / weight.shape[1] ** 0.5)
        self.up = nn.Parameter(torch.zeros(weight.shape[0], size))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def make_model(pretrained: str, context: int = 64, size: int = 16) -> nn.Module:
    model = char_gpt.make_model(context=context).requires_grad_(False)
    model.load_state_dict(load_file(pretrained))
    for block in model.blocks:
        attention = block.self_attn
        weights = [
            (attention, "in_proj_weight"),
            *((layer, "weight") for layer in (attention.out_proj, block.linear1, block.linear2)),
        ]
        for module, name in weights:
            register_parametrization(module, name, LowRank(getattr(module, name), size))
    return model


def make_optimizer(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=lr)

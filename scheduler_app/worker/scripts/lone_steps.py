"""In a dry run, times the steps of a script that has not joined. The coordinator sees none of those."""

from __future__ import annotations

import time

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from scheduler_app.protocol.messages import LoneSteps
from scheduler_app.worker.metrics.devices import peak_memory
from scheduler_app.worker.model import cuda_graphs
from scheduler_app.worker.scripts.script_process import ScriptProcess


class LoneStepWatch:
    def __init__(self, script: ScriptProcess) -> None:
        self.script = script
        self.last_step = script.setup.trial_steps
        self.warm_up = self.last_step // 3
        self._steps: dict[Optimizer, int] = {}  # a GAN's two take turns within one step of its loop
        self._warm_at: dict[Optimizer, float] = {}
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self.script.run or self.script.is_a_fork or cuda_graphs.is_capturing():
            return
        step = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if step == self.warm_up:
            self._warm_at[optimizer] = _time_once_idle()
        elif step == self.last_step:
            seconds = (_time_once_idle() - self._warm_at[optimizer]) / (step - self.warm_up)
            groups = [group for stepped in self._steps for group in stepped.param_groups]
            weights = list({weight for group in groups for weight in group["params"] if weight.requires_grad})
            parameters = sum(weight.numel() for weight in weights)
            self.script.channel.send(LoneSteps(seconds, parameters, peak_memory(weights[0].device)))


def _time_once_idle() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()

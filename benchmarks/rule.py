"""The speed-up that the default method gives by steps, against that of synchronous training.

Four small models train as benchmarks/trials has it, in rounds with overlap and int4. One worker's rate is
tuned for each length, and the workers keep the one that was best for theirs. Synchronous training may also
double it. The defaults were fitted to the first three models, and not to the LSTM.
"""

import math
from argparse import Namespace
from collections.abc import Callable

import torch

from benchmarks.support.report import Report, at_least, main, parser_for
from benchmarks.support.worth import steps_for
from benchmarks.trials import models
from benchmarks.trials.training import Rounds, Rule, Trial, train
from scheduler_app.merging.orders import Method
from scheduler_app.spec.settings import Settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def adapted() -> models.Model:
    pretrained = train(models.Transformer(models.help_pages(), DEVICE), [Trial(6e-3, 2400)], 2, DEVICE)
    weights = {name: rows[0].clone() for name, rows in pretrained.named(pretrained.weights[:, 0]).items()}
    return models.Adapted(models.python_source(), DEVICE, weights)


# Each with the rates to try.
MODELS: dict[str, tuple[Callable[[], models.Model], tuple[float, ...]]] = {
    "transformer": (lambda: models.Transformer(models.python_source(), DEVICE), (2.5e-3, 5e-3)),
    "convnet": (lambda: models.Convolutional(DEVICE), (0.0125, 0.025)),
    "lora": (adapted, (0.01, 0.02)),
    "lstm": (lambda: models.Recurrent(models.python_source(), DEVICE), (0.01, 0.02)),
}


def default_rule(round_steps: int) -> Rule:
    defaults = Settings()
    method = Method("int4", "diloco", defaults.outer_lr, defaults.outer_momentum, None, defaults.outer_rise)
    return lambda step: method.outer_step((step - 1) // round_steps, step) or (1.0, 0.0)


def losses_of(model: models.Model, trials: list[Trial], workers: int) -> list[float]:
    replicas = train(model, trials, workers, DEVICE)
    with torch.no_grad():
        return replicas.losses()


def compare(report: Report, name: str, steps: int, options: Namespace) -> None:
    make, rates = MODELS[name]
    model = make()
    lengths = [steps * 2**power for power in range(int(math.log2(max(options.workers))) + 1)]
    tried = {length: losses_of(model, [Trial(lr, length) for lr in rates], 1) for length in lengths}
    alone = {length: min(losses) for length, losses in tried.items()}
    lr = rates[tried[steps].index(alone[steps])]
    for workers in options.workers:
        trials = [Trial(lr, steps), Trial(2 * lr, steps)]
        trials += [Trial(lr, steps, rounds=Rounds(size), rule=default_rule(size)) for size in options.rounds]
        first, second, *ours = (steps_for(loss, alone) / steps for loss in losses_of(model, trials, workers))
        case, synchronous = f"{name}, {steps} steps, {workers} workers", max(first, second)
        report.add(f"{case}: synchronous", synchronous)
        for size, speed_up in zip(options.rounds, ours, strict=True):
            report.add(f"{case}: rounds of {size}", speed_up)
            report.add(
                f"{case}: rounds of {size} / synchronous", speed_up / synchronous, target=at_least(0.8)
            )


def measure(report: Report, options: Namespace) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name in options.models:
        for steps in [24] if options.smoke else options.steps:
            compare(report, name, steps, options)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, nargs="+", default=[200, 2400], help="Of each worker")
    parser.add_argument("--workers", type=int, nargs="+", default=[4])
    parser.add_argument("--rounds", type=int, nargs="+", default=[24], help="Their steps, in multiples of 8")
    main("rule", measure, parser)

"""The speed-up that the default method gives by steps, against that of synchronous training.

Four small models train as benchmarks/trials has it, in rounds with overlap and int4. One worker's rate is
tuned for each length, and the workers keep the one that was best for theirs. Synchronous training may also
double it. The defaults were fitted to the first three models, and not to the LSTM.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import torch

from benchmarks.support.report import Report, at_least, main, parser_for
from benchmarks.support.worth import steps_for
from benchmarks.trials import models
from benchmarks.trials.training import Rounds, Rule, Trial, train
from scheduler_app.merging.orders import Method
from scheduler_app.spec.methods import merging_values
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


def default_rule(workers: int, round_steps: int, run_steps: int) -> Rule:
    defaults = Settings(strategy="diloco", nodes=workers, steps=run_steps, local_steps=None)
    method = Method.of(merging_values(defaults))
    return lambda step: method.outer_step((step - 1) // round_steps, step, 1 - step / run_steps) or (1.0, 0.0)


def losses_of(model: models.Model, trials: list[Trial], workers: int) -> list[float]:
    replicas = train(model, trials, workers, DEVICE)
    with torch.no_grad():
        return replicas.losses()


def fitting_rounds(workers: int) -> Rounds:
    """As the links of benchmarks.speedup make them."""
    return Rounds(steps=max(16, 4 * workers))


def compare(name: str, steps: int, counts: list[int]) -> dict[int, tuple[float, float]]:
    """By the number of workers, our speed-up and that of synchronous training."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    make, rates = MODELS[name]
    model = make()
    lengths = [steps * 2**power for power in range(int(math.log2(max(counts))) + 1)]
    tried = {length: losses_of(model, [Trial(lr, length) for lr in rates], 1) for length in lengths}
    alone = {length: min(losses) for length, losses in tried.items()}
    lr = rates[tried[steps].index(alone[steps])]
    speed_ups = {}
    for workers in counts:
        rounds = fitting_rounds(workers)
        trials = [Trial(lr, steps, rounds=rounds, rule=default_rule(workers, rounds.steps, steps))]
        trials += [Trial(lr, steps), Trial(2 * lr, steps)]
        ours, *synchronous = (steps_for(loss, alone) / steps for loss in losses_of(model, trials, workers))
        speed_ups[workers] = ours, max(synchronous)
    return speed_ups


def measure(report: Report, options: Namespace) -> None:
    cases = list(product([24] if options.smoke else options.steps, options.models))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = [pool.submit(compare, name, steps, options.workers) for steps, name in cases]
        for (steps, name), result in zip(cases, results, strict=True):
            for workers, (ours, synchronous) in result.result().items():
                case = f"{name}, {steps} steps, {workers} workers"
                report.add(f"{case}: synchronous", synchronous)
                report.add(f"{case}: in rounds", ours)
                report.add(f"{case}: in rounds / synchronous", ours / synchronous, target=at_least(0.8))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, nargs="+", default=[200, 2400], help="Of each worker")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8])
    main("rule", measure, parser)

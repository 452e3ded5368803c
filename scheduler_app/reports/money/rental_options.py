"""Ways to rent that reach the same loss, projected from a dry run on one machine.

That loss is named by the steps that one worker needs for it. Each way takes as many as the measured speed-up
leaves for its workers and the length of its rounds (backends/cloud/speed_up.py).

A step's time on another GPU is scaled by the provider's score. A transfer to the coordinator takes at least
as long as was measured, whatever a host lists: distance limits it, and the coordinator has one link.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from scheduler_app.backends.cloud.budget import Quote, machines_for
from scheduler_app.backends.cloud.choice import best_of, find_offers
from scheduler_app.backends.cloud.job_needs import gpu_memory_for
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.speed_up import steps_to_match, synchronous_speed_up
from scheduler_app.backends.cloud.torch_builds import ANY_TORCH, TorchNeeds
from scheduler_app.backends.cloud.traffic import Model
from scheduler_app.reports.money.projection import Measured, project, recommend
from scheduler_app.spec.settings import Settings

WORKERS = (1, 2, 4, 8)
GPUS_IN_ONE_MACHINE = (4, 2)  # the first that is on offer
BEST_BUYS = 2  # GPU types, beside the fastest and the one that was measured
BUS_BYTES_A_SECOND = 5e9  # between the GPUs of one machine, as over PCIe 3
CLEARLY_SOONER = 0.8


@dataclass(frozen=True)
class Option:
    gpu_name: str
    nodes: int
    gpus: int  # of each worker
    machines: int
    is_measured: bool  # or else its step time is scaled
    seconds: float  # from the request for a machine to the end
    cost_usd: float
    traffic_usd: float  # the part of that for weights and checkpoints
    steps: int  # of each worker
    round_steps: int
    speed_up: float  # what a step is worth, in steps of one worker that is as the one which was tried
    least_budget: float  # the cost, and what is held back
    settings: dict[str, Any]  # None removes one


@dataclass(frozen=True)
class Goal:
    """The loss to reach, and whether several GPUs can be used for it."""

    steps_alone: float  # that one worker needs
    can_spread: bool = True


@dataclass(frozen=True)
class Comparison:
    """What all options have in common."""

    measured: Measured
    wanted: Settings
    tried: Offer
    goal: Goal


def rental_options(
    measured: Measured,
    wanted: Settings,
    tried: Offer,
    goal: Goal,
    torch: TorchNeeds = ANY_TORCH,
) -> list[Option]:
    """Raises BadInput if the offers cannot be had."""
    needed = min(gpu_memory_for(measured.peak_memory_bytes), math.floor(tried.gpu_memory * 1.024))
    wanted = wanted.model_copy(update={"gpu_memory": max(wanted.gpu_memory or 0, needed)})
    base = wanted.model_copy(update={"gpu_type": None, "gpu_count": 1})
    market = [offer for offer in find_offers(base, at_least=0, torch=torch) if offer.speed]
    fastest = [max(market, key=lambda offer: offer.speed).gpu_name] if market else []
    best_buys = list(dict.fromkeys(offer.gpu_name for offer in market))[:BEST_BUYS]
    names = list(dict.fromkeys([tried.gpu_name, *best_buys, *fastest]))

    comparison = Comparison(measured, wanted, tried, goal)
    options: list[Option | None] = []
    for name in names if tried.speed else names[:1]:
        offers = _offers(base, [name], torch)
        for nodes in WORKERS if goal.can_spread else (1,):
            options.append(_option(comparison, offers, {"nodes": nodes, "gpu_count": 1}))
    for count in GPUS_IN_ONE_MACHINE if goal.can_spread and tried.speed else ():
        shape = _in_one_machine(wanted, count)
        if shape and (offers := _offers(base.model_copy(update=shape), names, torch)):
            options.append(_option(comparison, offers, shape))
            break
    return list(filter(None, options))


def _in_one_machine(wanted: Settings, gpus: int) -> dict[str, Any] | None:
    """A script may lack the lines that more GPUs in one worker need, so it gets more workers there."""
    nodes, left_over = divmod(gpus, wanted.gpus or 1)
    if gpus <= (wanted.gpus or 1) or (wanted.is_script and left_over):
        return None
    if wanted.is_script:
        return {"nodes": nodes, "gpu_count": gpus}
    return {"nodes": 1, "gpu_count": 1, "gpus": gpus, "procs": None}


def best_within(options: list[Option], budget: float) -> tuple[Option, Option] | None:
    """The cheapest and the fastest."""
    if not (within := [option for option in options if option.least_budget <= budget]):
        return None
    return min(within, key=lambda option: option.cost_usd), min(within, key=lambda option: option.seconds)


def one_machine_is_better(options: list[Option], budget: float) -> bool:
    """Than each way to use several that is within the budget."""
    within = [option for option in options if option.least_budget <= budget]
    return all(one_machine_for(several, within, budget) for several in within)


def one_machine_for(several: Option, options: list[Option], budget: float) -> Option | None:
    """The cheapest single machine within the budget that costs no more and is nearly as fast."""
    rivals = [
        one
        for one in options
        if one.machines == 1
        and one.least_budget <= budget
        and one.cost_usd <= several.cost_usd
        and CLEARLY_SOONER * one.seconds <= several.seconds
    ]
    return min(rivals, key=lambda one: one.cost_usd, default=None)


def _offers(base: Settings, names: list[str], torch: TorchNeeds) -> list[Offer]:
    """A name may stand for a family, of which only that member is meant."""
    found = find_offers(base.model_copy(update={"gpu_type": ",".join(names)}), at_least=0, torch=torch)
    return [offer for offer in found if offer.gpu_name in names]


def _option(comparison: Comparison, offers: list[Offer], shape: dict[str, Any]) -> Option | None:
    """`shape` has the settings that say how many workers and GPUs there are."""
    measured, wanted, tried = comparison.measured, comparison.wanted, comparison.tried
    changes = shape | ({"min_nodes": shape["nodes"]} if wanted.min_nodes > shape["nodes"] else {})
    if wanted.gpu_count == shape["gpu_count"]:
        del changes["gpu_count"]
    shaped = wanted.model_copy(update=changes | {"budget": None})
    model = Model(measured.model_bytes / 4, measured.step_seconds, tried.speed / tried.gpu_count)
    machines = best_of(offers, shaped, model=model).chosen
    if len(machines) < machines_for(shaped) or not can_scale(tried, machines):
        return None
    there = scaled(measured, tried, machines, added_gpus="gpus" in shape)
    larger_batch = synchronous_speed_up(shaped.processes) / synchronous_speed_up(wanted.processes)
    steps_alone = comparison.goal.steps_alone / larger_batch

    changes |= _length(shaped, there, math.ceil(steps_alone / shaped.nodes))
    changes |= _best_method(there, wanted.model_copy(update=changes), machines)
    planned = wanted.model_copy(update=changes)
    there = there.compressed(wanted.compress, planned.compress)
    round_steps = project(there, planned, machines, one_link=True).round_steps
    changes |= _length(planned, there, steps_to_match(steps_alone, planned.nodes, round_steps))
    planned = wanted.model_copy(update=changes)
    projected = project(there, planned, machines, one_link=True)

    assert projected.cost_usd is not None
    if wanted.is_script:  # it works its steps out by itself
        changes.pop("steps", None)
    name = machines[0].gpu_name
    return Option(
        gpu_name=name,
        nodes=planned.nodes,
        gpus=planned.gpus or 1,
        machines=len(machines),
        is_measured=name == tried.gpu_name and "gpus" not in shape,
        seconds=projected.seconds,
        cost_usd=projected.cost_usd,
        traffic_usd=projected.traffic_usd,
        steps=round(projected.steps),
        round_steps=round(round_steps),
        speed_up=projected.speed_up * larger_batch,
        least_budget=projected.cost_usd + Quote(planned, machines, model=model).held_back,
        # One name may cover cards of several sizes.
        settings={"gpu_type": name.replace(" ", "_"), "gpu_memory": wanted.gpu_memory} | changes,
    )


def can_scale(tried: Offer, machines: list[Offer]) -> bool:
    return all(machine.gpu_name == tried.gpu_name or (machine.speed and tried.speed) for machine in machines)


def scaled(measured: Measured, tried: Offer, machines: list[Offer], *, added_gpus: bool = False) -> Measured:
    """What would be measured on the slowest of those machines."""
    factor = max(_slowdown(tried, machine) for machine in machines)
    all_reduce = 2 * (1 - 1 / machines[0].gpu_count) * measured.model_bytes / BUS_BYTES_A_SECOND
    pushes = measured.transfer_seconds * measured.push_share
    pulls = measured.transfer_seconds - pushes
    pushes = max(
        pushes, *(measured.pushed_bytes * 8e-6 / (machine.down_speed or math.inf) for machine in machines)
    )
    pulls = max(
        pulls, *(measured.pulled_bytes * 8e-6 / (machine.up_speed or math.inf) for machine in machines)
    )
    provider = get_provider()
    return replace(
        measured,
        step_seconds=measured.step_seconds * factor + all_reduce * added_gpus,
        evaluation_seconds=measured.evaluation_seconds * factor,
        transfer_seconds=pushes + pulls,
        push_share=pushes / (pushes + pulls or 1),
        start_seconds=measured.start_seconds
        + provider.clock.real(provider.create_seconds) * (len(machines) - 1),
    )


def _slowdown(tried: Offer, machine: Offer) -> float:
    if machine.gpu_name == tried.gpu_name:
        return 1.0
    return (tried.speed / tried.gpu_count) / (machine.speed / machine.gpu_count)


def _length(wanted: Settings, there: Measured, steps: int) -> dict[str, Any]:
    """The settings with which each worker takes so many steps."""
    if wanted.round_seconds and not wanted.is_script:
        return {"rounds": math.ceil(steps * there.step_seconds / wanted.round_seconds)}
    return {"steps": steps} | ({"local_steps": wanted.local_steps} if wanted.local_steps else {})


def _best_method(there: Measured, wanted: Settings, machines: list[Offer]) -> dict[str, Any]:
    if not (advice := recommend(there, wanted, machines)):
        return {}
    # No flag can take away the local-steps of a header, so one replaces it.
    fitted = {"local_steps": round(advice.projected.round_steps)}
    return advice.changes | (fitted if "local_steps" in advice.changes else {})

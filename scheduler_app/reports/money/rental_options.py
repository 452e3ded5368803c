"""Ways to rent for the same number of samples, projected from a dry run on one machine.

A step's time on another GPU is scaled by the provider's score. A transfer takes at least as long as was
measured, whatever bandwidth a host lists: distance limits an SSH channel, and the coordinator has one link.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from scheduler_app.backends.cloud.budget import Quote
from scheduler_app.backends.cloud.choice import best_of, find_offers
from scheduler_app.backends.cloud.job_needs import gpu_memory_for
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.torch_builds import ANY_TORCH, TorchNeeds
from scheduler_app.reports.money.projection import BYTES_PER_VALUE, Measured, Projected, project, recommend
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
    is_measured: bool  # or else its step time is scaled
    seconds: float  # from the request for a machine to the end
    cost_usd: float
    least_budget: float  # the cost, and what is held back
    settings: dict[str, Any]  # None removes one


@dataclass(frozen=True)
class Scaling:
    """How the training takes to more GPUs."""

    workers: tuple[int, ...] = WORKERS
    gpus_in_one_machine: tuple[int, ...] = GPUS_IN_ONE_MACHINE
    shares_steps: bool = True  # or else each worker takes as many, however many there are


def rental_options(
    measured: Measured,
    wanted: Settings,
    tried: Offer,
    torch: TorchNeeds = ANY_TORCH,
    scaling: Scaling = Scaling(),
) -> list[Option]:
    """Raises BadInput if the offers cannot be had."""
    needed = min(gpu_memory_for(measured.peak_memory_bytes), math.floor(tried.gpu_memory * 1.024))
    wanted = wanted.model_copy(update={"gpu_memory": max(wanted.gpu_memory or 0, needed)})
    base = wanted.model_copy(update={"gpu_type": None, "gpu_count": 1})
    market = [offer for offer in find_offers(base, at_least=0, torch=torch) if offer.speed]
    fastest = [max(market, key=lambda offer: offer.speed).gpu_name] if market else []
    best_buys = list(dict.fromkeys(offer.gpu_name for offer in market))[:BEST_BUYS]
    names = list(dict.fromkeys([tried.gpu_name, *best_buys, *fastest]))

    option = partial(_option, measured, wanted, tried, shares_steps=scaling.shares_steps)
    options: list[Option | None] = []
    for name in names if tried.speed else names[:1]:
        offers = _offers(base, [name], torch)
        options += [option(offers, nodes, wanted.gpus or 1) for nodes in scaling.workers]
    for gpus in (
        count for count in scaling.gpus_in_one_machine if count > (wanted.gpus or 1) and tried.speed
    ):
        if offers := _offers(base.model_copy(update={"gpus": gpus}), names, torch):
            options.append(option(offers, 1, gpus))
            break
    return list(filter(None, options))


def best_within(options: list[Option], budget: float) -> tuple[Option, Option] | None:
    """The cheapest and the fastest."""
    if not (within := [option for option in options if option.least_budget <= budget]):
        return None
    return min(within, key=lambda option: option.cost_usd), min(within, key=lambda option: option.seconds)


def one_machine_is_better(options: list[Option], budget: float) -> bool:
    """For each way to use several, a single one costs no more and is nearly as fast."""
    within = [option for option in options if option.least_budget <= budget]
    return all(
        any(
            one.nodes == 1
            and one.cost_usd <= several.cost_usd
            and CLEARLY_SOONER * one.seconds <= several.seconds
            for one in within
        )
        for several in within
    )


def _offers(base: Settings, names: list[str], torch: TorchNeeds) -> list[Offer]:
    """A name may stand for a family, of which only that member is meant."""
    found = find_offers(base.model_copy(update={"gpu_type": ",".join(names)}), at_least=0, torch=torch)
    return [offer for offer in found if offer.gpu_name in names]


def _option(
    measured: Measured,
    wanted: Settings,
    tried: Offer,
    offers: list[Offer],
    nodes: int,
    gpus: int,
    *,
    shares_steps: bool,
) -> Option | None:
    shape: dict[str, Any] = {"nodes": nodes}
    shape |= {"gpus": gpus, "procs": None} if gpus != (wanted.gpus or 1) else {}
    shape |= {"gpu_count": 1} if wanted.gpu_count > 1 else {}
    shape |= {"min_nodes": nodes} if wanted.min_nodes > nodes else {}
    machines = best_of(offers, wanted.model_copy(update=shape | {"budget": None})).chosen
    if len(machines) < nodes or not can_scale(tried, machines):
        return None
    name = machines[0].gpu_name
    there = scaled(measured, tried, machines, added_gpus="gpus" in shape)
    changes = shape | (_same_samples(measured, wanted, there, nodes * gpus) if shares_steps else {})
    changes, projected = _with_best_method(there, wanted, changes, machines)
    assert projected.cost_usd is not None
    held_back = Quote(wanted.model_copy(update=changes), machines).held_back
    if wanted.is_script:  # it works its steps out by itself
        changes.pop("steps", None)
    return Option(
        gpu_name=name,
        nodes=nodes,
        gpus=gpus,
        is_measured=name == tried.gpu_name and "gpus" not in shape,
        seconds=projected.seconds,
        cost_usd=projected.cost_usd,
        least_budget=projected.cost_usd + held_back,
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


def _same_samples(measured: Measured, wanted: Settings, there: Measured, processes: int) -> dict[str, Any]:
    """The length at which that many processes get through the samples of the run that was asked for."""
    share = wanted.nodes * wanted.processes / processes
    if wanted.round_seconds:
        return {"rounds": math.ceil(wanted.rounds * share * there.step_seconds / measured.step_seconds)}
    steps = wanted.steps or wanted.rounds * (wanted.local_steps or 0)
    return {"steps": math.ceil(steps * share)} | (
        {"local_steps": wanted.local_steps} if wanted.local_steps else {}
    )


def _with_best_method(
    there: Measured, wanted: Settings, changes: dict[str, Any], machines: list[Offer]
) -> tuple[dict[str, Any], Projected]:
    advised, _ = recommend(there, wanted.model_copy(update=changes)) or ({}, 0.0)
    changes = changes | advised
    scale = BYTES_PER_VALUE[changes.get("compress", wanted.compress)] / BYTES_PER_VALUE[wanted.compress]
    there = replace(
        there,
        transfer_seconds=there.transfer_seconds * scale,
        pushed_bytes=round(there.pushed_bytes * scale),
        pulled_bytes=round(there.pulled_bytes * scale),
    )
    projected = project(there, wanted.model_copy(update=changes), machines, one_link=True)
    if "local_steps" in advised:  # No flag can take away the local-steps of a header, so one replaces it.
        changes["local_steps"] = math.ceil(projected.round_seconds / there.step_seconds)
        projected = project(there, wanted.model_copy(update=changes), machines, one_link=True)
    return changes, projected

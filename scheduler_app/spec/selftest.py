"""The checks of `selftest` that train. Each is one run of jobs/checks/selftest.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scheduler_app.errors import BadInput, suggestion
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import Plan, PlannedRun, make_plan

ROUNDS, LOCAL_STEPS = 3, 8
PLAIN: dict[str, Any] = {
    "name": "selftest",
    "nodes": 1,
    "rounds": ROUNDS,
    "eval_every": ROUNDS,
    "local_steps": LOCAL_STEPS,
    "lr": 0.5,
    "strategy": "average",
    "compress": "none",
    "overlap": "off",
    "max_restarts": 0,
}
LARGE = {"features": 1024, "hidden": 1024}  # 8 MiB of weights
# How far from the reference a run may end, as a share of the way that the weights went.
EXACT, BF16, INT8, INT4 = 1e-4, 0.03, 0.01, 0.15


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    tolerance: float = EXACT

    @property
    def needs_gpu(self) -> bool:
        return self.name.startswith("gpu/")

    @property
    def is_between_nodes(self) -> bool:
        return self.settings.get("merge_on") == "node"

    def with_workers(self, count: int) -> "Case":
        return replace(self, settings=self.settings | {"nodes": count, "min_nodes": count})

    def given(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Its run's settings, on the machines that the user has `chosen`."""
        given: dict[str, Any] = {**PLAIN, **chosen, "merge_on": "coordinator", **self.settings}
        shape = {"workers": given["nodes"], "processes": given.get("procs", 1)}
        params = given.get("params", {}) | shape | {"merges": ROUNDS, "round_steps": LOCAL_STEPS}
        return given | {"gpus": shape["processes"] * self.needs_gpu, "params": params}


ON_EACH_DEVICE = [
    Case("fp32"),
    Case("bf16", {"precision": "bf16"}, BF16),
    Case("int8", {"compress": "int8"}, INT8),
    Case("int4", {"compress": "int4"}, INT4),
    Case("overlap", {"overlap": "on"}),
    Case("overlap-int8", {"overlap": "on", "compress": "int8"}, INT8),
    Case("group", {"procs": 2}),
    Case("compile", {"compile": True}),
    Case("speed", {"params": LARGE}),
]
CASES = [
    *(
        Case(f"{device}/{case.name}", case.settings, case.tolerance)
        for device in ("cpu", "gpu")
        for case in ON_EACH_DEVICE
    ),
    Case("merge", {"nodes": 2, "min_nodes": 2}),
    Case("link", {"params": LARGE}),
    # The last, so that a second machine is rented only for so long.
    Case("between-nodes", {"merge_on": "node", "params": LARGE}).with_workers(2),
]


def cases_named(words: Sequence[str]) -> list[Case]:
    """A word is a check's name, or either half of it. No words mean all."""
    known = {case.name: {case.name, *case.name.split("/")} for case in CASES}
    for word in words:
        if not any(word in group for group in known.values()):
            hint = suggestion(word, set().union(*known.values())) or f" They are: {', '.join(known)}."
            raise BadInput(f"There is no check called {word}.{hint}")
    return [case for case in CASES if not words or known[case.name] & set(words)]


def plan_of_checks(outline: Outline, checks: Mapping[str, Mapping[str, Any]]) -> Plan:
    """A set whose runs may differ in any setting, which those of a sweep may not."""
    plans = {name: make_plan(outline, given) for name, given in checks.items()}
    runs = [
        PlannedRun(plan.runs[0].settings, {"check": name} | plan.runs[0].params)
        for name, plan in plans.items()
    ]
    first = next(iter(plans.values()))
    return Plan(first.settings, runs, first.warnings)

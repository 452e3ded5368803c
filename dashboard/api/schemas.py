"""The replies, as the OpenAPI document describes them. Further keys pass through."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from scheduler_app.engine.machines import Facts
from scheduler_app.models import Reason, State

Figure = float | Literal["NaN", "Infinity", "-Infinity"]


class Reply(BaseModel):
    model_config = ConfigDict(extra="allow")


class Refusal(Reply):
    detail: str
    field: str | None = Field(None, description="The setting or argument at fault")


def or_refusal(reply: Any, status: int = 200) -> dict[Any, Any]:
    return {status: reply, frozenset({400, 401, 403, 404}): Refusal}


class Round(Reply):
    number: int
    workers: int
    survivors: int
    samples: int
    started_at: float
    seconds: float
    pushed_bytes: int
    pulled_bytes: int
    weight_norm: Figure
    delta_norm: Figure
    loss: Figure | None = Field(description="A job's mean, or the last that a script logged, if any")


class Summary(Reply):
    last: float | None = Field(description="Null if it was not finite")
    lowest: float | None
    highest: float | None


class Best(Reply):
    run: str = Field(examples=["7.2"])
    value: float
    metric: str = Field(examples=["eval/val_loss"])
    statistic: str = Field(description="last, lowest or highest")
    better: str = Field(description="lower or higher")


class Run(Reply):
    id: str = Field(examples=["7.1"])
    state: State
    reason: Reason | None
    message: str
    params: dict[str, Any]
    result: dict[str, Figure]
    result_round: int | None = Field(description="The round whose weights `result` was measured on")
    model_round: int | None = Field(description="The last round that the latest checkpoint holds")
    cost_usd: float
    metrics: dict[str, Summary]
    rounds: list[Round]


class Heading(Reply):
    id: str = Field(examples=["7"])
    state: State
    name: str
    project: str
    user: str | None
    run_count: int
    created_at: float


class Wait(Reply):
    nodes: list[str]
    hourly_usd: float = Field(description="Of them all")
    until: float


class Experiment(Heading):
    settings: dict[str, Any]
    waiting: list[Wait] = Field(description="Its rented machines that wait for a next run, and still bill")
    best: Best | None = Field(description="Of a set")
    runs: list[Run]


class ExperimentPage(Reply):
    experiments: list[Heading]
    page: int
    pages: int
    total: int


class Event(Reply):
    seq: int
    kind: str
    time: float = Field(description="When it ended")
    round: int | None
    rank: int | None
    duration: float | None
    bytes: int | None
    error: str
    data: dict[str, Any]
    superseded: bool = Field(description="Its round was run again after a rewind")


class Point(Reply):
    name: str
    round: int
    samples: int
    time: float
    value: Figure


class Printed(Reply):
    rank: int
    time: float
    text: str


class Stretch(Reply):
    state: State = Field(description="Of the run. Once it has ended and `more` is false, that was all")
    cursor: int | str = Field(description="Pass it as `after` to get what follows")
    more: bool = Field(description="Whether more is stored already")


class Events(Stretch):
    events: list[Event]


class Metrics(Stretch):
    metrics: list[Point]


class Line(Reply):
    rank: int | None = Field(description="Null for the whole run: the workers' mean, or its evaluation")
    steps: list[int]
    values: list[float | str] = Field(description='"NaN", "Infinity" or "-Infinity" where not finite')


class Curves(Reply):
    names: list[str]
    lines: list[Line]


class Effort(Reply):
    steps: float | None
    training_seconds: float | None
    seconds_since_submission: float | None
    usd: float | None = Field(description="Null if it rents nothing")


class Compared(Reply):
    id: str = Field(examples=["7.1"])
    state: State
    workers: int
    differs: dict[str, Any] = Field(description="Its settings and parameters on which the runs differ")
    total: dict[str, Any] = Field(description="The whole run's `steps`, `seconds` and `usd`")
    lost: dict[str, Any] = Field(description="To faults: `steps`, `rows`, `untrained_rows` and `usd`")
    best: float | None
    reached: Effort | None = Field(description="What it took to reach the level, if it did")
    ratios: Effort = Field(description="Those figures over those of the run `against`")
    verdict: str = Field(examples=["8.1 (4 workers): 2.6 times sooner, for 1.5 times the money."])


class Comparison(Reply):
    metric: str
    better: str = Field(description="lower or higher")
    level: float | None = Field(description="Null while no run has a value")
    against: str
    caveats: list[str]
    runs: list[Compared]


class Checkpoints(Reply):
    rounds: list[int]


class Output(Stretch):
    output: list[Printed]


class File(Reply):
    name: str
    bytes: int
    modified: int = Field(description="In nanoseconds since 1970")
    mode: int
    link: str = Field(description="Its target, if it is a link")


class Files(Reply):
    files: list[File]


class Server(Reply):
    version: str
    user: str = Field(description="Whom the token acts as")
    role: str


class Node(Reply):
    name: str
    backend: str
    state: str
    enabled: bool
    slots: int
    slots_taken: int
    facts: Facts | None = Field(description="From the last check that succeeded")
    problem: str = Field(description="Why the last check or start of a worker failed; in full for staff")
    checked_at: float | None
    hourly_usd: float | None = Field(description="Of a rented machine")
    waits_until: float | None = Field(description="Of a rented machine that waits for a next run")


class Nodes(Reply):
    nodes: list[Node]

"""The runs that a list of ids names."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment, JobRun
from scheduler_app.models.runs import UnknownId
from scheduler_app.reports.tables.ranking import Ranking

MOST_RUNS = 30
LEFT_OUT = f"At most {MOST_RUNS} runs are compared at once. Of a larger set, these are the best."


class Chosen(NamedTuple):
    runs: list[JobRun]
    left_out: bool  # there were too many
    unknown: list[str]  # a shared link outlives the runs that are deleted

    def check(self) -> None:
        if self.unknown:
            raise UnknownId(f"{self.unknown[0]:.40}")
        if not self.runs:
            raise BadInput("Name the runs to compare, such as 7, 8.2.", "runs")


def labels_in(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,]+", ",".join(texts))))


def choose_runs(texts: Iterable[str]) -> Chosen:
    """Of a large set, the best are taken."""
    labels = labels_in(texts)
    runs: list[JobRun] = []
    unknown = []
    for label in labels[: MOST_RUNS + 1]:
        try:
            named = list(JobRun.named(label)[: MOST_RUNS + 1])
        except UnknownId:
            unknown.append(label)
            continue
        if len(named) > MOST_RUNS:
            runs += [run for run, _ in Ranking.of(Experiment.find(label)).top(MOST_RUNS)]
        runs += named
    runs = list(dict.fromkeys(runs))
    return Chosen(runs[:MOST_RUNS], len(runs) > MOST_RUNS or len(labels) > MOST_RUNS + 1, unknown)

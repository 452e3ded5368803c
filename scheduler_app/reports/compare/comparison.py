"""The tables and the document of a comparison, which the page, the command and the API share."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

from scheduler_app.engine.events import strict_json
from scheduler_app.models import JobRun, MetricSummary
from scheduler_app.reports.compare import verdicts
from scheduler_app.reports.compare.differences import differences
from scheduler_app.reports.compare.reaching import Effort, Question, Race, Reach
from scheduler_app.reports.figures.curves import curve_names
from scheduler_app.reports.formats import UNKNOWN, duration, number, one_line, usd
from scheduler_app.reports.run.axes import Axes
from scheduler_app.reports.run.clock import total_seconds
from scheduler_app.reports.run.headline_metric import LOSS, headline_metric, most_telling
from scheduler_app.reports.run.losses import losses_of
from scheduler_app.reports.run.results import result_rounds
from scheduler_app.reports.tables.table import (
    Cell,
    Column,
    Row,
    Table,
    id_cell,
    state_cell,
    text_cell,
    value_cell,
)

SHOWN_METRICS = 4  # they fit a screen of 1280 px
EXPORTED_METRICS = 12
Columns = list[tuple[Column, list[Cell]]]


class Comparison:
    def __init__(self, runs: list[JobRun], question: Question) -> None:
        self.runs = runs
        self.race = Race.of(runs, question)
        self.metrics = curve_names(runs)

    @cached_property
    def differing(self) -> dict[str, list[Any]]:
        return differences(self.runs)

    @property
    def goal(self) -> str:
        return verdicts.goal(self.race)

    @cached_property
    def verdicts(self) -> list[str]:
        sentences = (verdicts.verdict(self.race, reach) for reach in self.race.reaches)
        return [sentence for sentence in sentences if sentence]

    @property
    def caveats(self) -> list[str]:
        return verdicts.caveats(self.race)

    def race_table(self) -> Table:
        reaches = self.race.reaches
        efforts = [reach.effort or Effort() for reach in reaches]
        ratios = [self.race.ratios(reach) for reach in reaches]
        speedups = [ratio.training_seconds and 1 / ratio.training_seconds for ratio in ratios]
        waits = [_minutes(effort.seconds_since_submission) for effort in efforts]
        columns = [
            self._ids(),
            _figures("WORKERS", [run.settings["nodes"] for run in self.runs], str),
            _figures("BEST", [reach.best for reach in reaches], number),
            _figures("STEPS", [effort.steps for effort in efforts], "{:,.0f}".format),
            _figures("MINUTES", [_minutes(effort.training_seconds) for effort in efforts], _short),
            _figures("SINCE SUBMISSION", waits, _short),
            _figures("DOLLARS", [effort.usd for effort in efforts], usd),
            _figures("SOONER", speedups, _factor),
            _figures("MONEY", [ratio.usd for ratio in ratios], _factor),
        ]
        return _table(columns)

    def results_table(self) -> Table:
        leading = [name for name in (self.race.metric, LOSS) if name in self.metrics]
        scores = [name for name in most_telling(self.metrics) if headline_metric([name])]
        shown = list(dict.fromkeys([*leading, *scores]))[:SHOWN_METRICS]
        columns = [
            self._ids(),
            self._states(),
            _figures("STEPS", [_steps_of(run) for run in self.runs], "{:,}".format),
            _figures("TOTAL TIME", [total_seconds(run) for run in self.runs], duration),
            _figures("COST", [run.cost_usd or None for run in self.runs], usd),
            *self._last_values(shown),
        ]
        return _table(columns)

    def differences_table(self) -> Table:
        return _table([self._ids(), self._names(), *self._settings()])

    def whole_table(self) -> Table:
        """The differences and the results, for a file."""
        results = self._last_values(self.metrics[:EXPORTED_METRICS])
        return _table([self._ids(), self._names(), self._states(), *self._settings(), *results])

    def document(self) -> dict[str, Any]:
        race = self.race
        return strict_json(
            {
                "metric": race.metric,
                "better": race.better,
                "level": race.level,
                "against": race.baseline.run.label,
                "caveats": self.caveats,
                "runs": [self._run_document(place, reach) for place, reach in enumerate(race.reaches)],
            }
        )

    def _run_document(self, place: int, reach: Reach) -> dict[str, Any]:
        run = reach.run
        return {
            "id": run.label,
            "state": run.state,
            "workers": run.settings["nodes"],
            "differs": {name: values[place] for name, values in self.differing.items()},
            "total": {"steps": _steps_of(run), "seconds": total_seconds(run), "usd": run.cost_usd},
            "lost": asdict(losses_of(run)),
            "best": reach.best,
            "reached": asdict(reach.effort) if reach.effort else None,
            "ratios": asdict(self.race.ratios(reach)),
            "verdict": verdicts.verdict(self.race, reach),
        }

    def _ids(self) -> tuple[Column, list[Cell]]:
        return Column("RUN"), [id_cell(run.label) for run in self.runs]

    def _names(self) -> tuple[Column, list[Cell]]:
        return Column("NAME", wide=True), [text_cell(run.experiment.name) for run in self.runs]

    def _states(self) -> tuple[Column, list[Cell]]:
        return Column("STATE"), [state_cell(run.state) for run in self.runs]

    def _settings(self) -> Columns:
        return [
            (Column(one_line(name), wide=True), [value_cell(value, number) for value in values])
            for name, values in self.differing.items()
        ]

    def _last_values(self, metrics: list[str]) -> Columns:
        summaries = MetricSummary.objects.filter(run__in=self.runs, name__in=metrics)
        last = {(run, name): value for run, name, value in summaries.values_list("run", "name", "last")}
        columns = [
            _figures(one_line(name), [last.get((run.pk, name)) for run in self.runs], number)
            for name in metrics
        ]
        if rounds := result_rounds(self.runs):
            columns.append(_figures("RESULT ROUND", [rounds.get(run.pk) for run in self.runs], number))
        return columns


def _steps_of(run: JobRun) -> int:
    """The first release did not count them."""
    return run.steps_done or Axes(run).steps_in(run.rounds_done)


def _figures(name: str, values: list[Any], write: Callable[[Any], str]) -> tuple[Column, list[Cell]]:
    cells = [Cell(UNKNOWN if value is None else write(value), value) for value in values]
    return Column(name, numeric=True), cells


def _table(columns: Columns) -> Table:
    rows = zip(*(cells for _, cells in columns), strict=True)
    return Table([column for column, _ in columns], [Row(list(cells)) for cells in rows])


def _minutes(seconds: float | None) -> float | None:
    return None if seconds is None else seconds / 60


def _short(amount: float) -> str:
    return f"{amount:,.1f}" if amount >= 1 else f"{amount:.2g}"


def _factor(ratio: float) -> str:
    return f"{verdicts.times(ratio)}x"

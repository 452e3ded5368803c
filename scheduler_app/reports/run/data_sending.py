"""What is shown of a run's `data`."""

from dataclasses import dataclass

from scheduler_app.models import LIVE, Experiment, JobRun
from scheduler_app.reports.formats import duration, one_line, size
from scheduler_app.units import counted


@dataclass(frozen=True)
class Sending:
    """The data that is under way, over all the nodes that are being sent some."""

    names: list[str]
    nodes: int
    done: int
    total: int
    rate: float

    @property
    def amount(self) -> str:
        return f"{size(self.done)}/{size(self.total)}"

    @property
    def outlook(self) -> str:
        what = f"{one_line(', '.join(self.names))} to {counted(self.nodes, 'node')}"
        if not self.rate:
            return what
        return f"{what}, {size(self.rate)}/s, {duration((self.total - self.done) / self.rate)} left"


def sending_of(run: JobRun) -> Sending | None:
    return Sending(**run.sending) if run.sending and run.state in LIVE else None


def data_lines(experiment: Experiment) -> list[str]:
    return [
        f"{entry['name']} ({size(entry['size'])}, {counted(entry['files'], 'file')}, {entry['digest'][:8]})"
        for entry in experiment.data
    ]

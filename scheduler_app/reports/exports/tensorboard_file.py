"""A run's curves by step as a TensorBoard event file."""

from importlib.util import find_spec
from typing import IO, Any

import numpy as np

from scheduler_app.engine.events import Kind
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from scheduler_app.reports.exports.step_lines import line_names
from scheduler_app.reports.figures.marks import Place
from scheduler_app.reports.figures.series import series_of
from scheduler_app.reports.run.axes import Axes


def check_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise BadInput("TensorBoard is not installed beside Roundhouse. Run: pip install tensorboard")


class EventFile:
    """Remembers what it has written, so that a live run's file only grows."""

    def __init__(self, run: JobRun) -> None:
        check_tensorboard()
        self.name = f"events.out.tfevents.{run.experiment.created_at.timestamp():.0f}.roundhouse.{run}"
        self.seq: int | None = None  # the run's, when it was last written
        self.last_steps: dict[str, float] = {}
        self.last_values: dict[str, float] = {}  # a script may still log more at that step

    def append_news(self, run: JobRun, file: IO[bytes]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        def write(**fields: Any) -> None:
            RecordWriter(file).write(Event(**fields).SerializeToString())

        # TensorBoard forgets all from the step of a START on, except at the first.
        start = SessionLog(status=SessionLog.START)
        axes = Axes(run)
        created = run.experiment.created_at.timestamp()
        if self.seq is None:
            write(wall_time=created, file_version="brain.Event:2")
            write(wall_time=created, session_log=start)
        elif (kept := self._steps_kept(axes)) is not None:
            write(step=kept + 1, session_log=start)
            self.last_values = {
                name: value for name, value in self.last_values.items() if self.last_steps[name] <= kept
            }
            self.last_steps = {name: min(last, kept) for name, last in self.last_steps.items()}
        self.seq = run.last_seq

        # Beyond the merged steps, the mean may still lack some workers.
        merged = axes.steps_in(run.rounds_done)
        for name in line_names(run):
            series = series_of(axes, name, whole=True)
            news = series[series.steps >= self.last_steps.get(name, 0)]
            news = news if run.ended else news[news.steps <= merged]
            times = np.nan_to_num(news.times, nan=created)
            for step, time, value in zip(news.steps, times, news.values, strict=True):
                if step == self.last_steps.get(name) and self._is_unchanged(name, value):
                    continue
                scalar = {"tag": name, "simple_value": value}
                write(wall_time=time, step=int(step), summary={"value": [scalar]})
                self.last_steps[name] = step
                self.last_values[name] = value

    def _is_unchanged(self, name: str, value: float) -> bool:
        return np.array_equal(value, self.last_values.get(name, value), equal_nan=True)

    def _steps_kept(self, axes: Axes) -> int | None:
        """None unless the run has gone back since the last write."""
        news = axes.run.events.filter(seq__gt=self.seq or 0, seq__lte=axes.run.last_seq)
        rewinds = news.filter(kind=Kind.REWIND)
        places = [Place(rewind.round or 0, rewind.data.get("steps")) for rewind in rewinds]
        return min((place.step_among(axes) for place in places), default=None)

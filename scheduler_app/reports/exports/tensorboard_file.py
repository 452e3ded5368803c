"""A run's metrics as a TensorBoard event file. The step is the round."""

import math
from importlib.util import find_spec
from typing import IO, Any

from django.db.models import Min

from scheduler_app.engine.events import Kind
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun


def check_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise BadInput("TensorBoard is not installed beside Roundhouse. Run: pip install tensorboard")


class EventFile:
    """Remembers what it has written, so that a live run's file only grows."""

    def __init__(self, run: JobRun) -> None:
        check_tensorboard()
        self.name = f"events.out.tfevents.{run.experiment.created_at.timestamp():.0f}.roundhouse.{run}"
        self.seq: int | None = None  # the run's, when it was last written
        self.last_rounds: dict[str, int] = {}
        self.last_values: dict[str, float | None] = {}  # a script may still log more in that round

    def append_news(self, run: JobRun, file: IO[bytes]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        def write(**fields: Any) -> None:
            RecordWriter(file).write(Event(**fields).SerializeToString())

        # TensorBoard forgets all from the step of a START on, except at the first.
        start = SessionLog(status=SessionLog.START)
        if self.seq is None:
            created = run.experiment.created_at.timestamp()
            write(wall_time=created, file_version="brain.Event:2")
            write(wall_time=created, session_log=start)
        elif (back_to := self._rewound_to(run)) is not None:
            write(step=back_to, session_log=start)
            self.last_values = {
                name: value for name, value in self.last_values.items() if self.last_rounds[name] < back_to
            }
            self.last_rounds = {name: min(last, back_to - 1) for name, last in self.last_rounds.items()}
        self.seq = run.last_seq

        for name in run.metrics.order_by("name").values_list("name", flat=True).distinct():
            news = run.metrics.filter(name=name, round__gte=self.last_rounds.get(name, 0)).order_by("round")
            for number, time, value in news.values_list("round", "time", "value").iterator():
                if number == self.last_rounds.get(name) and value == self.last_values.get(name, value):
                    continue
                scalar = {"tag": name, "simple_value": math.nan if value is None else value}
                write(wall_time=time, step=number, summary={"value": [scalar]})
                self.last_rounds[name], self.last_values[name] = number, value

    def _rewound_to(self, run: JobRun) -> int | None:
        rewinds = run.events.filter(seq__gt=self.seq or 0, seq__lte=run.last_seq, kind=Kind.REWIND)
        return rewinds.aggregate(round=Min("round"))["round"]

"""The `rh_run` that a job's functions may take."""

from __future__ import annotations

from typing import Any, NoReturn

from scheduler_app.worker.errors import JobError
from scheduler_app.worker.sync.live_run import LiveRun


class JobRun(LiveRun):
    results: dict[str, Any] | None = None  # while the job evaluates

    def shard(self, loader: Any) -> NoReturn:
        raise JobError(
            "Only a script shards its loader. Let make_data return the Dataset, which is dealt out."
        )

    def epochs(self, *bounds: int) -> NoReturn:
        raise JobError("Only a script counts its epochs. A job's functions may take `epoch`.")

    def keep(self, **things: Any) -> NoReturn:
        raise JobError("Only a script keeps state. In a job, make it a buffer or a part of the model.")

    def finish(self) -> NoReturn:
        raise JobError("Only a script finishes its run. To end a job early, set best and patience.")

    def log(self, *, eval: bool = False, **values: Any) -> None:
        if not hasattr(self, "sync") or (eval and self.results is None):
            raise JobError(
                "rh_run.log works in training, and with eval=True in evaluate. Move the call there."
            )
        numbers = self._numbers(values)
        if self.results is None:
            self.sync.tally.note(numbers)
        else:
            self.results.update(numbers)

    @property
    def _keeps_samples(self) -> bool:
        return self.rank == 0 or self.results is not None

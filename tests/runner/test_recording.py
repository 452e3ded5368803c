import asyncio

from scheduler_app.models import Coordinator
from scheduler_app.runner.claims import claim_next
from scheduler_app.runner.recording import DatabaseRecorder
from tests.dashboard.people import queue


def test_a_rewind_within_an_attempt_drops_also_what_is_not_yet_written(transactional_db, write_job):
    run = queue(write_job()).runs.get()
    recorder = DatabaseRecorder(claim_next(Coordinator.for_this_process(takes_queue=True)))
    recorder.settings = run.settings

    def train(round, loss):
        recorder.curves(0, {"train/loss": [(round + 1, loss)]})
        recorder.metrics(round, 0, {"train/loss": loss})
        recorder.account({}, round + 1)

    recorder.rewind(0, 0, 0)
    for round, loss in enumerate([5.0, 0.1, 99.0]):
        train(round, loss)
    recorder.rewind(1, 0, 1)
    train(1, 4.0)
    asyncio.run(recorder.flush())

    assert run.summaries.values_list("last", "lowest", "highest").get() == (4, 4, 5)
    assert (run.metrics.count(), run.events.filter(kind="rewind").count()) == (2, 1)

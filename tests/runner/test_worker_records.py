import pytest

from scheduler_app.runner.worker_records import GAP, StoredWorker
from tests.dashboard.people import queue
from tests.training import printed

MIB = 1 << 20


@pytest.mark.django_db
def test_past_50_mib_of_output_the_start_and_the_latest_end_are_kept(write_job):
    run, worker = queue(write_job()).runs.get(), StoredWorker(0)
    pieces = [f"{number}\n".ljust(MIB, "~") for number in range(60)]

    for piece in pieces:
        worker.printed(piece)
        worker.write(run, worker.take())
        worker.committed()

    kept = printed(run)
    assert kept.replace("~", "") == "".join([*pieces[:25], GAP, *pieces[-25:]]).replace("~", "")
    assert len(kept) == 50 * MIB + len(GAP)

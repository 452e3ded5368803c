import asyncio
import threading
from functools import partial

import pytest

from scheduler_app.database import db, db_in_turn


@pytest.mark.django_db(transaction=True)
async def test_a_call_waits_for_one_write_of_the_live_runs_and_those_keep_their_order():
    done, has_begun, may_end = [], threading.Event(), threading.Event()

    def slow_write():
        has_begun.set()
        may_end.wait()
        done.append(0)

    writes = [slow_write, *(partial(done.append, number) for number in (1, 2, 3))]
    calls = [asyncio.create_task(db_in_turn(write)) for write in writes]
    await asyncio.to_thread(has_begun.wait)
    calls.append(asyncio.create_task(db(done.append, "claim")))
    await asyncio.sleep(0)  # It is in the queue now.
    may_end.set()
    await asyncio.gather(*calls)
    assert done == [0, "claim", 1, 2, 3]

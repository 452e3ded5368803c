"""A script may prepare, validate or save for long between two steps.

It has stalled only if it stands still.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from scheduler_app.protocol.messages import Progressing
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.processes import descendants_ticks

LOOK_SECONDS = 0.2
LEAST_CPU_SHARE = 0.1
LOOKS_AT_CHILDREN = 5  # one in so many, since that reads the whole table of processes


def keep_reporting_activity(channel: Channel, is_wanted: Callable[[], bool]) -> None:
    """It is active if its main thread moves on, if it uses the CPU, or if a process that it started does."""
    main_thread = threading.main_thread().ident or 0
    place = None
    cpu_seconds = time.process_time()
    children_ticks = 0
    still_looks = 0  # in a row
    with suppress(OSError):
        while frame := sys._current_frames().get(main_thread):
            place_before = place
            place = (id(frame), frame.f_lasti)
            del frame  # or the script's locals would outlive their function
            cpu_seconds_before = cpu_seconds
            cpu_seconds = time.process_time() - time.thread_time()
            uses_cpu = cpu_seconds - cpu_seconds_before > LEAST_CPU_SHARE * LOOK_SECONDS
            is_active = place != place_before or uses_cpu
            still_looks = 0 if is_active else still_looks + 1
            if not is_wanted():
                is_active = False
            elif still_looks and still_looks % LOOKS_AT_CHILDREN == 0:
                ticks_before = children_ticks
                children_ticks = descendants_ticks()
                is_active = children_ticks != ticks_before
            if is_active:
                channel.send(Progressing())
            time.sleep(LOOK_SECONDS)

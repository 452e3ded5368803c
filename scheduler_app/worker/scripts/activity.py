"""A script may prepare, validate or save for long between two steps.

It has stalled only if it stands still.
"""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress

from scheduler_app.protocol.messages import Progressing
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.processes import descendants_ticks

LOOK_SECONDS = 0.2
LEAST_CPU_SHARE = 0.1
LOOKS_AT_CHILDREN = 5  # one in so many, since that reads the whole table of processes


def keep_reporting_activity(channel: Channel) -> None:
    """It is active if its main thread moves on, if it uses the CPU, or if a process that it started does."""
    main, place, used, childrens, still = threading.main_thread().ident or 0, None, time.process_time(), 0, 0
    with suppress(OSError):
        while frame := sys._current_frames().get(main):
            place_before, used_before, childrens_before = place, used, childrens
            place, used = (id(frame), frame.f_lasti), time.process_time() - time.thread_time()
            del frame  # or the script's locals would outlive their function
            is_active = place != place_before or used - used_before > LEAST_CPU_SHARE * LOOK_SECONDS
            still = 0 if is_active else still + 1
            if still and not still % LOOKS_AT_CHILDREN:
                childrens = descendants_ticks()
            if is_active or childrens != childrens_before:
                channel.send(Progressing())
            time.sleep(LOOK_SECONDS)

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import psutil
from django.db import models, transaction

from scheduler_app.models import fields
from scheduler_app.models.clock import has_run_out, lease_end

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@cache
def this_host() -> str:
    """Names the set of processes whose ids this one can look up: containers and clones may share a name."""
    with suppress(OSError):  # the first namespace has the same number on every machine
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()} {BOOT_ID.read_text().strip()}"
    return socket.gethostname()


def process_start(pid: int) -> str | None:
    """Tells a process from a later one with its id. None if it is gone."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # clock ticks since boot, which setting the clock does not move
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
        return str(process.create_time())
    except (psutil.Error, OSError):
        return None


class Installation(models.Model):
    """The one row names the data folder that a PostgreSQL database belongs with."""

    name = fields.CharField(max_length=64)

    def __str__(self) -> str:
        return self.name


class Coordinator(models.Model):
    """A process that runs round loops. Its one lease covers all the runs that it owns."""

    host = fields.CharField(max_length=300)
    pid = models.PositiveBigIntegerField()
    process_start = fields.CharField(max_length=40)
    takes_queue = models.BooleanField(help_text="A scheduler, as opposed to one `train` command.")
    lease_until = models.DateTimeField(default=lease_end)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host.split()[0]}"

    @classmethod
    def for_this_process(cls, *, takes_queue: bool) -> Self:
        pid = os.getpid()
        return cls.objects.create(
            host=this_host(), pid=pid, process_start=process_start(pid) or "", takes_queue=takes_queue
        )

    @classmethod
    def scheduler_is_up(cls) -> bool:
        return any(not scheduler.is_gone() for scheduler in cls.objects.filter(takes_queue=True))

    @property
    def lease_expired(self) -> bool:
        return has_run_out(self.lease_until)

    def is_gone(self) -> bool:
        if self.host != this_host():
            return self.lease_expired
        if process_start(self.pid) != self.process_start:
            return True
        # It was suspended. Another scheduler can take a scheduler's place, but a `train` is waited for.
        return self.lease_expired and self.takes_queue and self.pid != os.getpid()

    @transaction.atomic  # so that on SQLite its term begins after any wait for the turn to write
    def renew(self) -> None:
        """One that was frozen has lost its row with its lease, and two of its threads may put it back."""
        self.lease_until = lease_end()
        Coordinator.objects.bulk_create(
            [self], update_conflicts=True, unique_fields=["id"], update_fields=["lease_until"]
        )

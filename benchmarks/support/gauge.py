"""Samples the coordinator's memory and CPU time from outside. Linux only."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

import numpy
import psutil

from benchmarks.support.roundhouse import Training

SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Sample:
    time: float
    cpu: float
    resident: int
    most_resident: int  # the kernel's own high-water mark, so no peak between two samples is missed
    tmpfs: int  # of the whole machine
    spool: int


@dataclass(frozen=True)
class Use:
    idle: int  # resident as the run turns RUNNING: torch is loaded, but no weights yet
    peak: int  # resident, plus what tmpfs grew by
    spool: int
    cpu: float  # from then to the end of the last round


class Gauge:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.process = psutil.Process(training.process.popen.pid)
        self.samples: list[Sample] = []
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()

    def use(self) -> Use:
        """Waits for the coordinator to end."""
        self.thread.join()
        running = "kind = 'state' AND json_extract(data, '$.state') = 'RUNNING'"
        began = self.training.rows("event", running)[0]["time"]
        idle = [sample for sample in self.samples if sample.time < began][-1]
        busy = self.samples[self.samples.index(idle) :]
        times, cpu = [sample.time for sample in busy], [sample.cpu for sample in busy]
        cpu_before, cpu_after = numpy.interp([began, self.training.ends()[-1]], times, cpu)
        tmpfs = max(sample.tmpfs for sample in busy) - idle.tmpfs
        return Use(
            idle=idle.resident,
            peak=max(sample.most_resident for sample in busy) + tmpfs,
            spool=max(sample.spool for sample in busy),
            cpu=float(cpu_after - cpu_before),
        )

    def _watch(self) -> None:
        with suppress(psutil.Error, OSError, KeyError):  # each means that the process has ended
            while True:
                self.samples.append(self._sample())
                time.sleep(SAMPLE_SECONDS)

    def _sample(self) -> Sample:
        folder = Path("/proc", str(self.process.pid))
        kib = dict(re.findall(r"(Vm\w+):\s+(\d+)", (folder / "status").read_text()))
        cpu, spool = self.process.cpu_times(), 0
        for descriptor in (folder / "fd").iterdir():
            with suppress(FileNotFoundError):
                file = descriptor.stat()
                spool += file.st_size if S_ISREG(file.st_mode) and not file.st_nlink else 0
        return Sample(
            time=time.time(),  # last, so that nothing in the sample is newer
            cpu=cpu.user + cpu.system,
            resident=1024 * int(kib["VmRSS"]),
            most_resident=1024 * int(kib["VmHWM"]),
            tmpfs=psutil.virtual_memory().shared,
            spool=spool,
        )

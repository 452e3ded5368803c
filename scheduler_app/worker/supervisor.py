"""The worker's first process. It owns the stream to the coordinator, and runs no job code.

The job runs in children, the trainers. So heartbeats go on while the job holds the GIL, whatever the job
prints is kept out of the stream, and someone is left to report a crash and to clean up after it.
"""

from __future__ import annotations

import codecs
import hashlib
import os
import queue
import select
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from scheduler_app.wire import frames
from scheduler_app.worker import processes
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.environment import BuildFailed, python_for
from scheduler_app.worker.resources import Sampler, machine_facts
from scheduler_app.worker.spawn import Trainer, fork_trainers

HEARTBEAT_SECONDS = 0.5
FIRST_FRAME_SECONDS = 600


def main(home: str) -> NoReturn:
    with suppress(OSError):
        os.setsid()
    for descriptor in (0, 1):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as stream:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * frames.CHUNK)
    coordinator = Channel(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    coordinator.patience = FIRST_FRAME_SECONDS
    with suppress(EOFError):
        request = coordinator.receive()
        if request["type"] == "setup":
            Supervisor(coordinator, Path(home), request).run()
        coordinator.send("facts", facts=machine_facts())
    os._exit(0)


class Supervisor:
    def __init__(self, coordinator: Channel, home: Path, setup: dict[str, Any]) -> None:
        self.coordinator, self.home, self.setup = coordinator, home, setup
        self.inbox: queue.SimpleQueue[tuple[int, bytearray]] = queue.SimpleQueue()
        self.output_dir = home / "output" / setup["seat"]
        self.seat = home / "seats" / setup["seat"]
        self.seated = self.leaving = False
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        processes.adopt_orphans()
        # Forked now, while this process has one thread.
        self.trainers, self.output = fork_trainers(
            setup["processes"], [coordinator.reads, coordinator.writes]
        )

    def run(self) -> NoReturn:
        self.coordinator.patience = self.setup["link_timeout"]
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            # A successor repeats its signal, and each one would begin the search for descendants anew.
            signal.signal(number, lambda *_: self.leaving or self._leave())
        self._in_background(self._listen)
        self._in_background(self._beat)
        self._leave_after(self._work)

    def _work(self) -> None:
        processes.take_seat(self.seat)
        self.seated = True
        try:
            prepared = self._prepare()
        except BuildFailed as error:
            self.coordinator.send("error", text=str(error), signature="build" if error.job_at_fault else "")
            return
        except OSError as error:
            self.coordinator.send("error", text=f"The node could not be prepared: {error}", signature="")
            return
        for index, trainer in enumerate(self.trainers):
            trainer.channel.send(**self.setup | prepared, index=index)
        self._in_background(self._pass_down)
        self._in_background(self._sample)
        self._pass_up()

    def _prepare(self) -> dict[str, Any]:
        shutil.rmtree(self.output_dir, ignore_errors=True)
        self.output_dir.mkdir(parents=True)
        (rendezvous := self.seat.with_name(f"{self.seat.name}.group")).unlink(missing_ok=True)
        job, init = self.setup["job"], self.setup["init"]
        return {
            "folder": str(self._cached(job["digest"], unzip=True)),
            "init_file": init and str(self._cached(init, unzip=False)),
            "cache_dir": str(self.home / "cache" / job["cache"]),
            "output_dir": str(self.output_dir),
            "rendezvous": str(rendezvous),
            "python": python_for(
                job["dependencies"],
                self.home,
                announce=lambda text: self.coordinator.send("status", state="BUILDING", text=text),
                show=lambda text: self.coordinator.send("output", text=text),
            ),
        }

    def _cached(self, digest: str, *, unzip: bool) -> Path:
        path = self.home / "files" / digest
        with processes.locked(path):
            if not path.exists():
                download, unpacked = path.with_suffix(".part"), path.with_suffix(".unpacking")
                self._download(digest, download)
                if unzip:
                    shutil.rmtree(unpacked, ignore_errors=True)
                    with zipfile.ZipFile(download) as bundle:
                        bundle.extractall(unpacked)
                (unpacked if unzip else download).rename(path)
                download.unlink(missing_ok=True)
        return path

    def _download(self, digest: str, target: Path) -> None:
        self.coordinator.send("need", digest=digest)
        size = frames.parse_message(self.inbox.get()[1])["size"]
        received = hashlib.sha256()
        with target.open("wb") as file:
            while file.tell() < size:
                _, chunk = self.inbox.get()
                received.update(chunk)
                file.write(chunk)
        if received.hexdigest() != digest:
            raise BuildFailed(
                "The job's files are damaged in the coordinator's data folder. Submit it again."
            )

    def _listen(self) -> None:
        """Never waits for the trainer, so that a coordinator that has left is always noticed."""
        ping = frames.message_frame("ping")[frames.HEADER.size :]
        while True:
            frame = self.coordinator.read_frame()
            if frame != (frames.MESSAGE, ping):
                self.inbox.put(frame)

    def _beat(self) -> None:
        while True:
            self.coordinator.send("alive")
            time.sleep(HEARTBEAT_SECONDS)

    def _sample(self) -> None:
        sampler = Sampler([each.pid for each in self.trainers], self.setup["gpus"])
        began = time.monotonic()
        sampler.sample()
        while True:
            time.sleep(min(2.0, 0.5 + time.monotonic() - began))
            self.coordinator.send("usage", usage=sampler.sample())

    def _pass_down(self) -> None:
        while True:
            frame = self.inbox.get()
            with suppress(OSError):  # _pass_up reports the trainer's end
                self.trainers[0].channel.forward(*frame)

    def _pass_up(self) -> None:
        _, status = os.waitpid(self._pass_frames_until_an_end().pid, 0)
        if select.select([self.output], [], [], 0)[0]:
            self._pass_output()
        if not self.leaving:  # or our own kill would pass for the job's crash
            self.coordinator.send("exited", code=os.waitstatus_to_exitcode(status))

    def _pass_frames_until_an_end(self) -> Trainer:
        sources = [self.output, *(each.channel.reads for each in self.trainers)]
        while True:
            readable, _, _ = select.select(sources, [], [])
            # Output goes first: it was printed before the message that waits beside it.
            if self.output in readable and not self._pass_output():
                sources.remove(self.output)
            waiting = []  # a death goes before the errors that it causes in the others
            for trainer in self.trainers:
                if trainer.channel.reads in readable:
                    try:
                        waiting.append(trainer.channel.read_frame())
                    except EOFError:
                        return trainer
            for frame in waiting:
                self.coordinator.forward(*frame)

    def _pass_output(self) -> bool:
        printed = os.read(self.output, frames.CHUNK)
        if text := self.decoder.decode(printed):
            self.coordinator.send("output", text=text)
        return bool(printed)

    def _in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._leave_after, args=[work], name=work.__name__, daemon=True).start()

    def _leave_after(self, work: Callable[[], None]) -> NoReturn:
        try:
            with suppress(EOFError, ConnectionError):
                work()
        except Exception:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            self._leave()

    def _leave(self) -> NoReturn:
        self.leaving = True
        processes.kill_descendants()
        if self.seated:
            shutil.rmtree(self.output_dir, ignore_errors=True)
        processes.exit_with_descendants()

"""The worker's first process. It owns the stream to the coordinator, and runs no job code.

The job runs in children, the trainers. So heartbeats go on while the job holds the GIL, whatever the job
prints is kept out of the stream, and someone is left to report a crash and to clean up after it.
"""

from __future__ import annotations

import codecs
import hashlib
import logging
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
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.worker import agent, folders, processes
from scheduler_app.worker.channel import Channel, send_logs
from scheduler_app.worker.datasets import Datasets
from scheduler_app.worker.environment import BuildFailed, python_for
from scheduler_app.worker.outputs import Outputs
from scheduler_app.worker.resources import Sampler, machine_facts
from scheduler_app.worker.spawn import Trainer, fork_trainers, launches_for

HEARTBEAT_SECONDS = 0.5
FIRST_FRAME_SECONDS = 600
SAVING_SECONDS = 50
logger = logging.getLogger(__name__)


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
        agent.enter_socket_folder(Path(home))
        if isinstance(request, m.Attach):
            if not agent.hand_over(request.seat, request, coordinator):
                coordinator.send(m.Attached(None))
        elif isinstance(request, m.Dismiss):
            for seat in Path().glob(request.seats):
                agent.hand_over(seat.name, request, coordinator)
        elif not isinstance(request, m.Setup):
            coordinator.send(m.Facts(machine_facts()))
        elif request.version != m.VERSION:
            coordinator.send(m.Error(f"The worker speaks protocol {m.VERSION}, not {request.version}.", ""))
        elif not (request.lasts and agent.hand_over(request.seat, request, coordinator)):
            Supervisor(
                agent.LastingChannel(coordinator) if request.lasts else coordinator, Path(home), request
            ).run()
    os._exit(0)


class Supervisor:
    def __init__(self, coordinator: Channel, home: Path, setup: m.Setup) -> None:
        self.coordinator, self.home, self.setup = coordinator, home, setup
        self.inbox: queue.SimpleQueue[tuple[int, bytearray]] = queue.SimpleQueue()
        self.file_requests: queue.SimpleQueue[m.SendFiles] = queue.SimpleQueue()
        self.own_folder = home / "work" / setup.seat
        self.seat = home / "seats" / setup.seat
        self.kept_state = home / "work" / f"{setup.seat.partition('-')[0]}-{setup.run}-{setup.rank}.optimizer"
        self.seated = self.leaving = False
        self.is_ready = self.is_sending_files = False
        self.asker: agent.Connection | None = None
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        processes.adopt_orphans()
        # Forked now, while this process has one thread.
        self.trainers, self.output = fork_trainers(setup.processes, [coordinator.reads, coordinator.writes])

    def run(self) -> NoReturn:
        self.coordinator.patience = self.setup.lasts or self.setup.link_timeout
        if self.setup.logs:
            send_logs(self.coordinator)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            # A successor repeats its signal, and each one would begin the search for descendants anew.
            signal.signal(number, lambda *_: self.leaving or self._leave())
        self._in_background(self._listen)
        self._in_background(self._beat)
        self._leave_after(self._work)

    def _work(self) -> None:
        processes.take_seat(self.seat)
        self.seated = True
        if self.setup.lasts:
            self._in_background(partial(agent.listen, self.setup.seat, self._answer))
        if not self.setup.takes_over:
            self.kept_state.unlink(missing_ok=True)
        try:
            launches, workspace = self._prepare()
        except BuildFailed as error:
            return self.coordinator.send(m.Error(str(error), "build" if error.job_at_fault else ""))
        except OSError as error:
            return self.coordinator.send(m.Error(f"The node could not be prepared: {error}", ""))
        logger.debug("starts %s in %s", launches[0].python, workspace.folder)
        self.outputs = Outputs(
            Path(workspace.output_dir), self.own_folder / "copy", self.setup, self.trainers
        )
        self._in_background(self._send_files)
        for index, trainer in enumerate(self.trainers):
            for message in (launches[index], self.setup, replace(workspace, index=index)):
                trainer.channel.send(message)
        self._in_background(self._pass_down)
        self._in_background(self._sample)
        self._in_background(partial(folders.keep_tidy, self.home))
        return self._pass_up()

    def _prepare(self) -> tuple[list[m.Launch], m.Workspace]:
        setup, own = self.setup, self.own_folder
        shutil.rmtree(own, ignore_errors=True)
        for folder in (own / "output", cache_dir := self.home / "cache" / setup.cache_name):
            folder.mkdir(parents=True, exist_ok=True)
        folders.in_use(own, cache_dir, Path(__file__).parents[2])
        # A copy of its own, so that nothing that a job writes can change another run's code.
        with zipfile.ZipFile(self._cached(setup.bundle)) as bundle:
            bundle.extractall(own / "job")
        if setup.files:
            self._put_back(setup.files, own / "job")
        Datasets(self.home, self.coordinator.send, self.inbox.get).provide(setup.data, own / "job")
        workspace = m.Workspace(
            index=0,
            folder=str(own / "job"),
            cache_dir=str(cache_dir),
            output_dir=str(own / ("output" if setup.args is None else "job")),
            starting_weights=setup.starting_weights and str(self._cached(setup.starting_weights)),
            rendezvous=str(own / "group"),
            kept_state=str(self.kept_state),
        )
        python = python_for(
            setup.dependencies,
            self.home,
            announce=lambda text: self.coordinator.send(m.Status("BUILDING", text)),
            show=lambda text: self.coordinator.send(m.Printed(text)),
            for_gpu=bool(setup.gpus),
        )
        return launches_for(setup, python), workspace

    def _cached(self, digest: str) -> Path:
        path = self.home / "downloads" / digest
        with processes.locked(path):
            if not path.exists():
                self._download(digest, download := path.with_suffix(".part"))
                download.rename(path)
            folders.in_use(path)
        return path

    def _download(self, digest: str, target: Path) -> None:
        self.coordinator.send(m.Need(digest))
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

    def _put_back(self, files: dict[str, int], folder: Path) -> None:
        self.coordinator.send(m.Status("STARTING", "Putting back the files that the script wrote"))
        self.coordinator.send(m.Need(m.OWN_FILES))
        self.inbox.get()
        unread = memoryview(b"")
        for name, size in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                while missing := size - file.tell():
                    unread = unread or memoryview(self.inbox.get()[1])
                    unread = unread[file.write(unread[:missing]) :]

    def _send_files(self) -> None:
        while True:
            request, self.is_sending_files = self.file_requests.get(), True
            self.outputs.send(self.coordinator, request)
            self.is_sending_files = False

    def _answer(self, request: m.ToWorker, size: int, connection: agent.Connection) -> bool:
        """Whether this worker takes another stream. A stream that it takes and drops simply ends."""
        link, setup = self.coordinator, self.setup
        assert isinstance(link, agent.LastingChannel)
        if not isinstance(request, m.Attach | m.Dismiss | m.Setup) or request.run != setup.run:
            return False
        if isinstance(request, m.Dismiss):
            self._in_background(partial(self._be_dismissed, request.keeps_state, connection))
        elif request.attempt < setup.attempt:  # a coordinator that was replaced
            pass
        elif isinstance(request, m.Attach):
            link.resume(connection, request.received)
        else:
            # A script's loop cannot go back to the checkpoint's step.
            is_able = self.is_ready and not self.is_sending_files and setup.args is None
            if not (request.takes_over and is_able and agent.work_of(request) == agent.work_of(setup)):
                return False
            self.setup, self.outputs.sent = request, dict(self.outputs.given)
            link.start_anew(connection, size)
            self._tell_trainer(m.Rejoin())
        return True

    def _be_dismissed(self, keeps_state: bool, asker: agent.Connection) -> None:
        """`asker` is held, so that its stream ends only when this process does."""
        self.asker = asker
        if keeps_state and self.is_ready:
            self._tell_trainer(m.KeepState())  # it then ends, and this process with it
            time.sleep(SAVING_SECONDS)

    def _tell_trainer(self, message: m.ToWorker) -> None:
        self.inbox.put((frames.MESSAGE, bytearray(message.frame()[frames.HEADER.size :])))

    def _listen(self) -> None:
        """Never waits for the trainer, so that a coordinator that has left is always noticed."""
        while True:
            kind, body = frame = self.coordinator.read_frame()
            message = m.read_trusted(body) if kind == frames.MESSAGE else None
            if isinstance(message, m.SendFiles):
                self.file_requests.put(message)
            elif isinstance(message, m.Ping):
                self.coordinator.confirm(message.received)
            else:
                self.inbox.put(frame)

    def _beat(self) -> None:
        while True:
            self.coordinator.send(m.Alive(self.coordinator.received))
            time.sleep(HEARTBEAT_SECONDS)

    def _sample(self) -> None:
        sampler = Sampler([each.pid for each in self.trainers], self.setup.gpus)
        began = time.monotonic()
        sampler.sample()
        while True:
            time.sleep(min(2.0, 0.5 + time.monotonic() - began))
            self.coordinator.send(m.Sample(sampler.sample()))

    def _pass_down(self) -> None:
        while True:
            frame = self.inbox.get()
            with suppress(OSError):  # _pass_up reports the trainer's end
                self.trainers[0].channel.forward(*frame)

    def _pass_up(self) -> None:
        """The first end of a job's process is the worker's. A script's processes may each end well."""
        running, code, is_script = list(self.trainers), 0, self.setup.args is not None
        while running:
            running.remove(ended := self._pass_frames_until_an_end(running))
            code = ended.wait()
            if code or not is_script:
                break
        if select.select([self.output], [], [], 0)[0]:
            self._pass_output()
        self.is_ready = False
        if self.leaving or self.asker:  # or our own doing would pass for the job's crash
            return
        self.coordinator.send(m.Exited(code))
        if is_script or self.setup.lasts:  # files are still to be fetched, or the news is still to arrive
            threading.Event().wait()

    def _pass_frames_until_an_end(self, trainers: list[Trainer]) -> Trainer:
        sources = [self.output, *(each.channel.reads for each in trainers)]
        while True:
            readable, _, _ = select.select(sources, [], [])
            # Output goes first: it was printed before the message that waits beside it.
            if self.output in readable and not self._pass_output():
                sources.remove(self.output)
            waiting = []  # a death goes before the errors that it causes in the others
            for trainer in trainers:
                if trainer.channel.reads in readable:
                    try:
                        waiting.append(trainer.channel.read_frame())
                    except EOFError:
                        return trainer
            for frame in waiting:
                self._pass_frame(*frame)

    def _pass_frame(self, kind: int, body: bytearray) -> None:
        if kind == frames.MESSAGE and (m.is_a(m.Ready, body) or m.is_a(m.Error, body)):
            self.is_ready = m.is_a(m.Ready, body)
        self.coordinator.forward(kind, body)

    def _pass_output(self) -> bool:
        printed = os.read(self.output, frames.CHUNK)
        if text := self.decoder.decode(printed):
            self.coordinator.send(m.Printed(text))
        return bool(printed)

    def _in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._leave_after, args=[work], daemon=True).start()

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
            shutil.rmtree(self.own_folder, ignore_errors=True)
            (self.home / "sockets" / self.setup.seat).unlink(missing_ok=True)
        processes.exit_with_descendants()

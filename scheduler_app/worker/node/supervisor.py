"""The worker's first process. It owns the stream to the coordinator, and runs no job code.

The job runs in children, the trainers. So heartbeats go on while the job holds the GIL, whatever the job
prints is kept out of the stream, and someone is left to report a crash and to clean up after it.

It also stays when the job has ended, since files are still to be fetched, perhaps by another coordinator.
"""

from __future__ import annotations

import codecs
import logging
import os
import queue
import select
import shutil
import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import Bytes
from scheduler_app.worker import folders, processes
from scheduler_app.worker.channel import Channel, send_logs
from scheduler_app.worker.node import relay
from scheduler_app.worker.node.alarms import Alarms
from scheduler_app.worker.node.borrowed import take_part
from scheduler_app.worker.node.courier import Courier
from scheduler_app.worker.node.datasets import Datasets
from scheduler_app.worker.node.depot import enter_depot, open_depot
from scheduler_app.worker.node.downloads import Downloads
from scheduler_app.worker.node.environment import BuildFailed
from scheduler_app.worker.node.errands import Errands
from scheduler_app.worker.node.junction import StripedChannel
from scheduler_app.worker.node.lifetime import Lifetime
from scheduler_app.worker.node.outputs import Write
from scheduler_app.worker.node.provision import Provider
from scheduler_app.worker.node.rank_folder import RankFolder, name_of
from scheduler_app.worker.node.spawn import Trainer, fork_trainers, launches_for
from scheduler_app.worker.node.story import Story, body_of, framed
from scheduler_app.worker.resources import Sampler, machine_facts

HEARTBEAT_SECONDS = 0.5
FIRST_FRAME_SECONDS = 600
SAVING_SECONDS = 50
logger = logging.getLogger(__name__)


def main(home: str, hub: str) -> NoReturn:
    with suppress(OSError):
        os.setsid()
    coordinator = _take_over_standard_streams(hub)
    coordinator.patience = FIRST_FRAME_SECONDS
    with suppress(EOFError):
        _serve(coordinator.receive(), coordinator, Path(home))
    os._exit(0)


def _take_over_standard_streams(hub: str) -> Channel:
    """They lead to the coordinator. From now on nothing else can read from them, or print into them."""
    for descriptor in (0, 1):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as stream:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * frames.CHUNK)
    coordinator = StripedChannel(os.dup(0), os.dup(1), hub)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return coordinator


def _serve(request: m.ToWorker, coordinator: Channel, home: Path) -> None:
    """The first message says what this process is for. A worker that is still here may take it over."""
    relay.enter_socket_folder(home)
    if isinstance(request, m.Attach):
        if not relay.hand_over(request.seat, request, coordinator):
            coordinator.send(m.Attached(None))
    elif isinstance(request, m.Dismiss):
        for seat in Path().glob(request.seats):
            relay.hand_over(seat.name, request, coordinator)
        if not request.keeps_files:
            for folder in (home / "work").glob(name_of(request.seats, request.run, "*")):
                shutil.rmtree(folder, ignore_errors=True)
    elif isinstance(request, d.OpenDepot):
        open_depot(request, coordinator, home)
    elif isinstance(request, d.EnterDepot):
        enter_depot(request, coordinator, home)
    elif not isinstance(request, m.Setup):
        coordinator.send(m.Facts(machine_facts()))
    elif request.version != m.VERSION:
        coordinator.send(m.Error(f"The worker speaks protocol {m.VERSION}, not {request.version}.", ""))
    elif not request.lasts:
        Supervisor(coordinator, home, request).run()
    elif not relay.hand_over(request.seat, request, coordinator):
        Supervisor(relay.LastingChannel(coordinator), home, request).run()


def _wait_until_the_process_ends() -> None:
    """A thread whose work is done must not return, since that ends the worker."""
    threading.Event().wait()


class Supervisor(Lifetime):
    def __init__(self, coordinator: Channel, home: Path, setup: m.Setup) -> None:
        self.coordinator = coordinator
        self.home = home
        self.setup = setup
        self.inbox: queue.SimpleQueue[tuple[int, bytearray]] = queue.SimpleQueue()
        self.file_requests: queue.SimpleQueue[tuple[m.SendFiles, Write]] = queue.SimpleQueue()
        self.files_were_fetched = threading.Event()
        self.collected: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
        self.folder = RankFolder(home, setup, coordinator.send, self.inbox.get)
        self.courier = Courier(coordinator, home, self.folder.path, self._in_background)
        self.seat = home / "seats" / setup.seat
        self.kept_state = home / "work" / f"{self.folder.path.name}.optimizer"
        self.is_script = setup.args is not None
        self.story = Story()
        self.errands = Errands(home, self.folder, self.story, self.collected.put)
        self.telling = threading.Lock()  # so that a new coordinator hears each message of the story once
        self.leaving = threading.Lock()  # taken once, and never given back
        self.seated = False
        self.is_ready = False
        self.was_paused = False  # for its last files to be fetched
        self.alarms: Alarms | None = None
        self.asker: relay.Connection | None = None
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        processes.adopt_orphans()
        # Forked now, while this process has one thread.
        self.trainers, self.output = fork_trainers(
            1 if setup.is_command else setup.processes, [coordinator.reads, coordinator.writes]
        )

    def run(self) -> NoReturn:
        self.coordinator.patience = self.setup.lasts or self.setup.link_timeout
        if self.setup.logs:
            send_logs(self.coordinator)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, self._on_signal)
        self._in_background(self._listen)
        self._in_background(self._beat)
        self._leave_after(self._work)

    def _on_signal(self, *_: object) -> None:
        # A successor repeats its signal, and each one would begin the search for descendants anew.
        if not self.leaving.locked():
            self._leave()

    def _work(self) -> None:
        processes.take_seat(self.seat)
        processes.take_seat(self.folder.path / "lock")  # the rank's last worker may have had another seat
        self.seated = True
        folders.in_use(self.folder.path)
        if self.setup.lasts:
            self._in_background(partial(relay.listen, self.setup.seat, self._answer))
        if not self.setup.takes_over:
            self.kept_state.unlink(missing_ok=True)
        self._in_background(self._send_files)
        try:
            self._pick_up()
            launches, workspace = self._prepare()
        except BuildFailed as error:
            self.coordinator.send(m.Error(str(error), "build" if error.job_at_fault else ""))
            return
        except OSError as error:
            self.coordinator.send(m.Error(f"The node could not be prepared: {error}", ""))
            return
        logger.debug("starts %s in %s", launches[0].python, workspace.folder)
        if self.is_script:
            self._pass_answers_to_collectives()
        for index, trainer in enumerate(self.trainers):
            leash = self._watch_over(trainer) if self.is_script and not self.setup.is_command else ""
            for message in (launches[index], self.setup, replace(workspace, index=index, leash=leash)):
                trainer.channel.send(message)
        self._in_background(self._pass_down)
        self._in_background(self._sample)
        self._in_background(partial(folders.keep_tidy, self.home))
        self._pass_up()

    def _pick_up(self) -> None:
        """Has what the rank's last start left here fetched. If its script ended well, this never returns."""
        earlier = self.folder.find_earlier_outputs()
        if not earlier:
            return
        ledger = earlier.ledger
        if ledger.story and self.setup.attaches and ledger.work == self.folder.work:
            for message in ledger.story:
                self._pass_frame(frames.MESSAGE, message.encode())
            _wait_until_the_process_ends()
        if earlier.has_left_files():
            self.coordinator.send(m.FilesLeft())
            self.files_were_fetched.wait()

    def _prepare(self) -> tuple[list[m.Launch], m.Workspace]:
        setup = self.setup
        folder = self.folder
        cache_dir = self.home / "cache" / setup.cache_name
        cache_dir.mkdir(parents=True, exist_ok=True)
        folders.in_use(cache_dir, Path(__file__).parents[3])
        downloads = Downloads(self.home, self.coordinator.send, self.inbox.get)
        snapshot = downloads.snapshot(setup.bundle)
        folder.renew(snapshot)
        if self.is_script:
            self.alarms = Alarms(folder.path, folder.brief(cache_dir, downloads.left_behind()))
        self.was_paused = False  # that was to fetch the last start's files
        processes.continue_descendants()
        datasets = Datasets(self.home, self.coordinator.send, self.inbox.get)
        datasets.provide(setup.data, folder.job, folder.path)
        weights = setup.starting_weights
        workspace = m.Workspace(
            index=0,
            folder=str(folder.job),
            cache_dir=str(cache_dir),
            output_dir=str(folder.output),
            starting_weights=str(datasets.fetch([weights], folder.path)[0]) if weights else None,
            rendezvous=str(folder.path / "group"),
            began=time.time_ns(),
            leash="",
            kept_state=str(self.kept_state),
            watching=str(self.alarms.brief_path) if self.alarms else "",
        )
        return launches_for(setup, self._provide_python(snapshot)), workspace

    def _provide_python(self, snapshot: Path) -> str:
        setup = self.setup
        folder = self.folder
        provider = Provider(
            setup.recipe,
            setup.variables | setup.secrets,
            snapshot,
            self.home,
            announce=lambda text: self.coordinator.send(m.Status("BUILDING", text)),
            show=lambda text: self.coordinator.send(m.Printed(text)),
            for_gpu=bool(setup.gpus),
        )
        provided = provider.provide(folder.job, folder.path / "environment")
        if provided.added and self.is_script:  # or those files would pass for the script's results
            outputs = folder.outputs
            assert outputs
            found = outputs.find()
            outputs.ledger.given |= {
                name: found[name] for name in found if outputs.path_of(name) in provided.added
            }
            folder.save()
        return provided.python

    def _watch_over(self, trainer: Trainer) -> str:
        """Returns the leash for the script's witness, which is held until the script's end has been noted."""
        path = self.folder.path / f"leash-{trainer.pid}"
        os.mkfifo(path)
        leash = os.open(path, os.O_RDWR)
        outputs = self.folder.outputs
        assert outputs

        def note_end() -> None:
            code = trainer.wait()
            if code < 0:
                outputs.note_end(was_killed=True)
            elif code > 0:
                outputs.ledger.has_failed = True
            os.close(leash)
            _wait_until_the_process_ends()

        self._in_background(note_end)
        return str(path)

    def _pass_answers_to_collectives(self) -> None:
        """Through a named pipe, for whichever process of the program asks (world/exchange.py)."""
        path = self.folder.path / m.ANSWERS_PIPE
        os.mkfifo(path)
        pipe = Channel(-1, os.open(path, os.O_RDWR))

        def pass_on() -> None:
            while True:
                pipe.forward(frames.MESSAGE, self.collected.get())

        self._in_background(pass_on)

    def _send_files(self) -> None:
        while True:
            request, write = self.file_requests.get()
            if request.which == "last":
                self.was_paused = True
            assert self.folder.outputs
            with suppress(relay.Superseded):
                self.folder.outputs.send(write, request)

    def _answer(self, request: m.ToWorker, size: int, connection: relay.Connection) -> bool:
        """Whether this worker takes another stream. A stream that it takes and drops simply ends."""
        link = self.coordinator
        setup = self.setup
        assert isinstance(link, relay.LastingChannel)
        if not isinstance(request, m.Attach | m.Dismiss | m.Setup) or request.run != setup.run:
            return False
        if isinstance(request, m.Dismiss):
            self._in_background(partial(self._be_dismissed, request.keeps_state, connection))
        elif request.attempt < setup.attempt:  # a coordinator that was replaced
            pass
        elif isinstance(request, m.Attach):
            link.resume(connection, request.received)
        else:
            with self.telling:
                if not self._may_go_on_for(request):
                    return False
                self.setup = request
                self.courier.reset()
                is_training = not self.is_script or self.story.is_training
                told = self.story.before_ready if is_training else self.story.messages
                link.start_anew(connection, size, list(map(framed, told)), awaits_ready=is_training)
            if is_training:
                self._tell_trainer(m.Rejoin())
        return True

    def _may_go_on_for(self, request: m.Setup) -> bool:
        """If not, a new worker ends this one, and picks up its files."""
        if self.was_paused or relay.work_of(request) != relay.work_of(self.setup):
            return False
        if not self.is_script or self.story.is_training:
            return request.takes_over and self.is_ready
        return request.attaches and self.story.has(m.Started)

    def _be_dismissed(self, keeps_state: bool, asker: relay.Connection) -> None:
        """`asker` is held, so that its stream ends only when this process does."""
        self.asker = asker
        if keeps_state and self.is_ready and not self.story.has(m.PastTraining):
            processes.continue_descendants()
            self._tell_trainer(m.KeepState())  # it then ends, and this process with it
            time.sleep(SAVING_SECONDS)

    def _tell_trainer(self, message: m.ToWorker) -> None:
        self.inbox.put((frames.MESSAGE, bytearray(body_of(message))))

    def _listen(self) -> None:
        """Never waits for the trainer, so that a coordinator that has left is always noticed."""
        while True:
            kind, body = self.coordinator.read_frame()
            message = m.read_trusted(body) if kind == frames.MESSAGE else None
            if isinstance(message, m.SendFiles):
                self.file_requests.put((message, self.coordinator.writer()))
            elif isinstance(message, m.FilesKept) and self.folder.outputs:
                self.folder.outputs.confirm(message)
                self.files_were_fetched.set()
            elif isinstance(message, m.Collected):
                self.collected.put(body)
            elif isinstance(message, m.SharedPart):
                take_part(message, self.folder.path / m.SHARED_FOLDER, self.folder.job)
            elif isinstance(message, d.Errand):
                self.errands.begin(message, self.coordinator.writer())
            elif isinstance(message, m.ForCourier):
                self.courier.obey(message)
            elif isinstance(message, m.Ping):
                self.coordinator.confirm(message.received)
            else:
                self.story.note_incoming(kind, body)
                self.inbox.put((kind, body))

    def _beat(self) -> None:
        while True:
            self.coordinator.send(m.Alive(self.coordinator.received))
            time.sleep(HEARTBEAT_SECONDS)

    def _sample(self) -> None:
        sampler = Sampler([trainer.pid for trainer in self.trainers], self.setup.gpus)
        began = time.monotonic()
        sampler.sample()
        while True:
            time.sleep(min(2.0, 0.5 + time.monotonic() - began))
            self.coordinator.send(m.Sample(sampler.sample()))

    def _pass_down(self) -> None:
        while True:
            kind, body = self.inbox.get()
            with suppress(OSError):  # _pass_up reports the trainer's end
                if kind == frames.MESSAGE and m.is_a(m.Fetch, body):
                    for fetched in self.courier.unpack(body):
                        self.story.note_incoming(*fetched)
                        self.trainers[0].channel.forward(*fetched)
                else:
                    self.trainers[0].channel.forward(kind, body)

    def _pass_up(self) -> None:
        """The first end of a job's process is the worker's. A script's processes may each end well."""
        running = list(self.trainers)
        code = 0
        while running:
            ended = self._pass_frames_until_an_end(running)
            running.remove(ended)
            code = ended.wait()
            if code or not self.is_script:
                break
        readable, _, _ = select.select([self.output], [], [], 0)
        if readable:
            self._pass_output()
        self.is_ready = False
        if self.leaving.locked() or self.asker:  # or our own doing would pass for the job's crash
            return
        self._report_exit(code)
        _wait_until_the_process_ends()

    def _report_exit(self, code: int) -> None:
        outputs = self.folder.outputs
        assert outputs
        has_witness = self.is_script and not self.setup.is_command
        if code < 0 and not has_witness:
            outputs.note_unseen_end()
        elif self.is_script:
            outputs.ledger.has_failed |= code > 0
            outputs.note_end(was_killed=False)
        exited = body_of(m.Exited(code))
        has_ended_well = not (code or self.story.is_training or self.story.has(m.Error))
        if self.is_script and has_ended_well:
            outputs.ledger.story = [*self.story.messages, exited.decode()]
        with suppress(OSError):  # the script may have filled the disk
            self.folder.save()
        self._pass_frame(frames.MESSAGE, exited)

    def _pass_frames_until_an_end(self, trainers: list[Trainer]) -> Trainer:
        sources = [self.output, *(trainer.channel.reads for trainer in trainers)]
        if self.alarms:
            sources.append(self.alarms.pipe)
        while True:
            readable, _, _ = select.select(sources, [], [])
            if self.alarms and self.alarms.pipe in readable:
                for warning in self.alarms.news():
                    self._pass_frame(frames.MESSAGE, body_of(warning))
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

    def _pass_frame(self, kind: int, body: Bytes) -> None:
        if self.courier.take(kind, body):
            return
        is_message = kind == frames.MESSAGE
        if is_message and m.is_a(m.Ready, body):
            self.is_ready = True
        elif is_message and m.is_a(m.Error, body):
            self.is_ready = False
            if self.folder.outputs:
                self.folder.outputs.ledger.has_failed = True
        with self.telling:
            is_in_story = is_message and self.is_script and self.story.note(body)
            write = self.coordinator.writer()
        if not is_in_story:
            self.coordinator.forward(kind, body)
            return
        with suppress(relay.Superseded):  # the new coordinator has heard it with the story
            write(framed(bytes(body).decode()))

    def _pass_output(self) -> bool:
        printed = os.read(self.output, frames.CHUNK)
        if text := self.decoder.decode(printed):
            self.coordinator.send(m.Printed(text))
        return bool(printed)

    def _leave(self) -> NoReturn:
        self.leaving.acquire()
        try:
            if outputs := self.folder.outputs:
                processes.pause_descendants()
                outputs.note_end(was_killed=True)
            processes.kill_descendants()
            if self.seated:
                (self.home / "sockets" / self.setup.seat).unlink(missing_ok=True)
                self.folder.leave()
        finally:
            processes.exit_with_descendants()

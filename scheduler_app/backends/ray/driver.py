"""A Ray driver that joins sockets of the coordinator to processes on the cluster, one actor each.

It is a process of its own, since Ray blocks, takes over signals, and ends any process that loses the
cluster. It is run as a script and imports nothing of ours, so Ray sends the actor's code to the nodes.

Its standard input is a socket, on which it answers `connected` or `failed`, and then receives two files
for each actor: a stream, and one to write how it ended. A stream begins with a request, answered by any
number of `waiting`, then `placed` or `refused`. These are lines of JSON; the rest is the process's own.
When standard input closes the driver ends, and Ray ends its actors.
"""

import json
import os
import platform
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

PIECE = 8 << 20  # the most that one call carries
QUIET_SECONDS = 4  # an actor takes about that long to start on a busy node
EXIT_SECONDS = 5


def gather(connection: socket.socket) -> bytes:
    """What has arrived, as soon as anything has. Each call to an actor costs a round trip."""
    piece = bytearray()
    with suppress(OSError):
        while len(piece) < PIECE and (more := connection.recv(1 << 20, socket.MSG_DONTWAIT if piece else 0)):
            piece += more
    return bytes(piece)


class RoundhouseWorker:
    """The actor. It holds the resources, and its child uses them."""

    def start(self, arguments: list[str]) -> dict[str, Any]:
        context = ray.get_runtime_context()
        gpus = [self._uuid(gpu) for gpu in context.get_accelerator_ids().get("GPU", [])]
        self.stream, theirs = socket.socketpair()
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", *arguments],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self.errors,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)},
            )
        return {"host": platform.node(), "node_id": context.get_node_id(), "gpus": gpus}

    def read(self) -> bytes:
        return gather(self.stream)

    def write(self, piece: bytes) -> None:
        """An empty piece closes the process's input."""
        with suppress(OSError):  # `read` tells of its end
            if piece:
                self.stream.sendall(piece)
            else:
                self.stream.shutdown(socket.SHUT_WR)

    def ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode or 0
        how = f"killed by signal {-code}" if code < 0 else f"exit status {code}" if code else ""
        self.errors.seek(max(0, self.errors.seek(0, os.SEEK_END) - 1500))
        return ": ".join(filter(None, [how, self.errors.read().decode(errors="replace").strip()]))

    def _uuid(self, gpu: str) -> str:
        """Or Ray's own name for it, which CUDA takes too. nvidia-smi does not know a MIG slice's."""
        with suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=uuid", "--format=csv,noheader"]
            return subprocess.check_output(query, text=True, timeout=30).strip() or gpu
        return gpu


# One call waits in `read` while another writes.
Actor: Any = ray.remote(max_concurrency=2)(RoundhouseWorker)


class Relay:
    """One stream and its actor, from the request to the end of either."""

    def __init__(self, stream: socket.socket, report: IO[bytes], usual_gpus: int, attempt: int) -> None:
        self.stream = stream
        self.report = report
        self.usual_gpus = usual_gpus
        self.name = f"{attempt}-{uuid.uuid4().hex}"
        self.actor: Any = None
        self.said = ""
        self.fitted_at = time.monotonic()

    def run(self) -> None:
        self._end_with("the connection to the Ray cluster was lost")  # stands if Ray ends this process
        with self.stream, self.report:
            try:
                self._place(json.loads(self.stream.makefile("rb").readline()))
                threading.Thread(target=self._pass_down, daemon=True).start()
                while piece := self._result(self.actor.read.remote()):
                    self.stream.sendall(piece)
                self._end_with(self._result(self.actor.ending.remote()))
            except RayActorError as error:
                self._end_with(f"its Ray node or actor is gone: {_gist(error)}")
            except Exception as error:
                self._end_with(f"Ray failed: {_gist(error)}")
            finally:
                with suppress(Exception):
                    ray.kill(self.actor)
                with suppress(OSError):
                    self.stream.shutdown(socket.SHUT_RDWR)

    def _place(self, request: dict[str, Any]) -> None:
        cpus = request["cpus"]
        memory = request["memory"]
        gpus = request["gpus"]
        if gpus is None:
            gpus = self.usual_gpus
        self.actor = Actor.options(
            name=self.name, num_cpus=cpus, num_gpus=gpus, memory=memory or None
        ).remote()
        started = self.actor.start.remote(request["arguments"])
        needs = {"CPU": cpus, "memory": memory, "GPU": gpus}
        placed = self._result(started, meanwhile=lambda: self._explain_wait(needs, request["patience"]))
        tell(self.stream, placed=placed)

    def _explain_wait(self, needs: dict[str, float], patience: float) -> None:
        """Ray has no public way to tell whether an autoscaler may yet add a node that is large enough."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if any(all(node.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes):
            self.fitted_at = time.monotonic()
            text = f"Waiting for Ray to find room for {_amounts(needs)}"
        else:
            most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in needs}
            lack = f"No Ray node has {_amounts(needs)} (the most of each: {_amounts(most) or 'nothing'})"
            if time.monotonic() - self.fitted_at > patience:
                tell(self.stream, refused=lack)
                return
            text = f"{lack}. Waiting up to {patience:g} s for an autoscaler"
        if text != self.said:
            self.said = text
            tell(self.stream, waiting=text)

    def _pass_down(self) -> None:
        with suppress(Exception):  # `run` meets the same fault, and reports it
            while piece := gather(self.stream):
                self._result(self.actor.write.remote(piece))
            self._result(self.actor.write.remote(b""))

    def _result(self, call: Any, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Waits for as long as the coordinator does, so that a frozen worker cannot keep its actor."""
        hang_up = select.poll()
        hang_up.register(self.stream, select.POLLHUP)
        waited = 0
        while True:
            with suppress(GetTimeoutError):
                return ray.get(call, timeout=1)
            if hang_up.poll(0):
                raise ConnectionError("the coordinator has hung up")
            if (waited := waited + 1) % QUIET_SECONDS == 0:
                meanwhile()

    def _end_with(self, text: str) -> None:
        self.report.seek(0)
        self.report.truncate()
        self.report.write(text.encode(errors="replace"))


def tell(connection: socket.socket, **message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _amounts(resources: dict[str, float]) -> str:
    gib = round(resources["memory"] / 2**30, 2)
    amounts = [(resources["CPU"], "CPU"), (gib, "GiB"), (resources["GPU"], "GPU")]
    return ", ".join(f"{amount:g} {unit}" for amount, unit in amounts if amount)


def _gist(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    text = re.sub(r"Traceback \(most recent call last\):.* \w+Error: ", "", " ".join(str(cause).split()))
    return text[:400] or type(cause).__name__


def _why_not_connected(error: Exception) -> str:
    if "version mismatch" in str(error).lower():
        versions = re.search(r"Ray: (\S+)\s+Python: (\S+)", str(error))
        theirs = f"Ray {versions[1]} on Python {versions[2]}" if versions else "other versions"
        return (
            f"it runs {theirs}, and this is Ray {ray.__version__} on Python {platform.python_version()}. "
            "Install Roundhouse beside the cluster's own versions of both."
        )
    if "No node info found" in str(error.__cause__):
        return (
            "this machine is not one of its nodes. Join it with `ray start --address HOST:6379 "
            "--num-cpus 0 --num-gpus 0`, or set RAY_ADDRESS to ray://HOST:10001."
        )
    return _gist(error)


def _leave_with(coordinator: socket.socket) -> None:
    """Also while `ray.init` is still trying."""
    hang_up = select.poll()
    hang_up.register(coordinator, select.POLLHUP)
    hang_up.poll()
    signal.alarm(EXIT_SECONDS)


def _end_actors_before(attempt: int) -> None:
    """Those of a coordinator that is frozen or cut off would keep the room that its successor needs."""
    for name in ray.util.list_named_actors():
        with suppress(ValueError):  # it has ended meanwhile
            if int(name.partition("-")[0]) < attempt:
                ray.kill(ray.get_actor(name))


def main(address: str, namespace: str, attempt: int) -> None:
    coordinator = socket.socket(fileno=0)
    threading.Thread(target=_leave_with, args=[coordinator], daemon=True).start()
    try:
        ray.init(address, namespace=namespace, log_to_driver=False)
        _end_actors_before(attempt)
        # Asked once, or a run that lost the cluster's last GPU would go on slowly without one.
        usual_gpus = int(ray.cluster_resources().get("GPU", 0) > 0)
    except Exception as error:
        tell(coordinator, failed=_why_not_connected(error))
        return
    tell(coordinator, connected=True)
    while files := socket.recv_fds(coordinator, 1, 2)[1]:
        stream = socket.socket(fileno=files[0])
        report = os.fdopen(files[1], "wb", buffering=0)
        threading.Thread(target=Relay(stream, report, usual_gpus, attempt).run, daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))

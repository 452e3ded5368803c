"""Runs on the server's machine, as the account that installed it. It needs only Python's own library.

    machine.py install     sets up the code that it came with, and replaces the running server with it
    machine.py start|stop
    machine.py keep        runs `serve`, and runs it again if it dies; it is what `start` leaves behind
    machine.py COMMAND     any other is Roundhouse's own, on the server's data

All is in one private folder:

    roundhouse             a script that runs this program
    code-*/  python/       this version's code; a virtual environment, with the machine's own torch if any
    data/                  ROUNDHOUSE_HOME
    environment            NAME=VALUE lines for the server
    base-python            the path of the Python that the environment was made from
    port  server.log
    keeper  died           the keeper's lock and process id; a mark that `serve` has failed under it
"""

import fcntl
import importlib.metadata
import importlib.util
import json
import os
import random
import shlex
import shutil
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
import venv
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

CODE = Path(__file__).resolve().parents[3]
TOP = CODE.parent
PYTHON, SCRIPT, LOG = TOP / "python/bin/python", TOP / "roundhouse", TOP / "server.log"
UNIT = "roundhouse-server.service"
START_SECONDS, STOP_SECONDS = 300, 120
LARGEST_LOG = 20 << 20
# These begin the lines that are for the laptop, since a login may print anything.
SAID, RESULT = "roundhouse: ", "roundhouse-installed: "


def install() -> None:
    """The old server runs on until the new one is known to load."""
    order = json.loads((CODE / "order.json").read_text())
    (CODE / "order.json").unlink()  # It may hold the vast.ai key.
    with (TOP / "install.lock").open("w") as lock:
        if not _take(lock):
            sys.exit("Another `server install` is at work there. Wait for it.")
        _install_packages(order)
        _add_variables(order["variables"])
        run("Roundhouse does not load there", *_roundhouse("check"), env=environment())
        SCRIPT.write_text(f'#!/bin/sh\nexec {shlex.join([str(PYTHON), "-P", __file__])} "$@"\n')
        SCRIPT.chmod(0o700)
        stop()
        (TOP / "died").unlink(missing_ok=True)
        after_reboot = _start_for_good()
        _wait_until_serving()
        for old in TOP.glob("code-*"):
            if old != CODE:
                shutil.rmtree(old, ignore_errors=True)
    print(RESULT + json.dumps({"port": port(), "script": str(SCRIPT), "after_reboot": after_reboot}))


def _install_packages(order: dict[str, Any]) -> None:
    base = TOP / "base-python"
    venv.create(TOP / "python", symlinks=True, clear=not base.exists() or base.read_text() != sys.executable)
    base.write_text(sys.executable)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(TOP / "python")}))
    # Not every Python has pip, or the means to get it. Then the laptop's has come along.
    env = os.environ | ({} if importlib.util.find_spec("pip") else {"PYTHONPATH": str(CODE / "tools")})
    pip = [sys.executable, "-m", "pip", "--python", str(PYTHON), "install", "--quiet", "--no-input"]
    if _has_torch(order["oldest_torch"]):
        # Unlike --system-site-packages, this also works if that Python is itself a virtual environment.
        folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
        (packages / "machine.pth").write_text("".join(f"{folder}\n" for folder in folders))
    elif not any(packages.glob("torch-*.dist-info")) and not shutil.which("nvidia-smi"):
        say("Installing torch without CUDA, as there is no GPU.")
        wanted = f"torch=={order['torch']}" + "+cpu" * (sys.platform == "linux")
        index = ["--no-deps", "--index-url", order["torch_index"]]
        run(
            f"Cannot install {wanted}. Install torch there, or see --torch-index",
            *pip,
            *index,
            wanted,
            env=env,
        )
    say("Installing what it needs.")
    run("Cannot install what Roundhouse needs", *pip, *order["requirements"], env=env)


def _has_torch(oldest: list[int]) -> bool:
    try:
        return [int(part) for part in importlib.metadata.version("torch").split(".")[:2]] >= oldest
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return False


def _add_variables(new: dict[str, str]) -> None:
    (file := TOP / "environment").touch(0o600)
    kept = [line for line in file.read_text().splitlines() if line.partition("=")[0].strip() not in new]
    file.write_text("".join(f"{line}\n" for line in [*kept, *map("=".join, new.items())]))


def _start_for_good() -> str:
    """Returns what will start it after a reboot, or ""."""
    lingers = succeeds("loginctl", "--no-ask-password", "enable-linger")  # or systemd ends it at logout
    if lingers and succeeds("systemctl", "--user", "daemon-reload"):
        unit = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user", UNIT)
        unit.parent.mkdir(parents=True, exist_ok=True)
        program = json.dumps(str(SCRIPT), ensure_ascii=False).replace("%", "%%")
        unit.write_text(
            f"[Unit]\nDescription=Roundhouse\n\n[Service]\nExecStart={program} keep\n"
            f"KillMode=mixed\nTimeoutStopSec={STOP_SECONDS}\nOOMPolicy=continue\n\n"
            "[Install]\nWantedBy=default.target\n"
        )
        steps = (["daemon-reload"], ["enable", UNIT], ["restart", UNIT])
        if all(succeeds("systemctl", "--user", *step) for step in steps):
            return "systemd"
    start()
    return "cron" if _add_to_crontab() else ""


def _add_to_crontab() -> bool:
    if not shutil.which("crontab"):
        return False
    line = f"@reboot {shlex.quote(str(SCRIPT))} start".replace("%", r"\%").encode()
    table = subprocess.run(["crontab", "-l"], capture_output=True, env=os.environ | {"LC_ALL": "C"})
    # Writing replaces the whole table, so one that could not be read is left alone.
    if table.returncode and not any(words in table.stderr for words in (b"no crontab", b"No such file")):
        return False
    lines = table.stdout.splitlines()
    return line in lines or succeeds("crontab", "-", input=b"\n".join([*lines, line, b""]))


def start() -> None:
    quiet = subprocess.DEVNULL
    subprocess.Popen([SCRIPT, "keep"], stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def keep() -> None:
    """Its lock on `keeper` shows that it runs, and ends with it."""
    with (TOP / "keeper").open("a") as lock:
        if not _take(lock):
            return
        server: subprocess.Popen[bytes] | None = None
        stopping = False

        def end(*_: object) -> None:
            nonlocal stopping
            stopping = True
            if server:
                server.terminate()

        signal.signal(signal.SIGTERM, end)
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        while not stopping:
            with suppress(OSError):
                if LOG.stat().st_size > LARGEST_LOG:
                    LOG.replace(LOG.with_suffix(".old.log"))
            with LOG.open("ab") as log:
                command = _roundhouse("serve", "--port", str(port()))
                server = subprocess.Popen(command, stdout=log, stderr=log, env=environment(), cwd=TOP)
            if stopping:  # The signal came while it was being started.
                server.terminate()
            if server.wait() and not stopping:
                (TOP / "died").touch()
            time.sleep(0 if stopping else 5)


def stop() -> None:
    """Its runs checkpoint, and wait in the queue for the next start."""
    with (TOP / "keeper").open("a+") as lock:
        deadline = time.monotonic() + STOP_SECONDS
        told = False
        while not _take(lock):
            if not told and (pid := (TOP / "keeper").read_text().strip()):
                say("Stopping the server. Its runs checkpoint, and go on when it is back.")
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGTERM)
                told = True
            if time.monotonic() > deadline:
                sys.exit(f"The server has not stopped after {STOP_SECONDS} s. See {LOG}.")
            time.sleep(0.1)
        lock.truncate(0)


def _wait_until_serving() -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with (
            suppress(OSError, ValueError),
            direct.open(f"http://127.0.0.1:{port()}/healthz", timeout=10) as reply,
        ):
            if json.load(reply).get("scheduler"):
                return
        if (TOP / "died").exists():
            break
        time.sleep(0.2)
    sys.exit(
        f"The server did not start. The end of {LOG}:\n{_end_of(LOG.read_bytes() if LOG.exists() else b'')}"
    )


def port() -> int:
    """It is chosen once, below the ports that the system gives to outgoing connections."""
    file = TOP / "port"
    while not file.exists():
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", random.randrange(20_000, 30_000)))
            except OSError:
                continue
            file.write_text(str(probe.getsockname()[1]))
    return int(file.read_text())


def environment() -> dict[str, str]:
    lines = (line.partition("=") for line in (TOP / "environment").read_text().splitlines())
    own = {name.strip(): value.strip() for name, equals, value in lines if equals and "#" not in name}
    # The account's shell may have a DATABASE_URL for another program, which a start at boot would lack.
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("DATABASE_URL", "REDIS_URL")
    }
    fixed = {"ROUNDHOUSE_SERVER": "local", "DJANGO_SETTINGS_MODULE": "dashboard.settings"}
    return inherited | {"ROUNDHOUSE_HOME": str(TOP / "data")} | own | fixed


def _roundhouse(*arguments: str) -> list[str]:
    program = f"import sys; sys.path[0] = {str(CODE)!r}; from dashboard.manage import main; main()"
    return [str(PYTHON), "-c", program, *arguments]


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def run(problem: str, *command: str, env: dict[str, str]) -> None:
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        sys.exit(f"{problem}:\n{_end_of(done.stdout)}")


def succeeds(*command: str, input: bytes = b"") -> bool:
    try:
        return not subprocess.run(command, input=input, capture_output=True, timeout=60).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False


def _end_of(output: bytes) -> str:
    return "\n".join(output.decode(errors="replace").strip().splitlines()[-12:])


def say(text: str) -> None:
    with suppress(BrokenPipeError):  # A lost link must not leave an upgrade between its stop and its start.
        print(SAID + text, flush=True)


if __name__ == "__main__":
    os.umask(0o077)
    own = {"install": install, "start": start, "stop": stop, "keep": keep}
    if len(sys.argv) == 2 and sys.argv[1] in own:
        own[sys.argv[1]]()
    else:
        os.execve(PYTHON, _roundhouse(*sys.argv[1:]), environment())

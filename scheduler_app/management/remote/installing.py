"""Puts this very version on a machine, over SSH: its own files go there as they are, with machine.py."""

import io
import json
import re
import shlex
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from typing import IO

from packaging.requirements import Requirement

from roundhouse.client.errors import Unreachable
from roundhouse.client.ssh import SSH_FAILED, last_line, ssh_command
from scheduler_app.backends.ssh.pythons import USUAL_PLACES, shell_path
from scheduler_app.bundled import BASE_DIR, PACKAGES_DIR
from scheduler_app.errors import RoundhouseError
from scheduler_app.management.remote import machine
from scheduler_app.spec.archive import is_visible

FOLDER = ".local/share/roundhouse-server"
PACKAGES, BESIDE = ("dashboard", "roundhouse", "scheduler_app"), ("jobs", "static", "templates")
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
OLDEST_PYTHON, OLDEST_TORCH = (3, 11), (2, 6)
# It succeeds if there is no need to look on.
DESCRIBE = f"""
import sys
assert sys.version_info >= {OLDEST_PYTHON}
from importlib import metadata, util
print("\\nroundhouse-python", int(bool(util.find_spec("pip"))), sys.executable)
assert tuple(map(int, metadata.version("torch").split(".")[:2])) >= {OLDEST_TORCH}
print("roundhouse-torch")
"""
# It is one line, for any login shell. It needs no tar there.
UNPACK = (
    "import os, sys, tarfile, tempfile; os.umask(0o077); "
    f"top = os.path.expanduser('~/{FOLDER}'); os.makedirs(top, exist_ok=True); "
    "code = tempfile.mkdtemp(prefix='code-', dir=top); "
    "safely = dict(filter='data') if hasattr(tarfile, 'data_filter') else dict(); "
    "tarfile.open(fileobj=sys.stdin.buffer, mode='r|gz').extractall(code, **safely); "
    f"program = os.path.join(code, '{Path(machine.__file__).resolve().relative_to(PACKAGES_DIR)}'); "
    "os.execv(sys.executable, [sys.executable, '-P', program, 'install'])"
).replace("'", '"')


@dataclass(frozen=True)
class Installed:
    port: int
    script: str  # which runs any command there
    after_reboot: str  # what starts it then, if anything


class Installer:
    def __init__(self, line: str, say: Callable[[str], None]) -> None:
        self.line = line
        self.say = say

    def find_python(self, given: str) -> tuple[str, bool]:
        """The first that has torch, or else the first that is new enough; and whether it has pip."""
        as_before = f'"$(cat ~/{FOLDER}/base-python 2>/dev/null)"'
        places = shell_path(given) if given else " ".join([as_before, *USUAL_PLACES.split()])
        describe = f'"$python" -c {shlex.quote(DESCRIBE)} </dev/null 2>/dev/null'
        output = self._ssh("sh", f"for python in {places}; do {describe} && break; done; true\n".encode())
        if not (found := re.findall(r"(?m)^roundhouse-python ([01]) (.+)$", output)):
            cause = f"{given} is no Python" if given else "Found no Python"
            raise RoundhouseError(
                f"{cause} 3.11 or newer there. Install one, or give its path with --python."
            )
        has_pip, path = found[-1 if "roundhouse-torch" in output else 0]
        return path, has_pip == "1"

    def install(self, python: str, has_pip: bool, variables: dict[str, str], torch_index: str) -> Installed:
        order = {
            "requirements": _requirements(),
            "torch": metadata.version("torch").partition("+")[0],
            "oldest_torch": OLDEST_TORCH,
            "torch_index": torch_index,
            "variables": variables,
        }
        output = self._ssh(shlex.join([python, "-c", UNPACK]), _archive(order, with_pip=not has_pip))
        if not (result := output.partition(machine.RESULT)[2]):
            raise RoundhouseError("The installation ended without a word. Check the account and its shell.")
        return Installed(**json.loads(result.splitlines()[0]))

    def new_token(self, installed: Installed, name: str) -> str:
        output = self._ssh(shlex.join([installed.script, "token", f"--name={name}"]), b"")
        return str(re.findall(r"rh_[\w-]+", output)[-1])

    def _ssh(self, command: str, input: bytes) -> str:
        output = ""
        with _file_of(input) as stdin, tempfile.TemporaryFile() as errors:
            pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": errors}
            with subprocess.Popen(ssh_command(self.line, command), **pipes) as ssh:  # type: ignore[call-overload]
                for line in ssh.stdout:
                    output += (text := line.decode(errors="replace"))
                    if said := text.partition(machine.SAID)[2].strip():
                        self.say(said)
            errors.seek(0)
            problem = errors.read()
        if ssh.returncode == SSH_FAILED:
            raise Unreachable(f"Cannot log in: {last_line(problem)}. Check that `{self.line}` works.")
        if ssh.returncode:
            raise RoundhouseError(
                problem.decode(errors="replace").strip()[-3000:] or "The installation failed."
            )
        return output


def _requirements() -> list[str]:
    if BASE_DIR == PACKAGES_DIR:
        return (BASE_DIR / "requirements.txt").read_text().split()
    declared = map(Requirement, metadata.requires("roundhouse-train") or [])
    return [str(requirement) for requirement in declared if "extra" not in str(requirement.marker)]


def _archive(order: Mapping[str, object], *, with_pip: bool) -> bytes:
    folders = {name: PACKAGES_DIR / name for name in PACKAGES}
    if BASE_DIR == PACKAGES_DIR:  # A wheel has them inside a package.
        folders |= {name: BASE_DIR / name for name in (*BESIDE, "requirements.txt")}
    if with_pip:
        if not (pip := util.find_spec("pip")):
            raise RoundhouseError("Neither that machine's Python nor this one has pip. Install it on either.")
        folders["tools/pip"] = Path(str(pip.origin)).parent
    with tarfile.open(
        fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=1, dereference=True
    ) as tar:
        for name, folder in folders.items():
            tar.add(
                folder, name, filter=lambda member: member if is_visible(Path(member.name).name) else None
            )
        member = tarfile.TarInfo("order.json")
        member.size = len(text := json.dumps(order).encode())
        tar.addfile(member, io.BytesIO(text))
    return buffer.getvalue()


def _file_of(data: bytes) -> IO[bytes]:
    """Unlike a pipe, it cannot fill up while we are reading the other one."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    file.write(data)
    file.seek(0)
    return file

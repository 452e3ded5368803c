"""Finds the Python to train with. A remote command gets none of the set-up of an interactive login."""

import re
import shlex
from typing import NamedTuple

import asyncssh

from scheduler_app.backends.ssh.scripts import run_script
from scheduler_app.errors import GIVE_PYTHON, NodeError

OLDEST_PYTHON = (3, 10)
OLDEST_TORCH = (2, 3)
USUAL_PLACES = """
    "$VIRTUAL_ENV/bin/python" "$CONDA_PREFIX/bin/python" /venv/main/bin/python /opt/conda/bin/python
    python3 python ~/.venv/bin/python ~/venv/bin/python /opt/venv/bin/python /opt/pytorch/bin/python
    ~/*conda*/bin/python ~/*forge*/bin/python ~/*conda*/envs/*/bin/python ~/*forge*/envs/*/bin/python
    ~/.conda/envs/*/bin/python /opt/conda/envs/*/bin/python /usr/local/bin/python3 /opt/homebrew/bin/python3
    python3.14 python3.13 python3.12 python3.11 python3.10
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python "$MAMBA_ROOT_PREFIX"/envs/*/bin/python
    ~/*mamba*/bin/python ~/*mamba*/envs/*/bin/python ~/.*mamba/envs/*/bin/python
    ~/.local/share/mamba/envs/*/bin/python /opt/*mamba*/envs/*/bin/python
"""
# Any Python can run this, and none has to import torch for it. It succeeds if there is no need to look on.
DESCRIBE = f"""
import sys
try:
    from importlib.metadata import version
    torch = tuple(int(part) for part in version("torch").split(".")[:2])
except Exception:
    torch = (0, 0)
found = sys.version_info[:2] + torch + (sys.executable,)
sys.stdout.write("\\nroundhouse-python %d.%d %d.%d %s\\n" % found)
sys.exit(sys.version_info < {OLDEST_PYTHON} or torch < {OLDEST_TORCH})
"""
DESCRIPTION = re.compile(r"^roundhouse-python (\d{1,4})\.(\d{1,4}) (\d{1,4})\.(\d{1,4}) (.+)$", re.MULTILINE)


class Python(NamedTuple):
    path: str
    version: tuple[int, int]
    torch: tuple[int, int]


def shell_path(path: str) -> str:
    """Quoted for any shell, with a leading ~/ left for it to expand."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


async def find_python(connection: asyncssh.SSHClientConnection, name: str, given: str) -> str:
    """`given` if it will do. Otherwise the first that has torch, or failing that the first."""
    places = shell_path(given) if given else " ".join(USUAL_PLACES.split())
    describe = f'"$python" -c {shlex.quote(DESCRIBE)} </dev/null 2>/dev/null'
    script = f"for python in {places}; do {describe} && break; done"
    output = await run_script(connection, name, f"{script}; echo roundhouse-searched\n")
    if "roundhouse-searched" not in output:
        said = f" It said: {output.strip()[-300:]}" if output.strip() else ""
        raise NodeError(f"{name} lets us log in but runs no commands. Check the account and its shell.{said}")
    found = [
        Python(path, (int(major), int(minor)), (int(torch_major), int(torch_minor)))
        for major, minor, torch_major, torch_minor, path in DESCRIPTION.findall(output)
    ]
    if usable := [python for python in found if python.version >= OLDEST_PYTHON]:
        return min(usable, key=lambda python: python.torch < OLDEST_TORCH).path
    if found:
        newest = max(found, key=lambda python: python.version)
        cause = "{} on {} is Python {}.{}, and 3.10 or newer is needed.".format(
            newest.path, name, *newest.version
        )
    else:
        cause = f"{name} has no Python at {given}." if given else f"Found no Python on {name}."
    raise NodeError(f"{cause} Install one there, or {GIVE_PYTHON}.")

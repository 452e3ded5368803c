"""Helpers that tests of every layer share."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.services import find

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 120


def need(program):
    """The path of a system program. Without it a test skips, except in CI, where it fails."""
    if (path := find(program)) is None:
        reason = f"{program} is not installed. CONTRIBUTING.md names the packages that tests need."
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return path


def until(condition, timeout=PATIENCE):
    """Waits for `condition()` to be true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.05)
    return value


async def eventually(condition, timeout=PATIENCE):
    return await asyncio.to_thread(until, condition, timeout)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def files_holding(text):
    """In the data folder. Another process reads: closing a database file here would drop SQLite's locks."""
    search = ["grep", "-rlF", "--devices=skip", "-e", text, os.environ["ROUNDHOUSE_HOME"]]
    found = subprocess.run(search, capture_output=True, text=True, check=False)
    assert found.returncode in (0, 1), found.stderr
    return [Path(line) for line in found.stdout.splitlines()]


def start_command(*arguments, env=None, within=(), through=(), **options):
    """Starts `manage.py` on this test's data folder and database.

    `within` goes before Python in the command line, and `through` after it.
    """
    return subprocess.Popen(
        [*within, sys.executable, *through, ROOT / "manage.py", *map(str, arguments)],
        env=os.environ | {"DJANGO_SETTINGS_MODULE": "dashboard.settings"} | (env or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT} | options,
    )


def run_command(*arguments, **options):
    with start_command(*arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

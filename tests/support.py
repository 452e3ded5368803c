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
from tests.warm import pythons

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 120
HANDED_OVER = {"stdin", "stdout", "stderr", "text", "cwd"}  # the options that a warm Python follows
READ_AT_THE_START = {"PYTHONHASHSEED", "PYTHONIOENCODING", "PYTHONPROFILEIMPORTTIME", "LANG", "LC_ALL", "TZ"}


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


def start_python(*arguments, env=None, within=(), **options):
    """On this test's data folder and database. `within` goes before Python in the command line."""
    env, arguments = env or {}, list(map(str, arguments))
    concerns_the_start = within or options.keys() - HANDED_OVER or env.keys() & READ_AT_THE_START
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT} | options
    options["env"] = os.environ | {"DJANGO_SETTINGS_MODULE": "dashboard.settings"} | env
    if pythons.is_warm() and not concerns_the_start:
        return pythons.popen(arguments, **options)
    return subprocess.Popen([*within, sys.executable, *arguments], **options)


def run_python(*arguments, **options):
    with start_python(*arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def start_command(*arguments, **options):
    return start_python(ROOT / "manage.py", *arguments, **options)


def run_command(*arguments, **options):
    return run_python(ROOT / "manage.py", *arguments, **options)

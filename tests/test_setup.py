"""The lock of versions, and the command that scripts/setup leaves."""

import os
import shutil
import subprocess
import sys

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scheduler_app import __version__
from tests.support import PATIENCE, ROOT

FILES = ("requirements-dev.txt", "requirements.txt", "constraints.txt")


def requirements(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    return [Requirement(line) for line in lines if line and not line.startswith("-r ")]


def test_the_lock_has_an_exact_version_within_every_range_and_names_no_registry():
    locked = {}
    for pin in requirements("constraints.txt"):
        [exact] = pin.specifier
        assert exact.operator == "=="
        locked.setdefault(pin.name, []).append(exact.version)

    for wanted in requirements("requirements.txt") + requirements("requirements-dev.txt"):
        versions = locked.get(canonicalize_name(wanted.name))
        assert versions and all(map(wanted.specifier.contains, versions)), f"{wanted}: run scripts/lock"
    assert "://" not in (ROOT / "constraints.txt").read_text()


def test_a_checkouts_command_and_packages_work_from_any_folder(tmp_path):
    checkout = tmp_path / "a checkout"
    (checkout / ".venv/bin").mkdir(parents=True)
    (packages := checkout / ".venv/lib/python3/site-packages").mkdir(parents=True)
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in ("manage.py", "dashboard", "roundhouse", "scheduler_app", "tests", *FILES):
        (checkout / name).symlink_to(ROOT / name)
    # An environment that is complete already, so that nothing is installed.
    (checkout / ".venv/bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (checkout / ".venv/bin/python").chmod(0o755)
    stamp = "".join((ROOT / name).read_text() for name in FILES)
    (checkout / ".venv/installed-requirements.txt").write_text(stamp)
    as_cron = {"env": {"PATH": os.defpath}, "cwd": "/", "check": True, "timeout": PATIENCE, "text": True}

    subprocess.run([checkout / "scripts/setup"], **as_cron)
    done = subprocess.run([checkout / ".venv/bin/roundhouse", "--version"], capture_output=True, **as_cron)

    assert done.stdout == f"Roundhouse {__version__}\n"
    program = f"""
import importlib.util, site
site.addsitedir({str(packages)!r})
import roundhouse, scheduler_app
print(scheduler_app.__version__, importlib.util.find_spec("tests"))
"""
    done = subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, **as_cron)
    assert done.stdout == f"{__version__} None\n"

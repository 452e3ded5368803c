"""Finds a Python with torch and the job's dependencies, building a cached one if need be."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from scheduler_app.worker.folders import in_use
from scheduler_app.worker.gpus import driver_and_capability
from scheduler_app.worker.processes import locked
from scheduler_app.worker.resources import installed_version

OLDEST_TORCH = (2, 3)
TORCH_TO_INSTALL = "torch>=2.3"
# From each of these releases on, PyPI's torch needs such a driver and compute capability.
TORCH_NEEDS = (((2, 3), 525, 5.0), ((2, 8), 525, 7.0), ((2, 11), 580, 7.5))


class BuildFailed(Exception):
    def __init__(self, message: str, *, job_at_fault: bool = False) -> None:
        super().__init__(message)
        self.job_at_fault = job_at_fault


def python_for(
    dependencies: list[str],
    home: Path,
    announce: Callable[[str], None],
    show: Callable[[str], None],
    *,
    for_gpu: bool = False,
) -> str:
    has_torch = _torch_version() >= OLDEST_TORCH
    if has_torch and all(map(_is_met, dependencies)):
        return sys.executable

    wanted = sorted(dependencies) + ([] if has_torch else [TORCH_TO_INSTALL])
    wanted += _torch_limit() if for_gpu else []
    identity = repr((sys.executable, sys.version, installed_version("torch"), wanted))
    folder = home / "environments" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not (folder / "complete").exists():
        announce(f"Installing {', '.join(wanted)}")
        with locked(folder):
            if not (folder / "complete").exists():
                _build(folder, wanted, show, for_job=bool(dependencies))
                (folder / "complete").touch()
    in_use(folder)
    return str(folder / "bin" / "python")


def _torch_limit() -> list[str]:
    """Keeps pip from a torch that cannot use this node's GPU, also where a dependency would upgrade it."""
    driver, capability = driver_and_capability()
    for release, least_driver, least_capability in TORCH_NEEDS:
        if (driver or least_driver) >= least_driver and (capability or least_capability) >= least_capability:
            continue
        if _torch_version() >= release:  # The node's own is another build, which its owner chose.
            return []
        if release == OLDEST_TORCH:
            raise BuildFailed(
                f"PyPI has no torch for this node's GPU: that needs driver {least_driver} and compute "
                f"capability {least_capability}. Upgrade the driver, install a torch that suits it there, "
                "or set gpus to 0."
            )
        return ["torch<{}.{}".format(*release)]
    return []


def _torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in (installed_version("torch") or "0.0").split(".")[:2])


def _is_met(dependency: str) -> bool:
    """False where in doubt: pip then decides."""
    for module in ("packaging.requirements", "pip._vendor.packaging.requirements"):
        with suppress(ImportError):
            wanted = importlib.import_module(module).Requirement(dependency)
            if wanted.marker and not wanted.marker.evaluate():
                return True
            version = None if wanted.extras or wanted.url else installed_version(wanted.name)
            return version is not None and wanted.specifier.contains(version, prereleases=True)
    return False


def _build(folder: Path, wanted: list[str], show: Callable[[str], None], *, for_job: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shares_pip = importlib.util.find_spec("pip") is not None
    if not _run(
        [sys.executable, "-m", "venv", *(["--without-pip"] if shares_pip else []), str(folder)], show
    ):
        raise BuildFailed(f"{sys.executable} cannot make a virtual environment. Install python3-venv there.")

    # The node's own packages stay visible, so a torch that suits its GPU is not downloaded again.
    inherited = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
    next(folder.glob("lib/*/site-packages")).joinpath("inherited.pth").write_text("".join(lines))

    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--no-input", "--progress-bar", "off"]
    if not _run([*pip, "--", *wanted], show):
        advice = "Check the dependencies in the job's header, and" if for_job else "Check"
        raise BuildFailed(
            f"pip could not install {', '.join(wanted)}. {advice} the node's network; its output says more.",
            job_at_fault=for_job,
        )


def _run(command: list[str], show: Callable[[str], None]) -> bool:
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=os.environ | {"PYTHONUNBUFFERED": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
    ) as process:
        for line in process.stdout or ():
            if not line.startswith("Requirement already satisfied"):  # pip says so of dozens
                show(line)
    return process.returncode == 0

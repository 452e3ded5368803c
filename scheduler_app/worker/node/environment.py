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
from typing import Any

from scheduler_app.worker.folders import in_use
from scheduler_app.worker.gpus import driver_and_capability
from scheduler_app.worker.processes import locked
from scheduler_app.worker.resources import installed_version

OLDEST_TORCH = (2, 3)
TORCH_TO_INSTALL = "torch>=2.3"
# From each of these releases on, PyPI's torch needs such a driver and compute capability.
TORCH_NEEDS = (((2, 3), 525, 5.0), ((2, 8), 525, 7.0), ((2, 11), 580, 7.5))
BLACKWELL = 10.0  # From this capability on, a GPU needs torch 2.7 built for CUDA 12.8, or PyPI's 2.8.
TORCH_RELEASES = [f"2.{minor}.{patch}" for minor in range(50) for patch in range(4)]
BUILT_FOR_ONE_TORCH = ("torchvision", "torchaudio")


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
    wanted = sorted(dependencies)
    if not has_torch:
        wanted.append(TORCH_TO_INSTALL)
    if for_gpu:
        wanted += _torch_limits(dependencies)
    if has_torch and all(map(_is_met, wanted)):
        return sys.executable

    identity = repr((sys.executable, sys.version, installed_version("torch"), wanted))
    folder = home / "environments" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not (folder / "complete").exists():
        announce(f"Installing {', '.join(wanted)}")
        with locked(folder):
            if not (folder / "complete").exists():
                _build(folder, wanted, show, for_job=bool(dependencies))
                _match_torch(folder, show)
                (folder / "complete").touch()
    in_use(folder)
    return str(folder / "bin" / "python")


def _torch_limits(dependencies: list[str]) -> list[str]:
    """Keeps pip from a torch that cannot use this node's GPU, also where a dependency would bring one."""
    pins = list(filter(_names_torch, dependencies))
    if any("+" in pin or "@" in pin for pin in pins):  # The job names a build of its own choice.
        return []
    driver, capability = driver_and_capability()
    own = _torch_version() if all(map(_is_met, pins)) else (0, 0)
    limits = _oldest_torch(capability, own) + _newest_torch(driver, capability, own)
    if pins and limits and not _have_a_release([*pins, *limits]):
        raise BuildFailed(
            f"This node's GPU and driver need {' and '.join(limits)}, but the job asks for {pins[0]}. "
            "Change that dependency, or choose another GPU."
        )
    return limits


def _names_torch(dependency: str) -> bool:
    requirement = _requirement(dependency)
    return bool(requirement) and requirement.name.lower() == "torch"


def _oldest_torch(capability: float | None, own: tuple[int, ...]) -> list[str]:
    is_nvidias_build = "a0" in (installed_version("torch") or "")  # it has the kernels sooner
    if (capability or 0) < BLACKWELL or (is_nvidias_build and own >= OLDEST_TORCH):
        return []
    return ["torch>=2.7" if own == (2, 7) else "torch>=2.8"]


def _newest_torch(driver: float | None, capability: float | None, own: tuple[int, ...]) -> list[str]:
    for release, least_driver, least_capability in TORCH_NEEDS:
        if (driver or least_driver) >= least_driver and (capability or least_capability) >= least_capability:
            continue
        if own >= release:  # The node's own is another build, which its owner chose.
            return []
        if release == OLDEST_TORCH:
            raise BuildFailed(
                f"PyPI has no torch for this node's GPU: that needs driver {least_driver} and compute "
                f"capability {least_capability}. Upgrade the driver, install a torch that suits it there, "
                "or set gpus to 0."
            )
        return ["torch<{}.{}".format(*release)]
    return []


def _have_a_release(requirements: list[str]) -> bool:
    specifiers = [_requirement(text).specifier for text in requirements]
    return any(all(release in specifier for specifier in specifiers) for release in TORCH_RELEASES)


def _torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in (installed_version("torch") or "0.0").split(".")[:2])


def _requirement(dependency: str) -> Any:
    """None if it is for other machines, or if this Python has nothing to read it with."""
    parsed = _parsed(dependency)
    return parsed if parsed and not _is_for_others(parsed) else None


def _is_met(dependency: str) -> bool:
    """False where in doubt: pip then decides."""
    wanted = _parsed(dependency)
    if not wanted:
        return False
    if _is_for_others(wanted):
        return True
    version = None if wanted.extras or wanted.url else installed_version(wanted.name)
    return version is not None and wanted.specifier.contains(version, prereleases=True)


def _is_for_others(requirement: Any) -> bool:
    return bool(requirement.marker and not requirement.marker.evaluate())


def _parsed(dependency: str) -> Any:
    for module in ("packaging.requirements", "pip._vendor.packaging.requirements"):
        with suppress(ImportError):
            return importlib.import_module(module).Requirement(dependency)
    return None


def _build(folder: Path, wanted: list[str], show: Callable[[str], None], *, for_job: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shares_pip = importlib.util.find_spec("pip") is not None
    options = ["--without-pip"] if shares_pip else []
    if not _run([sys.executable, "-m", "venv", *options, str(folder)], show):
        raise BuildFailed(f"{sys.executable} cannot make a virtual environment. Install python3-venv there.")

    # The node's own packages stay visible, so a torch that suits its GPU is not downloaded again.
    inherited = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
    next(folder.glob("lib/*/site-packages")).joinpath("inherited.pth").write_text("".join(lines))

    if not _install(folder, wanted, show):
        advice = "Check the dependencies in the job's header, and" if for_job else "Check"
        raise BuildFailed(
            f"pip could not install {', '.join(wanted)}. {advice} the node's network; its output says more.",
            job_at_fault=for_job,
        )


def _match_torch(folder: Path, show: Callable[[str], None]) -> None:
    """If the environment has a torch of its own, the node's torchvision would fail on import beside it."""
    for record in folder.glob("lib/*/site-packages/torch-*.dist-info"):
        release = record.stem.removeprefix("torch-")
        for name in filter(installed_version, BUILT_FOR_ONE_TORCH):
            # A failure is let pass: there may be no such release, and the job may not need it.
            _install(folder, [f"torch=={release}", name], show)


def _install(folder: Path, wanted: list[str], show: Callable[[str], None]) -> bool:
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--no-input", "--progress-bar", "off"]
    return _run([*pip, "--", *wanted], show)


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

"""Which torch suits this node's GPU and driver, and whether the node already has what is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scheduler_app.worker.gpus import driver_and_capability
from scheduler_app.worker.node.environment import BuildFailed
from scheduler_app.worker.resources import installed_version

OLDEST_TORCH = (2, 3)
TORCH_TO_INSTALL = "torch>=2.3"
# From each of these releases on, PyPI's torch needs such a driver and compute capability.
TORCH_NEEDS = (((2, 3), 525, 5.0), ((2, 8), 525, 7.0), ((2, 11), 580, 7.5))
BLACKWELL = 10.0  # From this capability on, a GPU needs torch 2.7 built for CUDA 12.8, or PyPI's 2.8.
TORCH_RELEASES = [f"2.{minor}.{patch}" for minor in range(50) for patch in range(4)]
BUILT_FOR_ONE_TORCH = ("torchvision", "torchaudio")


def has_torch() -> bool:
    return _torch_version() >= OLDEST_TORCH


def torch_limits(dependencies: list[str], *, has_index: bool = False) -> list[str]:
    """Keeps pip from a torch that cannot use this node's GPU, also where a dependency would bring one."""
    pins = list(filter(names_torch, dependencies))
    if any("+" in pin or "@" in pin for pin in pins):  # The job names a build of its own choice.
        return []
    own = _torch_version() if all(map(is_met, pins)) else (0, 0)
    if has_index and own < OLDEST_TORCH:  # So does its index. The limits are those of PyPI's builds.
        return []
    driver, capability = driver_and_capability()
    limits = _oldest_torch(capability, own) + _newest_torch(driver, capability, own)
    if pins and limits and not _have_a_release([*pins, *limits]):
        raise BuildFailed(
            f"This node's GPU and driver need {' and '.join(limits)}, but the job asks for {pins[0]}. "
            "Change that dependency, or choose another GPU."
        )
    return limits


def names_torch(dependency: str) -> bool:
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


def is_met(dependency: str, version_of: Callable[[str], str | None] | None = None) -> bool:
    """By the node's own packages, or by `version_of`. False where in doubt: pip then decides."""
    wanted = _parsed(dependency)
    if not wanted:
        return False
    if _is_for_others(wanted):
        return True
    version = None if wanted.extras or wanted.url else (version_of or installed_version)(wanted.name)
    return version is not None and wanted.specifier.contains(version, prereleases=True)


def _is_for_others(requirement: Any) -> bool:
    return bool(requirement.marker and not requirement.marker.evaluate())


def _parsed(dependency: str) -> Any:
    for module in ("packaging.requirements", "pip._vendor.packaging.requirements"):
        with suppress(ImportError):
            return importlib.import_module(module).Requirement(dependency)
    return None

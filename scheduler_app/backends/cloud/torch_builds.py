"""Which GPUs and drivers a run's torch can use.

A build of torch is made for one version of CUDA, and has kernels for a range of GPUs. A machine runs its
image's torch if that meets the job's dependencies. Otherwise pip takes one from the job's index for a
CUDA, or from PyPI, where the worker keeps it to those that the machine can run.
So a machine will do if it can run any of the releases that the job allows.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement

from scheduler_app.spec.outline import Outline
from scheduler_app.spec.recipe import LINUX
from scheduler_app.spec.settings import Settings

IMAGE = re.compile(r"pytorch/pytorch:2\.(?P<minor>\d{1,2})\.(?P<patch>\d)-cuda(?P<cuda>\d\d\.\d)")
NAMED_BUILD = re.compile(r"(?:\+|%2B|/)cu(\d{3})\b")
MINORS = range(40)
PATCHES = range(4)
# These are released in step, and each needs its own torch: torchvision 0.19 needs torch 2.4.
RELEASE_FOR_MINOR = {
    "torch": lambda minor: f"2.{minor}",
    "torchaudio": lambda minor: f"2.{minor}",
    "torchvision": lambda minor: f"0.{minor + 15}",
}


@dataclass(frozen=True)
class TorchNeeds:
    oldest_gpu: float = 0.0  # compute capability
    newest_gpu: float = math.inf
    least_cuda: float = 0.0  # of the driver
    source: str = ""  # what chose that torch

    def runs_on(self, capability: float, cuda: float) -> bool:
        return self.oldest_gpu <= capability <= self.newest_gpu and cuda >= self.least_cuda

    def __str__(self) -> str:
        if self.newest_gpu < math.inf:
            return f"{self.source} has no kernels for GPUs above compute capability {self.newest_gpu:.1f}"
        return (
            f"{self.source} needs compute capability {self.oldest_gpu:.1f} "
            f"and a driver for CUDA {self.least_cuda:.1f}"
        )


ANY_TORCH = TorchNeeds()


def torch_needs(outline: Outline | None, wanted: Settings) -> TorchNeeds:
    if wanted.gpus == 0:
        return ANY_TORCH
    outline = outline or Outline()
    lines = [*outline.dependencies, *outline.recipe.pins]
    pins = [pin for pin in map(Requirement, lines) if _bears_on_torch(pin)]
    source = " with ".join(f"{pin.name}{pin.specifier}" for pin in pins)
    if named := NAMED_BUILD.search(" ".join(map(str, pins))):
        return _needs([int(named[1]) / 10], source)
    image = IMAGE.match(wanted.image)
    if image and all(_admits(pin, int(image["minor"]), [int(image["patch"])]) for pin in pins):
        return _needs([float(image["cuda"])], f"the torch of {wanted.image}")
    if index := outline.recipe.cuda:
        return _needs([int(index.removeprefix("cu")) / 10], f"{source} from the index for {index}")
    minors = [minor for minor in MINORS if all(_admits(pin, minor, PATCHES) for pin in pins)]
    # If the pins contradict each other, pip says how.
    return _needs([_cuda_on_pypi(minor) for minor in minors], source) if minors else ANY_TORCH


def _bears_on_torch(pin: Requirement) -> bool:
    return pin.name.lower() in RELEASE_FOR_MINOR and (not pin.marker or pin.marker.evaluate(LINUX))


def _admits(pin: Requirement, minor: int, patches: Sequence[int]) -> bool:
    release = RELEASE_FOR_MINOR[pin.name.lower()](minor)
    return any(f"{release}.{patch}" in pin.specifier for patch in patches)


def _cuda_on_pypi(minor: int) -> float:
    """The newest that such a release was built for."""
    if minor < 8:
        return 12.6
    return 12.8 if minor < 11 else 13.0


def _needs(cudas: list[float], source: str) -> TorchNeeds:
    """What a machine needs in order to run one of the builds for those versions of CUDA."""
    newest_gpu = 9.0 if max(cudas) < 12.8 else math.inf
    if min(cudas) >= 13:
        return TorchNeeds(7.5, newest_gpu, 13.0, source)
    return TorchNeeds(newest_gpu=newest_gpu, source=source)

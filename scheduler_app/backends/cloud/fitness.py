"""Makes a rented machine fit to train on, or says why it is not. Each step is a fresh SSH login."""

import logging
import re
import shlex
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from scheduler_app.backends.cloud.provider import Clock
from scheduler_app.backends.inventory import ssh_machine
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.models import Node
from scheduler_app.worker.boot import gpu_check
from scheduler_app.worker.boot.gpu_check import COLLECTIVES_FAIL, FAILS, MARKER, WORKS

GPU_CHECK_SECONDS = 300.0
COLLECTIVE_SECONDS = 90.0
INSTALL_SECONDS = 600.0
# CUDA gives these only as words.
IN_USE = re.compile(r"out of memory|ALLOC_FAILED|busy or unavailable")
NO_APT = "no-apt"
# Every later login has the variables of that file, and so has each worker.
WITHOUT_P2P = 'echo NCCL_P2P_DISABLE=1 >>"${ROUNDHOUSE_ETC_ENVIRONMENT:-/etc/environment}"'
# Triton needs a C compiler and its headers, and torch.compile on the CPU one for C++. g++ brings all three.
INSTALL_COMPILER = f"""
if command -v "${{CC:-gcc}}" && command -v "${{CXX:-g++}}"; then echo {MARKER} {WORKS}; exit; fi
if ! command -v apt-get; then echo {MARKER} {NO_APT}; exit; fi
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq </dev/null
if said=$(apt-get install -qq -o DPkg::Lock::Timeout=120 --no-install-recommends g++ </dev/null 2>&1)
then echo {MARKER} {WORKS}
else echo {MARKER} {FAILS} "$said"
fi
"""
logger = logging.getLogger(__name__)


class FaultKind(Enum):
    COLLECTIVES = auto()
    NO_APT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Fault:
    """What a script on the machine found wrong."""

    kind: FaultKind
    text: str

    def __str__(self) -> str:
        return self.text


async def gpu_fault(node: Node, uuids: list[str], clock: Clock, *, may_be_in_use: bool) -> Fault | None:
    """What is wrong with a worker's GPUs, if anything. Raises NodeError if the check could not be run.

    They `may_be_in_use` by a trainer whose link dropped. That holds their memory until its successor ends it.
    """
    program = [node.facts["python_path"], "-c", Path(gpu_check.__file__).read_text()]
    script = shlex.join([*program, str(clock.real(COLLECTIVE_SECONDS)), *uuids])
    fault = await _run(node, script, GPU_CHECK_SECONDS)
    is_expected = fault and may_be_in_use and IN_USE.search(fault.text)
    return None if is_expected else fault


async def turn_off_p2p(node: Node) -> None:
    """On some PCIe boards, GPUs hang if they talk directly. Through the host's memory they work."""
    await _run(node, f"{WITHOUT_P2P}; echo {MARKER} {WORKS}", GPU_CHECK_SECONDS)


async def install_compiler(node: Node) -> Fault | None:
    """Why the machine still has none, if so."""
    return await _run(node, INSTALL_COMPILER, INSTALL_SECONDS)


async def _run(node: Node, script: str, seconds: float) -> Fault | None:
    output = await ssh_machine(node, SshLine.parse(node.ssh)).run_script(script + "\n", seconds)
    _, marker, outcome = output.rpartition(MARKER)
    words = outcome.split()
    code = words.pop(0) if marker and words else FAILS
    said = " ".join(words)[-300:]
    logger.debug("%s: the check says: %s %s", node, code, said)
    if code == WORKS:
        return None
    if code == NO_APT:
        return Fault(FaultKind.NO_APT, "the image has no apt-get")
    kind = FaultKind.COLLECTIVES if code == COLLECTIVES_FAIL else FaultKind.OTHER
    return Fault(kind, said or "the check said nothing")

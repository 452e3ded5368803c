"""What a login finds in an instance's container: GPUs that are only listed, and an image with no compiler."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from scheduler_app.backends.cloud.vast.standin.faults import Fault
from scheduler_app.backends.ssh import loopback

SLOW_GPU_FACTOR = 4
# A login has the variables of /etc/environment, as PAM gives them, and none of the container's own.
LOGIN = """\
echo 'Welcome to vast.ai. If authentication fails, try again after a few seconds.'
while IFS= read -r line; do export "$line"; done <"$ROUNDHOUSE_ETC_ENVIRONMENT"
"""
NVIDIA_SMI = """\
#!/bin/sh
case "$1" in
--query-gpu=index,*) printf %s {gpus};;
--query-gpu=driver_version) echo {driver};;
--query-gpu=compute_cap) echo {capability};;
esac
"""
# It stands before the real one on the PATH, so that a rehearsal installs nothing on this machine.
APT_GET = """\
#!/bin/sh
{failure}
case "$*" in *install*g++*) ln -sf {cc} "$CC" && ln -sf {cxx} "$CXX";; esac
"""
# Python runs this at its start. It gives torch the faults of a GPU, in a program that uses a collective.
SITECUSTOMIZE = """\
import os, pathlib, sys, time
state = pathlib.Path(__file__).with_name("gpu-state").read_text()
if state and any("all_reduce" in argument for argument in sys.orig_argv):
    import torch
    def refuse(*arguments, **options):
        raise RuntimeError("CUDA error: out of memory")
    if state == "full":
        torch.ones = refuse
    elif state == "collectives_hang" or os.environ.get("NCCL_P2P_DISABLE") != "1":
        torch.distributed.all_reduce = lambda tensor: time.sleep(3600)
"""


class Image:
    def __init__(self, folder: Path, offer: dict[str, Any], faults: set[Fault]) -> None:
        self.folder = folder
        programs = folder / "bin"
        site = folder / "site"
        speed = (offer["dlperf"] or offer["total_flops"]) / offer["num_gpus"]
        self.login_variables = {
            "PATH": f"{programs}:{Path(sys.executable).parent}:{loopback.SYSTEM_PATH}",
            "PYTHONPATH": str(site),
            "CC": str(programs / "cc"),
            "CXX": str(programs / "c++"),
            "ROUNDHOUSE_ETC_ENVIRONMENT": str(folder / "environment"),
            "STANDIN_GPU_SPEED": str(speed / (SLOW_GPU_FACTOR if Fault.SLOW_GPU in faults else 1)),
        } | ({} if Fault.BROKEN_GPU in faults else {"ROUNDHOUSE_CHECK_DEVICE": "cpu"})
        self.container_variables = self.login_variables | {
            "PATH": f"{self.login_variables['PATH']}:/usr/local/nvidia/bin",
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        }

        for subfolder in (programs, site):
            subfolder.mkdir(parents=True)
        (folder / "environment").touch()
        (site / "sitecustomize.py").write_text(SITECUSTOMIZE)
        self.set_gpu_state(next(iter(faults & {Fault.P2P_HANGS, Fault.COLLECTIVES_HANG}), ""))
        for name, script in {"nvidia-smi": _nvidia_smi(offer, faults), "apt-get": _apt_get(faults)}.items():
            (programs / name).write_text(script)
            (programs / name).chmod(0o755)

    def set_gpu_state(self, state: str) -> None:
        """A fault of collectives, "full" while another process holds the memory, or "" for a sound GPU."""
        (self.folder / "site" / "gpu-state").write_text(state)


def _nvidia_smi(offer: dict[str, Any], faults: set[Fault]) -> str:
    gpus = "".join(
        f"{index}, GPU-{offer['machine_id']:08x}-{index:04x}, NVIDIA {offer['gpu_name']}, "
        f"00000000:{index + 1:02X}:00.0, 0, 0, {offer['gpu_ram']}, [N/A], [N/A], 30\n"
        for index in range(offer["num_gpus"] - (Fault.MISSING_GPU in faults))
    )
    driver = offer["driver_version"]
    capability = offer["compute_cap"] / 100
    return NVIDIA_SMI.format(gpus=shlex.quote(gpus), driver=driver, capability=capability)


def _apt_get(faults: set[Fault]) -> str:
    failure = "echo 'E: Unable to fetch some archives'; exit 100" if Fault.NO_PACKAGES in faults else ""
    cc, cxx = (shlex.quote(shutil.which(name) or "/usr/bin/false") for name in ("cc", "c++"))
    return APT_GET.format(failure=failure, cc=cc, cxx=cxx)

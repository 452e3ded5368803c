"""A real Ray cluster that can reach nothing but itself.

Ray asks cloud metadata addresses and listens on every interface, whatever it is told. So all that imports
it runs in a network namespace with only loopback, and with a home folder that declares a local cluster.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ADDRESS = "127.0.0.1:6379"
# Answers the one question that an actor asks, which is the UUID of the GPU that Ray gave it.
NVIDIA_SMI = """#!/bin/sh
case "$1" in --id=*) echo "GPU-number-${1#--id=}" ;; esac
"""


class RayCluster:
    def __init__(self, home, entry):
        self.home, self.entry = home, entry
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (home / "nvidia-smi").write_text(NVIDIA_SMI)
        (home / "nvidia-smi").chmod(0o755)
        self.env = {
            "HOME": str(home),
            "PATH": f"{home}{os.pathsep}{os.environ['PATH']}",
            "RAY_ADDRESS": ADDRESS,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_health_check_period_ms": "300",  # a dead node fails a check at once, a slow one after 10 s
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_memory_monitor_refresh_ms": "0",  # or a full machine would cost workers
        }
        # From the root folder, so that the nodes cannot import Roundhouse.
        self.starter = subprocess.Popen(
            [*entry, sys.executable, "-P", Path(__file__).with_name("ray_nodes.py")],
            env=self.env,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ray ends its process group when this process dies
        )

    def start_head(self, **options):
        options |= {"gcs_server_port": 6379, "num_cpus": 0, "include_dashboard": False, "no_monitor": True}
        return self._start({}, memory=2**28, **options)

    def add_node(self, node_id, gpu):
        """One CPU, 2 GiB, and the GPU with that number."""
        env = {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": node_id.ljust(56, "0"), "CUDA_VISIBLE_DEVICES": str(gpu)}
        return self._start(env, num_cpus=1, num_gpus=1, memory=2**31)

    def ask(self, function, **arguments):
        """Calls a function of `ray_nodes.py`."""
        print(json.dumps([function, arguments]), file=self.starter.stdin, flush=True)
        return json.loads(self.starter.stdout.readline())

    def _start(self, env, **options):
        return [psutil.Process(pid) for pid in self.ask("start_node", env=env, **options)]


def with_descendants(processes):
    found = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += process.children(recursive=True)
    return found


def kill_all(processes):
    """With their descendants and all at once, as when a machine vanishes."""
    for process in with_descendants(processes):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def loopback_namespace():
    """Yields the words that, put before a command, run it in there."""
    is_root = os.geteuid() == 0
    script = 'PATH="$PATH:/usr/sbin:/sbin" && ip link set lo up && echo ready && read -r _'
    unshare = f"exec unshare --net {'' if is_root else '--map-root-user'} sh -c '{script}'"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(unshare, shell=True, text=True, **pipes) as holder:
        if (said := holder.stdout.readline().strip()) != "ready":
            give_up = pytest.fail if is_root and os.environ.get("CI") == "true" else pytest.skip
            give_up(f"Ray needs a network namespace, and none can be made: {said}")
        as_user = [] if is_root else ["--user", "--preserve-credentials"]
        yield ["nsenter", f"--target={holder.pid}", "--net", *as_user]


@contextmanager
def ray_cluster():
    """It has no node yet."""
    with loopback_namespace() as entry:
        # Not under pytest's folder: the paths of Ray's sockets would be too long.
        cluster = RayCluster(Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")), entry)
        try:
            yield cluster
        finally:
            with cluster.starter:
                kill_all([psutil.Process(cluster.starter.pid)])
            shutil.rmtree(cluster.home, ignore_errors=True)

"""One instance: an sshd with a home folder of its own, its onstart script, and its meter."""

import os
import secrets
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from scheduler_app.backends.cloud.vast.standin.faults import Fault
from scheduler_app.backends.cloud.vast.standin.image import LOGIN, Image
from scheduler_app.backends.cloud.vast.standin.market import disk_hourly
from scheduler_app.backends.cloud.vast.standin.relay import Relay
from scheduler_app.backends.ssh.loopback import LoopbackSshd

IMAGE_BYTES = 4 * 10**9
LATE_SECONDS = 12.0
DISK_FACTORS = {"offline": 0.0, "stopped": 1.5, "exited": 1.5}
MISHAP_SECONDS = 30.0
SLOW_BYTES_A_SECOND = 10**6
STUCK = {
    Fault.NEVER_BOOTS: ("loading", "3f9a1c: Pulling fs layer"),
    Fault.BOOT_ERROR: (
        "created",
        "Error response from daemon: OCI runtime create failed: nvidia-container-cli",
    ),
    Fault.MISSING_IMAGE: (
        "loading",
        "Error response from daemon: pull access denied, repository does not exist",
    ),
}


class Instance:
    image: Image  # from its first boot

    def __init__(
        self,
        id: int,
        offer: dict[str, Any],
        request: dict[str, Any],
        faults: set[Fault],
        folder: Path,
        pace: float,
    ) -> None:
        self.id = id
        self.offer = offer
        self.request = request
        self.faults = faults
        self.label: str | None = request.get("label")
        self.key = secrets.token_hex(32)
        self.gpu_hourly: float = request.get("price") or offer["dph_base"] * (
            3 if Fault.PRICE_RISES in faults else 1
        )
        self.disk_hourly = disk_hourly(offer, request.get("disk", 8))
        self.status: str | None = "loading"
        self.message = f"Pulling from {request['image']}"
        self.intended = "running"
        self.destroyed_by: str | None = None  # "account" or "itself"
        self.sshd: LoopbackSshd | None = None
        self.direct: Relay | None = None
        self.proxy: Relay | None = None
        self.traffic = {"down": 0, "up": 0}
        self.created_at = self._metered_at = time.time()
        self._folder = folder
        self._pace = pace
        self._charges = {"gpu": 0.0, "disk": 0.0}
        self.authorized_keys = folder / "home" / ".ssh" / "authorized_keys"
        self._early_keys: list[str] = []  # attached before its first boot
        self._pulled = 0
        self._booted_at = float("inf")
        self._onstart: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()

    def boot(self) -> None:
        """Also how a stopped or outbid instance resumes."""
        with self._lock:
            if self.destroyed_by or self.status == "running":
                return
            for fault in self.faults & STUCK.keys():
                self.status, self.message = STUCK[fault]
                return
            self.sshd = self.sshd or self._first_boot()
            self.sshd.start()
            self.direct, self.proxy = (Relay(self.sshd.port, self.count, self._read_keys) for _ in range(2))
            if Fault.SLOW_LINK in self.faults:
                self.direct.bytes_a_second = self.proxy.bytes_a_second = SLOW_BYTES_A_SECOND
            self.direct.dead = Fault.DEAD_DIRECT_PORT in self.faults
            self._onstart = subprocess.Popen(
                ["sh", "-c", self.request.get("onstart") or ""],
                env=self.sshd.env
                | self.image.container_variables
                | {"CONTAINER_ID": str(self.id), "CONTAINER_API_KEY": self.key},
                cwd=self.sshd.home,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._become("running", f"success, running {self.request['image']}")
            self.intended = "running"
            self._booted_at = time.time()

    def attach(self, key: str) -> None:
        with self._lock:
            if not self.sshd:
                self._early_keys.append(key)
            elif not self.destroyed_by:
                with self.authorized_keys.open("a") as file:
                    file.write(f"{key}\n")

    def wipe_keys(self) -> None:
        """Open connections stay."""
        with suppress(FileNotFoundError):
            self.authorized_keys.write_text("")

    def halt(self, status: str) -> None:
        """Its processes are killed, watchdog and all. `frozen`, `unknown` and `offline` end the same way."""
        with self._lock:
            self._become(status, "")
            for relay in filter(None, (self.direct, self.proxy)):
                relay.close()
            self.direct = self.proxy = None
            if self.sshd:
                self.sshd.stop()
            self.kill_watchdog()

    def kill_watchdog(self) -> None:
        with self._lock:
            if self._onstart:
                with suppress(ProcessLookupError):
                    os.killpg(self._onstart.pid, signal.SIGKILL)
                self._onstart.wait()
                self._onstart = None

    def miss_heartbeat(self) -> None:
        """The service has not heard from the host, and the container runs on."""
        with self._lock:
            if self.status == "running":
                self._become("unknown", self.message)

    def outbid(self) -> None:
        self.halt("exited")

    def stop(self) -> None:
        self.intended = "stopped"
        self.halt("stopped")

    def destroy(self, by: str) -> None:
        with self._lock:
            self.halt("destroyed")
            self.destroyed_by = by
            shutil.rmtree(self._folder, ignore_errors=True)

    def charges(self) -> dict[str, float]:
        with self._lock:
            self._become(self.status, self.message)
            return self._charges | {
                "bwd": (self._pulled + self.traffic["down"]) / 1e9 * self.offer["inet_down_cost"],
                "bwu": self.traffic["up"] / 1e9 * self.offer["inet_up_cost"],
            }

    @property
    def listed(self) -> bool:
        return not self.destroyed_by and not self._is_late(Fault.LATE_LISTING, self.created_at)

    def row(self) -> dict[str, Any]:
        with self._lock:
            state = "running" if self.intended == "running" and self.status != "exited" else "stopped"
            shared = (
                "machine_id",
                "host_id",
                "gpu_name",
                "num_gpus",
                "gpu_ram",
                "reliability2",
                "geolocation",
            )
            row = {field: self.offer[field] for field in shared} | {
                "id": self.id,
                "label": self.label,
                "actual_status": self.status,
                "intended_status": self.intended,
                "cur_state": state,
                "next_state": self.intended,
                "status_msg": self.message + "\n",
                "is_bid": self.request.get("price") is not None,
                "dph_base": self.gpu_hourly,
                "dph_total": self.gpu_hourly + self.disk_hourly,
                "start_date": self.created_at,
                "end_date": self.created_at + self.offer["duration"],
                "image_uuid": self.request["image"],
                "image_runtype": self.request.get("runtype", "ssh"),
                "extra_env": [list(pair) for pair in (self.request.get("env") or {}).items()],
                "gpu_util": None,
                "disk_usage": 1.0 if self.status == "running" else -1,
                "jupyter_token": f"jupyter-{self.key[:16]}",
                "public_ipaddr": "127.0.0.1\n",
                "ssh_host": "127.0.0.1",
                "ssh_port": self.proxy and self.proxy.port,
                "ssh_user": self.sshd and self.sshd.user,
                "has_no_gpu": Fault.GPU_UNUSED not in self.faults,
            }
            if self.direct and not self._is_late(Fault.LATE_PORTS, self._booted_at):
                row["ports"] = {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(self.direct.port)}]}
            return row

    def _first_boot(self) -> LoopbackSshd:
        self.image = Image(self._folder / "image", self.offer, self.faults)
        env = self.image.login_variables | {"ROUNDHOUSE_NET_DEV": str(self._folder / "net-dev")}
        only_checked_keys = f'AuthorizedKeysFile "{self._folder}/authorized-keys"'  # see `_read_keys`
        self.sshd = LoopbackSshd(self._folder, login=LOGIN, env=env, config=[only_checked_keys])
        self._pulled = IMAGE_BYTES
        self.authorized_keys.parent.mkdir(mode=0o700)
        self.authorized_keys.write_text("".join(f"{key}\n" for key in self._early_keys))
        self.authorized_keys.chmod(0o666 if Fault.KEY_FILE_UNSAFE in self.faults else 0o600)
        self.count("down", 0)
        mishaps = {
            Fault.OUTBID: self.outbid,
            Fault.HEARTBEAT_MISSED: self.miss_heartbeat,
            Fault.OFFLINE: lambda: self.halt("offline"),
            Fault.EXITS: lambda: self.halt("exited"),
            Fault.KEY_WIPED: self.wipe_keys,
        }
        for fault in self.faults & mishaps.keys():
            self.later(MISHAP_SECONDS * self._pace, mishaps[fault])
        return self.sshd

    def _is_late(self, fault: Fault, since: float) -> bool:
        return fault in self.faults and time.time() < since + LATE_SECONDS * self._pace

    def _read_keys(self) -> None:
        """Does what StrictModes does, which sshd itself cannot under a temporary folder."""
        with self._lock:
            if self.sshd and not self.destroyed_by:
                refused = (
                    any(
                        path.stat().st_mode & 0o022
                        for path in (self.authorized_keys, self.authorized_keys.parent)
                    )
                    or Fault.KEY_REFUSED in self.faults
                    or self._is_late(Fault.LATE_KEY, self._booted_at)
                )
                self._replace(self.sshd.authorized_keys, "" if refused else self.authorized_keys.read_text())

    def count(self, direction: str, size: int) -> None:
        with self._lock:
            self.traffic[direction] += size
            if not self.destroyed_by:
                down, up = (f"{self.traffic[way]}{' 0' * 7}" for way in ("down", "up"))
                self._replace(self._folder / "net-dev", f"  eth0: {down} {up}\n")

    def _replace(self, path: Path, text: str) -> None:
        (draft := path.with_suffix(".new")).write_text(text)
        draft.replace(path)

    def _become(self, status: str | None, message: str) -> None:
        """Bills by the second: the GPU while it runs, and the disk at a rate that follows its state."""
        if self.destroyed_by:
            return
        now = time.time()
        hours = (now - self._metered_at) / 3600
        self._metered_at = now
        self._charges["gpu"] += hours * self.gpu_hourly * (self.status in ("running", "frozen", "unknown"))
        self._charges["disk"] += hours * self.disk_hourly * DISK_FACTORS.get(self.status or "", 1)
        self.status = status
        self.message = message

"""What the service says of an account, an offer and an instance. Its secrets are left out."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from scheduler_app.backends.cloud.provider import Address, Instance
from scheduler_app.protocol.messages import Amount, Size, storable

HOURS_IN_MONTH = 720
HALTED = ("stopped", "exited", "frozen")
BAD_IMAGE = re.compile(
    r"pull access denied|manifest (unknown|for .* not found)|invalid reference format", re.I
)
BAD_HOST = re.compile(
    r"OCI runtime create failed|error response from daemon|cannot connect to the docker daemon"
    r"|failed to pull|error pulling|unauthorized|no space left|unexpected EOF",
    re.I,
)


def _or_none(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


Lenient = WrapValidator(_or_none)  # one odd field must not hide a machine that is billing
Text = Annotated[str, AfterValidator(lambda text: storable(" ".join(text.split()))[:500])]
MaybeText = Annotated[Text | None, Lenient]
MaybeAmount = Annotated[Amount | None, Lenient]


def _address(host: str | None, port: int) -> Address | None:
    return (host, port) if host and re.fullmatch(r"\w[\w.:-]*", host) and 0 < port < 65536 else None


class Row(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Account(Row):
    id: Size
    credit: Annotated[float | None, Lenient] = None


class OfferRow(Row):
    id: Size
    machine_id: Size
    host_id: Annotated[Size | None, Lenient] = None
    gpu_name: Text
    num_gpus: Size
    gpu_ram: Amount  # MB
    compute_cap: MaybeAmount = None  # 890 is 8.9
    dlperf: MaybeAmount = None  # Both are for all of its GPUs.
    total_flops: MaybeAmount = None
    dph_total: Amount  # USD an hour, with the disk that was searched for
    storage_cost: Amount  # USD per GB-month
    min_bid: MaybeAmount = None
    inet_up: Amount  # megabits a second
    inet_down: Amount
    inet_up_cost: Amount  # USD per GB
    inet_down_cost: Amount
    reliability: Amount
    cuda_max_good: Amount
    disk_space: Amount
    cpu_cores_effective: MaybeAmount = None
    cpu_ram: MaybeAmount = None  # MB
    geolocation: MaybeText = None

    @property
    def country(self) -> str:
        return (self.geolocation or "").rpartition(",")[2].strip()

    @property
    def place(self) -> str:
        return (self.geolocation or "").rpartition(",")[0].strip()


class InstanceRow(Row):
    id: Size
    label: MaybeText = None
    machine_id: Annotated[Size | None, Lenient] = None
    gpu_name: MaybeText = None
    actual_status: MaybeText = None
    intended_status: MaybeText = None
    cur_state: MaybeText = None
    next_state: MaybeText = None
    status_msg: MaybeText = None
    is_bid: Annotated[bool | None, Lenient] = None
    dph_total: MaybeAmount = None
    storage_total_cost: MaybeAmount = None  # USD an hour
    public_ipaddr: MaybeText = None
    ports: Annotated[dict[str, Any] | None, Lenient] = None
    ssh_host: MaybeText = None
    ssh_port: Annotated[Size | None, Lenient] = None
    image_runtype: MaybeText = None
    # Only the stand-in sends these two.
    ssh_user: MaybeText = None
    has_no_gpu: Annotated[bool | None, Lenient] = None

    def instance(self) -> Instance:
        loading = self.actual_status in (None, "created", "loading")
        return Instance(
            id=self.id,
            label=self.label or "",
            gpu_name=self.gpu_name or "",
            hourly=self.dph_total,
            disk_hourly=self.storage_total_cost,
            status=self.actual_status or "",
            status_message=self.status_msg or "",
            loading=loading,
            running=self.running,
            bills_gpu=not loading and self.actual_status not in ("stopped", "exited", "offline"),
            has_gpu=not self.has_no_gpu,
            image_is_missing=self.image_is_missing,
            hopeless=self.hopeless(),
            user=self.ssh_user or "root",
            direct=self.direct,
            proxy=self.proxy,
            row=self.model_dump(),
        )

    @property
    def running(self) -> bool:
        """`unknown` is only a missed heartbeat of the host's, so logins decide."""
        return self.actual_status in ("running", "unknown")

    @property
    def image_is_missing(self) -> bool:
        return not self.running and bool(BAD_IMAGE.search(self.status_msg or ""))

    @property
    def direct(self) -> Address | None:
        try:
            return _address(self.public_ipaddr, int((self.ports or {})["22/tcp"][0]["HostPort"]))
        except (LookupError, TypeError, ValueError):
            return None

    @property
    def proxy(self) -> Address | None:
        shift = "jupyter" in (self.image_runtype or "")
        return _address(self.ssh_host, self.ssh_port + shift) if self.ssh_port else None

    def hopeless(self) -> str | None:
        status = self.actual_status
        said = f" ({self.status_msg})" if self.status_msg else ""
        if status in HALTED or self.cur_state == self.next_state == self.intended_status == "stopped":
            return "it was outbid" if self.is_bid else f"it was stopped{said}"
        if status == "offline":
            return "its host went offline"
        if status == "error" or self.image_is_missing or (not self.running and BAD_HOST.search(said)):
            return f"it cannot start{said}"
        return None

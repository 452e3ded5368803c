"""What a node says of itself. Sizes are bytes; None is unknown."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from scheduler_app.wire.contract import MAX_PROCESSES


def storable(text: str) -> str:
    """Databases refuse NUL and lone surrogates."""
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()


Name = Annotated[str, Field(max_length=1000), AfterValidator(storable)]
Whole = Annotated[int, Field(ge=0, lt=2**53)]
Amount = Annotated[float, Field(ge=0, lt=2**53, allow_inf_nan=False)]


class Untrusted(BaseModel):
    model_config = ConfigDict(frozen=True)


class Gpu(Untrusted):
    index: Whole
    uuid: Name
    name: Name
    bus_id: Name = ""
    utilization: Amount | None = None  # percent
    memory_used: Whole | None = None
    memory_total: Whole | None = None
    power: Amount | None = None  # watts
    power_limit: Amount | None = None
    temperature: Amount | None = None  # °C
    process_memory: Whole | None = None  # held by this worker


class Facts(Untrusted):
    """The result of checking a node. `cpus` and `memory` respect a container's limits."""

    hostname: Name = ""
    python: Name
    python_path: Name
    torch: Name | None = None
    cpus: Amount
    memory: Whole | None = None
    gpus: list[Gpu] = Field([], max_length=64)


class ProcessUsage(Untrusted):
    """Children included."""

    cpu: Amount | None = None  # cores
    rss: Whole | None = None
    vms: Whole | None = None


class Usage(ProcessUsage):
    """One resource sample, of the whole worker."""

    processes: list[ProcessUsage] = Field([], max_length=MAX_PROCESSES)  # only where there are several
    cpus: Amount
    per_core: list[Amount] = Field([], max_length=4096)  # percent
    memory_total: Whole | None = None
    memory_free: Whole | None = None
    gpus: list[Gpu] = Field([], max_length=64)  # only the worker's own


class Environment(Untrusted):
    """What a worker trains with."""

    python: Name
    torch: Name
    cuda: Name | None = None
    cudnn: Name | None = None
    device: Name  # cpu, cuda or mps
    device_name: Name
    threads: Whole
    max_batch: Whole | None = None  # only where it was asked for

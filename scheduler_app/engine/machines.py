"""What a node says of itself. Sizes are bytes; None is unknown."""

from pydantic import BaseModel, ConfigDict, Field

from scheduler_app.protocol.contract import MAX_PROCESSES
from scheduler_app.protocol.messages import Amount, Name, Size


class Untrusted(BaseModel):
    model_config = ConfigDict(frozen=True)


class Gpu(Untrusted):
    index: Size
    uuid: Name
    name: Name
    bus_id: Name = ""
    utilization: Amount | None = None  # percent
    memory_used: Size | None = None
    memory_total: Size | None = None
    power: Amount | None = None  # watts
    power_limit: Amount | None = None
    temperature: Amount | None = None  # °C
    process_memory: Size | None = None  # held by this worker


class Facts(Untrusted):
    """The result of checking a node. `cpus` and `memory` respect a container's limits."""

    hostname: Name = ""
    python: Name
    python_path: Name
    torch: Name | None = None
    cpus: Amount
    memory: Size | None = None
    gpus: list[Gpu] = Field([], max_length=64)


class ProcessUsage(Untrusted):
    """Children included."""

    cpu: Amount | None = None  # cores
    rss: Size | None = None
    vms: Size | None = None


class Usage(ProcessUsage):
    """One resource sample, of the whole worker."""

    processes: list[ProcessUsage] = Field([], max_length=MAX_PROCESSES)  # only where there are several
    cpus: Amount
    per_core: list[Amount] = Field([], max_length=4096)  # percent
    memory_total: Size | None = None
    memory_free: Size | None = None
    gpus: list[Gpu] = Field([], max_length=64)  # only the worker's own


class Environment(Untrusted):
    """What a worker trains with."""

    python: Name
    torch: Name
    cuda: Name | None = None
    cudnn: Name | None = None
    device: Name  # cpu, cuda or mps
    device_name: Name
    threads: Size
    max_batch: Size | None = None  # only where it was asked for

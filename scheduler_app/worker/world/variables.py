"""The variables that torchrun gives its processes."""

from __future__ import annotations

import socket

from scheduler_app.protocol.messages import Setup
from scheduler_app.worker.processes import LOOPBACK_ONLY


def of_machine(setup: Setup) -> dict[str, str]:
    """The address is for a program that makes a group of its own. Our world needs none."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, free_port = listener.getsockname()
    nodes = setup.training["nodes"]
    numbers = {
        "WORLD_SIZE": nodes * setup.processes,
        "ROLE_WORLD_SIZE": nodes * setup.processes,
        "LOCAL_WORLD_SIZE": setup.processes,
        "GROUP_RANK": setup.rank,
        "GROUP_WORLD_SIZE": nodes,
        "MASTER_PORT": free_port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    names = {"MASTER_ADDR": "127.0.0.1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
    return {name: str(number) for name, number in numbers.items()} | names | LOOPBACK_ONLY


def of_process(setup: Setup, index: int) -> dict[str, str]:
    rank = str(setup.rank * setup.processes + index)
    return {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": str(index)}

"""The socket at which a worker's first process hears from the Pythons that it has started (commands/)."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel

ADDRESS = "ROUNDHOUSE_HOST"


def connect(address: str) -> tuple[Channel, m.Setup, m.Workspace]:
    """A guest's end."""
    connection = socket.socket(socket.AF_UNIX)
    with short_address(Path(address)) as name:
        connection.connect(name)
    descriptor = connection.detach()
    channel = Channel(descriptor, descriptor)
    return channel, channel.expect(m.Setup), channel.expect(m.Workspace)


@contextmanager
def short_address(address: Path) -> Iterator[str]:
    """A socket's address may be only about 100 bytes long, so it is given from within its folder."""
    before = os.open(".", os.O_RDONLY)
    os.chdir(address.parent)
    try:
        yield address.name
    finally:
        os.chdir(before)
        os.close(before)

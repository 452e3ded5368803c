"""Runs on a node in place of the supervisor, to take and give bytes as fast as the stream carries them.

A message is a number. It is answered with that many MiB, and then with the CRC-32 of all data so far.
After a negative one the process exits.
"""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from scheduler_app.protocol import frames
from scheduler_app.worker.node.junction import StripedChannel
from scheduler_app.worker.node.relay import enter_socket_folder


def main(home: str, hub: str) -> None:
    enter_socket_folder(Path(home))
    coordinator = StripedChannel(0, 1, hub)
    checksum = 0
    noise = os.urandom(frames.CHUNK)
    with suppress(EOFError):
        while True:
            kind, body = coordinator.read_frame()
            if kind == frames.DATA:
                checksum = zlib.crc32(body, checksum)
                continue
            count = int(body)
            for _ in range(abs(count)):
                checksum = zlib.crc32(noise, checksum)
                coordinator.write(noise)
            coordinator.write(checksum.to_bytes(4, "little"))
            if count < 0:  # as the supervisor ends, with bytes still on their way
                os._exit(3)

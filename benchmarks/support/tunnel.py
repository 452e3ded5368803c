"""Runs a command at one end of a shaped line, for peers whose connections cannot go through link.py.

    unshare --net python -m benchmarks.support.tunnel DESCRIPTOR ADDRESS MBIT SECONDS COMMAND ...

Each end is a network namespace with one device, `line`. Its packets go over the socket DESCRIPTOR to the
other end, at that rate and with half of that round trip.
"""

import asyncio
import fcntl
import os
import socket
import struct
import subprocess
import sys

from benchmarks.support.link import AHEAD_SECONDS, Direction

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
LARGEST_PACKET = 60_000  # so that Python keeps up


def open_device(address: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", b"line", TUN_WITHOUT_HEADER))
    for words in (
        "link set lo up",
        f"address add {address}/24 dev line",
        f"link set line mtu {LARGEST_PACKET} up",
    ):
        subprocess.run(["ip", *words.split()], check=True)
    return device


async def carry(device: int, other_end: socket.socket, direction: Direction, command: list[str]) -> int:
    loop = asyncio.get_running_loop()

    def send() -> None:
        packet = os.read(device, LARGEST_PACKET)
        direction.free_at = max(direction.free_at, loop.time()) + len(packet) * direction.seconds_per_byte
        loop.call_at(direction.free_at + direction.latency, other_end.send, packet)
        loop.remove_reader(device)
        loop.call_at(direction.free_at - AHEAD_SECONDS, loop.add_reader, device, send)

    loop.add_reader(device, send)
    loop.add_reader(other_end, lambda: os.write(device, other_end.recv(LARGEST_PACKET)))
    process = await asyncio.create_subprocess_exec(*command)
    return await process.wait()


if __name__ == "__main__":
    descriptor, address, mbit, round_trip, *command = sys.argv[1:]
    direction = Direction(float(mbit), float(round_trip) / 2)
    sys.exit(
        asyncio.run(carry(open_device(address), socket.socket(fileno=int(descriptor)), direction, command))
    )

"""`python -SI messenger.py ADDRESS ARGUMENTS…` is `python ARGUMENTS…`, forked by the server at that address.

It waits for that process, and ends with its status. With `--tell DESCRIPTOR` before the address, it writes
the process's id there and ends at once.
"""

import _socket  # `socket` would take as long to import as all the rest of this takes
import marshal
import os
import sys


def main(arguments):
    told = None
    if arguments[0] == "--tell":
        _, told, *arguments = arguments
    address, *arguments = arguments
    request = {"arguments": arguments, "variables": dict(os.environ), "waits": told is None}
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1, 2, os.open(".", os.O_RDONLY)))
    server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    server.connect(address)
    server.sendmsg([marshal.dumps(request)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    os.closerange(0, 3)  # or their readers would not see the process close them
    answer = server.recv(16)
    if told is None:
        end_with(int(answer))
    os.write(int(told), answer)


def end_with(status):
    if status < 0:
        os.execl("/bin/sh", "sh", "-c", f"kill {status} $$")  # Python would catch or ignore some signals
    os._exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])

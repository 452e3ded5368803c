"""How one stream is spread over several SSH channels, to fill a long link.

A channel carries 2 MiB in a round trip, and a TCP connection about twice that. A stream begins on its one
*main* channel, as plain bytes. Once it fills that, the coordinator opens *lanes*: more channels, mostly on
more connections. On the node the first lane's process becomes the *hub*, and the others hand it their
descriptors. The process that holds the stream looks for a hub after each MiB, and each direction moves over
by itself and for good:

    to the node      The holder's reader joins the hub, which says INVITED on each lane. The coordinator ends
                     the main channel's input, and goes on in lanes. At that end the reader turns to the hub.
    from the node    The holder's writer joins the hub, and writes there from then on.

A lane carries records. Each has the offset of its bytes in the whole stream, and is passed on only when all
before it has been. So bytes that a cut has lost stop the stream, and are never skipped. A lane's records are
in order, so each lane waits with one of them, and SSH's windows bound the memory.

The loss of any lane is a cut of the whole stream. An end is always said in a record.

    backends/ssh/striped.py    the coordinator's end
    worker/node/hub.py         the hub
    worker/node/junction.py    the holder's end
"""

from __future__ import annotations

import struct
from enum import IntEnum

HEADER = struct.Struct("<BQI")  # the kind, the offset and the length
MOST_BYTES = 128 << 10  # of one record
GO = b"!"  # the coordinator's first byte on a lane, which it listens to from then on


class Record(IntEnum):
    DATA = 1
    INVITED = 2  # from the hub: this lane leads to the holder's reader
    END = 3  # of one direction, on every lane
    EXITED = 4  # from the coordinator: the holder has gone, so send END even if it never joined

    def packed(self, offset: int = 0, data: bytes | memoryview = b"") -> bytes:
        return HEADER.pack(self, offset, len(data)) + data

"""Where the cluster is, checked without Ray, which takes minutes to give up on a wrong address."""

import os
import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

from scheduler_app.errors import NodeError

CLIENT_PORT = 10001
ANSWER_SECONDS = 5
FORMS = (
    "Set it to the head's HOST:6379 or to auto on a machine of the cluster, "
    f"or to ray://HOST:{CLIENT_PORT} from outside."
)


def checked_address() -> str:
    """RAY_ADDRESS, if something listens there. Never one that would make Ray start a cluster."""
    if not find_spec("ray"):
        raise NodeError(
            "The backend ray needs the extra `ray`, which is not installed. Install the cluster's own "
            'version: pip install "ray[client]==VERSION"'
        )
    address = os.environ.get("RAY_ADDRESS", "").strip().rstrip("/")
    if not address:
        raise NodeError(f"The backend ray needs a running cluster, and RAY_ADDRESS is not set. {FORMS}")
    if address != "auto":
        try:
            socket.create_connection(_host_and_port(address), ANSWER_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise NodeError(
                f"Nothing answers at {address} (RAY_ADDRESS): {getattr(error, 'strerror', None) or error}. "
                "Check the address, and that the Ray cluster is running."
            ) from None
    return address


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or (CLIENT_PORT if parts.scheme == "ray" else None)
        if parts.scheme in ("", "ray") and parts.hostname and port and not parts.path:
            return parts.hostname, port
    except ValueError:
        pass
    raise NodeError(f"RAY_ADDRESS cannot be {address}. {FORMS}")

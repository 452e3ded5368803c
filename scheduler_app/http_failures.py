"""Why a request got no answer, in plain words. The errors' own text may be empty, or hold a secret URL."""

import os
import socket
import ssl

import httpx


def in_words(error: Exception) -> str:
    match error:
        case httpx.ConnectTimeout():
            return "nothing accepted the connection in time"
        case httpx.TimeoutException():
            return "the time for a reply ran out"
        case httpx.ConnectError():
            return _why_not_connected(error)
        case httpx.ProxyError():
            return "the proxy refused to pass the request on"
        case httpx.NetworkError():
            return "the connection broke off"
        case httpx.RemoteProtocolError() | httpx.DecodingError():
            return "the reply was cut off, or was not HTTP"
    return "its address is not an http or https URL"


def _why_not_connected(error: BaseException | None) -> str:
    """httpx wraps the system's error several times."""
    while error:
        match error:
            case ssl.SSLCertVerificationError():
                return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
            case ssl.SSLError():
                return "it does not speak https there"
            case socket.gaierror():
                return "its host name was not found"
            case OSError(errno=int(number)):
                return os.strerror(number)
        error = error.__cause__ or error.__context__
    return "no connection could be made"

"""The HTTP server of `irvg serve` and the Gradio app of `irvg app`.

This module holds what both share, and imports neither FastAPI nor Gradio.
"""

import socket

from irvg_mm.errors import InputError

# Limits per request.
MAX_UPLOAD_MEBIBYTES = 30
MAX_UPLOAD_BYTES = MAX_UPLOAD_MEBIBYTES * 2**20
MAX_TEXT_COUNT = 20
MAX_TOTAL_TEXT_LENGTH = 10_000

_MAX_PORT = 65535


def create_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `host` and `port` (0 for any), or raise InputError."""
    if not 0 <= port <= _MAX_PORT:
        raise InputError(f'--port must be from 0 to {_MAX_PORT}, got {port}')
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f'cannot listen on {host}, port {port}: {reason}; use another --port or --host'
        ) from None


def format_url_host(host: str) -> str:
    """Return `host` as a URL writes it, with brackets around an IPv6 address."""
    return f'[{host}]' if ':' in host else host

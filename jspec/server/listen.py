"""Opening the listening socket, and running uvicorn on it."""

import socket

import uvicorn
from fastapi import FastAPI

from jspec.errors import JspecError, first_line
from jspec.server.worker import Worker

SHUTDOWN_SECONDS = 5  # for clients that have stopped reading


def reserve(host: str, port: int) -> socket.socket:
    """Bind the port before the model loads, so that a bad host or port fails at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        cause = first_line(error).partition(" (while")[0]
        raise JspecError(
            f"Cannot listen on {host}:{port} ({cause}); change --host or --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_on(listener: socket.socket, app: FastAPI, worker: Worker) -> None:
    """Return after Ctrl-C or SIGTERM."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            worker.stop()  # uvicorn would wait for every reply to end by itself.
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", timeout_graceful_shutdown=SHUTDOWN_SECONDS
    )
    try:
        Server(config).run([listener])
    finally:
        worker.join()

"""Opening the listening socket, and running uvicorn on it."""

import asyncio
import ipaddress
import socket

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from jspec.errors import JspecError, first_line
from jspec.server import intake
from jspec.server.worker import Worker

SHUTDOWN_SECONDS = 5  # for clients that have stopped reading
UNREAD_SECONDS = 30.0  # for which a client may read nothing of a reply that is waiting


class Connection(H11Protocol):
    """Drops a client that stops in a request's head, or stops reading. uvicorn would wait."""

    _head_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any byte that has to wait then pauses the writer.
        self._watch_head()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_head()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writes(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._write_timer)
        super().connection_lost(exc)

    def _watch_head(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            _cancel(self._head_timer)
            self._head_timer = None
        elif self._head_timer is None:
            self._head_timer = self.loop.call_later(intake.PATIENCE, self.transport.close)

    def _watch_writes(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._write_timer = self.loop.call_later(UNREAD_SECONDS, self._watch_writes, unsent)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()


def reserve(host: str, port: int, only_local: bool) -> socket.socket:
    """Bind the port before the model loads, so that a bad host or port fails at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if only_local and not ipaddress.ip_address(address[0]).is_loopback:
            raise JspecError(
                f"On {host}, anyone who reaches this machine could use the server; give --api-key, "
                "or --no-api-key to allow that."
            )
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
        app,
        http=Connection,
        ws="none",
        proxy_headers=False,  # A caller could take another's address.
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    try:
        Server(config).run([listener])
    finally:
        worker.join()

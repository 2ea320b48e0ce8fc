"""Listen, run uvicorn beside the engine, and stop in good order."""

import asyncio
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import ClassVar

import h11
import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from draftsmith.errors import UserError, explained
from draftsmith.serve.config import ServeConfig
from draftsmith.serve.worker import Worker

#: After Ctrl-C or SIGTERM, requests have this long to finish. Docker kills a process after ten seconds.
GRACE_SECONDS = 5.0
#: Longer than clients keep an idle connection, so that none sends a request just as the server closes it.
KEEP_ALIVE_SECONDS = 120
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
#: A request has this long to arrive whole, from the start of its connection or from its first byte.
REQUEST_SECONDS = 20.0
#: When more connections than this owe a request, the slowest are closed. A burst of new ones gets a moment to send.
MOST_INCOMPLETE = 512
BURST_SECONDS = 1.0
#: When the server stops, the last bytes of a reply have this long to leave.
CLOSING_SECONDS = 1


def read_api_key(config: ServeConfig) -> str | None:
    if config.api_key_env is None:
        return None
    key = os.environ.get(config.api_key_env, "").strip()
    if not key:
        # It is not quoted, as it may be the key itself.
        raise UserError("serve.api_key_env must name an environment variable that holds the key, and it is not set.")
    return key


@contextmanager
def bound_socket(config: ServeConfig) -> Iterator[socket.socket]:
    """A taken port shows before the model is loaded. Connections are refused until `ApiServer` listens."""
    with ExitStack() as stack:
        with _explaining(config):
            family, kind, protocol, _, address = socket.getaddrinfo(config.host, config.port, 0, socket.SOCK_STREAM)[0]
            if not (config.api_key_env or config.allow_open or ipaddress.ip_address(address[0]).is_loopback):
                raise UserError(
                    f"With serve.host={config.host} and no key, anyone who can reach this machine could use the model. "
                    "Set serve.api_key_env to ask for a key, or add serve.allow_open=true."
                )
            # asyncio turns off Nagle's algorithm, which would delay tokens, only for a socket that names its protocol.
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


def _explaining(config: ServeConfig) -> AbstractContextManager[None]:
    problem = f"Could not listen on {config.host}, port {config.port}"
    return explained(problem, "Choose another serve.host or serve.port.", OSError, UnicodeError)


class ApiServer:
    """A server that is listening, and answers once `run` is called."""

    def __init__(
        self, app: FastAPI, worker: Worker, listener: socket.socket, config: ServeConfig, reload: Callable[[], None]
    ) -> None:
        """`reload` swaps in the head that the settings name now."""
        self.worker = worker
        self.reload = reload
        self.listener = listener
        with _explaining(config):
            listener.listen()
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        options = uvicorn.Config(
            app,
            http=TimedConnection,
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2 * CLOSING_SECONDS,
        )
        self._uvicorn = uvicorn.Server(options)

    def run(self) -> None:
        """Serve until `stop`. Call it on the thread that loaded the model.

        The engine stays there because each thread that computes gets OpenMP workers of its own, and with more workers
        than cores they all sleep where they would spin.
        """
        http = threading.Thread(target=self._serve_http, name="http", daemon=True)
        http.start()
        try:
            self.worker.run()
        finally:
            self._uvicorn.should_exit = True
            if self.worker.recorder:
                self.worker.recorder.flush()  # while the connections close, and before any kill for being slow
            http.join()

    def stop(self) -> None:
        """Let the requests finish, for a while. A second call ends them at once."""
        self.worker.stop(0 if self.worker.stopping else GRACE_SECONDS)

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        earlier = {number: signal.signal(number, lambda *_: self.stop()) for number in STOP_SIGNALS}
        if hasattr(signal, "SIGHUP"):
            earlier[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._start_reload)
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _start_reload(self, *signal_arguments: object) -> None:
        """A signal is handled on the engine's thread, which a swap waits for."""
        threading.Thread(target=self.reload, name="reload", daemon=True).start()

    def _serve_http(self) -> None:
        try:
            self._uvicorn.run([self.listener])
        finally:
            self.worker.stop(0)


class TimedConnection(H11Protocol):
    """Drops clients that are slow to send a request or to read a reply, which uvicorn would wait for without end."""

    #: Those that owe a request, oldest first, each with the timer that will close it.
    incomplete: ClassVar[dict["TimedConnection", asyncio.TimerHandle]] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        for connection, timer in list(self.incomplete.items())[:-MOST_INCOMPLETE]:
            if self.loop.time() - (timer.when() - REQUEST_SECONDS) > BURST_SECONDS:
                connection._drop()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            self._start_timer()
        else:
            self._stop_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(CLOSING_SECONDS, self._drop)

    def _start_timer(self) -> None:
        if self not in self.incomplete:
            self.incomplete[self] = self.loop.call_later(REQUEST_SECONDS, self._drop)

    def _stop_timer(self) -> None:
        if timer := self.incomplete.pop(self, None):
            timer.cancel()

    def _drop(self) -> None:
        self._stop_timer()
        self.transport.abort()

"""Requests to an inference server that end in time, whatever the server does, and never show its secrets."""

import asyncio
import ipaddress
import json
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx

from draftsmith.errors import first_line
from draftsmith.redaction import HIDDEN
from draftsmith.terminal import printable

MAX_REPLY_BYTES = 32 * 2**20
QUOTED_CHARACTERS = 300
#: Closing waits this long for requests to end, so that Ctrl-C stays quick.
CLOSE_SECONDS = 1.0
TIMED_OUT = "no reply in time"

Result = TypeVar("Result")


class RequestFailure(Exception):
    """A request without a usable reply. `kind` is fit to be counted and stored, and the message has the details."""

    def __init__(self, kind: str, detail: str = "", status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(f"{kind}: {detail}" if detail else kind)
        self.kind = kind
        self.status = status
        self.retry_after = retry_after


class HttpClient:
    """Its requests run on an event loop in a thread of its own, so they go on while the caller works.

    Any thread may `submit` a coroutine that awaits `send`, or block on `request`. Closing cancels all that are left.
    """

    def __init__(self, url: str, timeout: float, key: str | None = None, kept_connections: int = 0) -> None:
        """`url` may end in `/v1`, as for OpenAI's clients. Keep no connections to a server that is paused at times."""
        given = httpx.URL(url)
        self._root = given.copy_with(path=given.path.rstrip("/").removesuffix("/v1"))
        #: For messages: without any password or query.
        self.address = str(self._root.copy_with(userinfo=b"", query=None))
        self.timeout = timeout
        self._secrets = [secret for secret in (key, given.password, given.query.decode()) if secret]
        self._http = httpx.AsyncClient(
            # A compressed reply could grow without bounds in one step.
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=kept_connections),
            trust_env=not _is_loopback(given.host),  # a proxy would look for the server on its own machine
        )
        self._loop = asyncio.new_event_loop()
        # A daemon, as Python would otherwise wait for a hung server even after Ctrl-C.
        self._thread = threading.Thread(target=self._run_loop, name="requests", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def request(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> bytes:
        """Wait for `send`."""
        return self.submit(self.send(path, body, timeout)).result()

    async def send(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> bytes:
        """The reply to a POST of `body` as JSON, or without one to a GET. Raises `RequestFailure`."""
        url = self._root.copy_with(path=self._root.path.rstrip("/") + path)
        seconds = timeout or self.timeout
        reply = bytearray()
        try:
            # httpx's own time limits are for each read, which a reply that trickles in never meets.
            async with (
                asyncio.timeout(seconds),
                self._http.stream("GET" if body is None else "POST", url, json=body) as response,
            ):
                async for piece in response.aiter_bytes():
                    reply += piece
                    if len(reply) > MAX_REPLY_BYTES:
                        raise RequestFailure("a reply without end", status=response.status_code)
        except TimeoutError:
            raise RequestFailure(TIMED_OUT, f"the limit is {seconds:g} s") from None
        except httpx.HTTPError as error:
            raise RequestFailure(type(error).__name__, self.quoted(first_line(error).encode())) from None
        if not response.is_success:
            status = response.status_code
            wait = response.headers.get("Retry-After", "")
            raise RequestFailure(f"status {status}", self.quoted(reply), status, float(wait) if wait.isdecimal() else 0)
        return bytes(reply)

    async def send_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Like `send`, with the reply parsed."""
        reply = await self.send(path, body)
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise RequestFailure("a reply that is not JSON", self.quoted(reply), status=200) from None

    def quoted(self, reply: bytes | bytearray) -> str:
        """The start of a reply, fit for a message. Servers and proxies repeat a key that they refuse."""
        text = reply.decode(errors="replace")
        for secret in self._secrets:
            for spelling in (secret, json.dumps(secret)[1:-1], secret.replace("/", "\\/")):
                text = text.replace(spelling, HIDDEN)
        return printable(" ".join(text[:QUOTED_CHARACTERS].split()))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(CLOSE_SECONDS)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._cancel_requests())
        self._loop.close()

    async def _cancel_requests(self) -> None:
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await self._http.aclose()


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # servers often print 0.0.0.0 as their address

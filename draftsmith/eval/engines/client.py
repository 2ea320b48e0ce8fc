"""HTTP requests to one server, each with a time limit."""

import ipaddress
from typing import Any

import httpx

from draftsmith.errors import UserError, first_line
from draftsmith.terminal import printable

HEALTH_TIMEOUT = 5.0  # seconds; SGLang decodes a token before it answers
SHOWN_CHARACTERS = 300  # of a refusal's body


class ServerError(UserError):
    """A server did not start, answer or draft as it should."""


class Client:
    """Sends requests to the server at `url`. Threads may share it."""

    def __init__(self, url: str, timeout: float) -> None:
        # People paste the address that they give to OpenAI clients, but the counters are served at the root.
        root = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        self.address = str(root.copy_with(userinfo=b""))
        self.timeout = timeout
        self._http = httpx.Client(
            base_url=root,
            timeout=timeout,
            trust_env=not _is_loopback(root.host),  # a proxy would look for the server on its own machine
            # A connection for each request: none queues here, and none goes stale while its server is paused.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._http.close()

    def is_healthy(self, path: str) -> bool:
        try:
            return self._http.get(path, timeout=min(HEALTH_TIMEOUT, self.timeout)).is_success
        except httpx.HTTPError:
            return False

    def get_text(self, path: str) -> str:
        return self._send("GET", path, body=None).text

    def post(self, path: str, body: dict[str, Any], *fields: str | int) -> Any:
        """The reply's JSON, or the part of it that `fields` lead to."""
        response = self._send("POST", path, body)
        try:
            value = response.json()
            for field in fields:
                value = value[field]
        except (ValueError, LookupError, TypeError):
            value = None
        if value is None:
            raise ServerError(
                f"{self.address}{path} gave a reply that cannot be read: {_excerpt(response)}\n"
                "Check that eval.engine names this server's engine, and that the engine is up to date."
            )
        return value

    def _send(self, method: str, path: str, body: dict[str, Any] | None) -> httpx.Response:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.TimeoutException as error:
            raise self.timed_out() from error
        except httpx.HTTPError as error:
            raise ServerError(f"{self.address}{path} did not answer: {first_line(error)}") from error
        if not response.is_success:
            raise ServerError(f"{self.address}{path} answered with status {response.status_code}: {_excerpt(response)}")
        return response

    def timed_out(self) -> ServerError:
        return ServerError(
            f"{self.address} gave no answer within {self.timeout:g} s. "
            "If it is only slow, lower eval.max_new_tokens or eval.concurrency."
        )


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # servers often print 0.0.0.0 as their address


def _excerpt(response: httpx.Response) -> str:
    return printable(response.text.strip()[:SHOWN_CHARACTERS])

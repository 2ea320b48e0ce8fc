"""The HTTP routes."""

import asyncio
import ipaddress
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from draftsmith.errors import UserError
from draftsmith.serve.errors import ApiError, client_left, failed, queue_full, quoted
from draftsmith.serve.prepare import ServedModel
from draftsmith.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest
from draftsmith.serve.worker import ChoiceJob, Worker
from draftsmith.terminal import log

# A body is refused unread if it is far larger than any prompt that fits. Text has about four bytes for each token.
BODY_BYTES_PER_TOKEN = 32
SPARE_BODY_BYTES = 2**18
#: For a model that reads images, the data: URLs of a request may take this much more.
IMAGE_BODY_BYTES = 2**25
#: Clients choose what a warning says, so the log takes only this many different ones.
MOST_LOGGED_WARNINGS = 100
ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models, GET /health and GET /metrics"
NO_RESPONSES = "This server does not have the Responses API. Have the client use POST /v1/chat/completions."


class Api:
    """Answers requests on the HTTP thread. `app` is what uvicorn runs."""

    def __init__(self, model: ServedModel, worker: Worker, api_key: str | None) -> None:
        self.model = model
        self.worker = worker
        self.api_key = api_key
        self.body_limit = SPARE_BODY_BYTES + BODY_BYTES_PER_TOKEN * model.context
        self.image_bytes = IMAGE_BODY_BYTES if model.llm.target.backend.vision_tower and model.config.max_images else 0
        entry = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "draftsmith"}
        self.model_entry = entry | {"max_model_len": model.context}
        self._logged_warnings: set[str] = set()
        self._watchers: set[asyncio.Task[None]] = set()  # asyncio itself holds tasks only weakly
        self._bodies_arriving = 0
        self._grammar_threads = ThreadPoolExecutor(thread_name_prefix="grammars")

        self.app = FastAPI(openapi_url=None, dependencies=[Depends(self._check_host)])
        self.app.add_api_route("/health", self.health, methods=["GET", "HEAD"])
        self.app.add_api_route("/metrics", self.metrics)
        keyed_route = partial(self.app.add_api_route, dependencies=[Depends(self._check_key)])
        keyed_route("/v1/models", self.models)
        keyed_route("/v1/models/{name:path}", self.one_model)
        keyed_route("/v1/chat/completions", self.chat, methods=["POST"])
        keyed_route("/v1/completions", self.completions, methods=["POST"])
        for kind in (ApiError, UserError, HTTPException, ClientDisconnect, Exception):
            self.app.add_exception_handler(kind, self.refuse)

    async def health(self) -> Response:
        self.worker.check_room(0)
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self.model_entry]})

    async def one_model(self, name: str) -> Response:
        self.model.check_name(name)
        return JSONResponse(self.model_entry)

    async def chat(self, http: Request) -> Response:
        return await self._generate(http, ChatRequest)

    async def completions(self, http: Request) -> Response:
        return await self._generate(http, CompletionRequest)

    async def refuse(self, http: Request, cause: Exception) -> Response:
        match cause:
            case ApiError():
                error = cause
            case UserError():
                error = ApiError(str(cause).replace(self.model.target_name, self.model.name))
            case ClientDisconnect():
                error = client_left()
            case HTTPException() if http.url.path.startswith("/v1/responses"):
                error = ApiError(NO_RESPONSES, cause.status_code)
            case HTTPException():
                error = ApiError(f"{cause.detail}. This server has {ROUTES}.", cause.status_code)
            case _:
                error = failed()  # uvicorn logs the traceback
        self.worker.metrics.refusals.labels(int(error.status)).inc()
        headers = {"Retry-After": "1"} if error.status == HTTPStatus.TOO_MANY_REQUESTS else None
        return JSONResponse(error.body(), error.status, headers)

    async def _generate(self, http: Request, kind: type[GenerationRequest]) -> Response:
        arrived = time.monotonic()
        self.worker.on_request()
        body = await self._read_body(http)
        request = kind.parse(body)
        if len(body) > self.body_limit + (request.image_bytes if isinstance(request, ChatRequest) else 0):
            raise self._too_large()
        self.model.check_name(request.model)
        self.worker.check_room(request.choices)
        # Tokenizing a long prompt must not hold up the streams, nor compiling a grammar the requests that have none.
        threads = self._grammar_threads if request.is_constrained else None
        reply = await asyncio.get_running_loop().run_in_executor(threads, self.model.prepare, request, arrived)
        self._log_warnings(reply.warnings)
        self.worker.submit(reply.jobs)
        watcher = asyncio.create_task(self._cancel_when_over(http, reply.jobs))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        if not request.stream:
            return JSONResponse(await reply.whole())
        # The first token is awaited here, so that a request which fails before it still gets a status of its own.
        events = reply.events(await reply.next_update())
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _cancel_when_over(self, http: Request, jobs: list[ChoiceJob]) -> None:
        """ASGI reports a disconnect both when the client leaves and when the response has ended, as after an error."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self.worker.cancel(jobs)

    async def _check_host(self, http: Request) -> None:
        """A web page can point its own domain at 127.0.0.1 (DNS rebinding), but its requests then name that domain."""
        config = self.model.config
        host = http.headers.get("host", "")
        if not self.api_key and not config.allow_open and not _is_own_host(host, config.host):
            message = f"The host {quoted(host)} is not this machine. Set serve.api_key_env, or serve.allow_open=true."
            raise ApiError(message, HTTPStatus.FORBIDDEN)

    async def _check_key(self, http: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        # Starlette reads headers as Latin-1, so this gives the bytes that were sent.
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer <key>`."
            raise ApiError(message, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")

    async def _read_body(self, http: Request) -> bytes:
        # A browser lets any page post to this machine, as long as the page does not call its body JSON.
        if "origin" in http.headers and not http.headers.get("content-type", "").startswith("application/json"):
            raise ApiError("Send the header Content-Type: application/json.", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        if self._bodies_arriving >= self.worker.capacity:
            raise queue_full()
        self._bodies_arriving += 1
        try:
            body = bytearray()
            async for piece in http.stream():
                body += piece
                if len(body) > self.body_limit + self.image_bytes:
                    raise self._too_large()
            return bytes(body)
        finally:
            self._bodies_arriving -= 1

    def _too_large(self) -> ApiError:
        images = f" of text or {self.image_bytes:,} of images" if self.image_bytes else ""
        message = (
            f"The request has over {self.body_limit:,} bytes{images}, and this model's maximum context length is "
            f"{self.model.context} tokens. Shorten it."
        )
        return ApiError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code="context_length_exceeded")

    def _log_warnings(self, warnings: list[str]) -> None:
        """Most clients do not show a reply's `warnings`, so whoever runs the server hears of each once."""
        for warning in warnings:
            if warning not in self._logged_warnings and len(self._logged_warnings) < MOST_LOGGED_WARNINGS:
                self._logged_warnings.add(warning)
                log.warning("In a request: %s", warning)


def _is_own_host(header: str, own_name: str) -> bool:
    """Whether a Host header gives an address or a local name such as localhost, and so no domain of an outsider's."""
    try:
        name = urlsplit(f"//{header}").hostname or ""
        if "." in name and name != own_name.lower():
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

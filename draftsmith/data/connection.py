"""Completions from the server in `data.server.url`.

A vLLM server that extracts hidden states writes a file for every request, wanted or not, to a folder that both sides
see. Each is deleted here, or they would fill that disk.
"""

import asyncio
import contextlib
import os
import time
import uuid
from pathlib import Path
from typing import Any

import httpx
import tenacity
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.data.config import ServerConfig
from draftsmith.errors import UserError, explained
from draftsmith.http_client import HttpClient, RequestFailure
from draftsmith.redaction import refuse_redacted

RETRIED_STATUSES = (None, 408, 429, 500, 502, 503, 504)
FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 60.0
#: The reply can come before the file, which a shared disk may also be slow to show.
FILE_SECONDS = 20.0
#: The server writes the file of a request that was given up when it notices that.
SWEEP_SECONDS = 2.0
POLL_SECONDS = 0.005

#: A reply's JSON and, if they were asked for and written, the tensors in its file.
Completion = tuple[Any, dict[str, Tensor] | None]


class Connection(HttpClient):
    """Posts to `/v1/completions`."""

    def __init__(self, config: ServerConfig) -> None:
        refuse_redacted("data.server.url", config.url)
        refuse_redacted("data.server.api_key_env", config.api_key_env)
        try:
            super().__init__(str(config.url), config.timeout, _read_key(config.api_key_env), config.concurrency)
        except httpx.InvalidURL as error:
            raise UserError("data.server.url is not a valid address. Write it as in http://host:8000/v1.") from error
        self.retries = config.retries
        self._has_answered = False
        self._shared_folder: Path | None = None
        # The server names a file after its request, and this is part of each request's id.
        self._name = uuid.uuid4().hex

    async def complete(self, request: dict[str, Any], with_states: bool = False, retry: bool = True) -> Completion:
        """After a failure that may be temporary, the request is sent again, with exponential backoff."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_temporary),
            stop=tenacity.stop_after_attempt(self.retries + 1 if retry else 1),
            wait=self._retry_seconds,
            reraise=True,
        )
        return await retrying(self._complete_once, request, with_states)

    def _retry_seconds(self, state: Any) -> float:
        # A server that has answered before may be restarting, and gets longer than one that never has.
        backoff = tenacity.wait_exponential(FIRST_RETRY_SECONDS, exp_base=4 if self._has_answered else 2)
        return min(max(backoff(state), state.outcome.exception().retry_after), MAX_RETRY_SECONDS)

    async def _complete_once(self, request: dict[str, Any], with_states: bool) -> Completion:
        request_id = f"{self._name}-{uuid.uuid4().hex}"
        reply = await self.send_json("/v1/completions", request | {"request_id": request_id})
        self._has_answered = True
        match reply:
            case {"kv_transfer_params": {"hidden_states_path": str(name)}}:
                path = Path(name)
            case _:
                return reply, None
        # The file is read and deleted on the server's word, so it must be one that only this request could have named.
        if request_id not in path.name or path.suffix != ".safetensors":
            raise UserError(f"The server at {self.address} names a file that is not this request's. Check its flags.")
        self._shared_folder = path.parent
        return reply, await take_file(path, self.timeout, read=with_states)

    def close(self) -> None:
        """Also deletes the files of requests that failed or were given up."""
        super().close()
        deadline = time.monotonic() + SWEEP_SECONDS
        pattern = f"*{self._name}*.safetensors*"
        while self._shared_folder and time.monotonic() < deadline and (left := list(self._shared_folder.glob(pattern))):
            with contextlib.suppress(OSError):  # `take_file` reports a folder that cannot be written
                for path in {path.with_name(path.name.removesuffix(".lock")) for path in left}:
                    if not _is_being_written(path):
                        _delete(path)
            time.sleep(POLL_SECONDS)


def _is_temporary(error: BaseException) -> bool:
    return isinstance(error, RequestFailure) and error.status in RETRIED_STATUSES


def _read_key(variable: str | None) -> str | None:
    if not variable:
        return None
    key = os.environ.get(variable, "").strip()  # a file with Windows line ends leaves a carriage return
    if not key:
        # The name is not repeated, as people put the key itself there.
        raise UserError("The variable that data.server.api_key_env names is not set. Export the key in it.")
    if not key.isascii() or not key.isprintable():
        raise UserError(f"The key in {variable} has characters that a header cannot hold. Export it again.")
    return key


async def take_file(path: Path, timeout: float, read: bool) -> dict[str, Tensor] | None:
    """Wait until the server has written the file, `read` it if wanted, and delete it."""
    started = time.monotonic()
    fix = "Run the server as the same user as draftsmith, as with `docker run --user`."
    with explained(f"Could not read and delete the server's file {path}", fix, OSError):
        while (has_begun := _is_being_written(path)) or not path.exists():
            if time.monotonic() - started > (timeout if has_begun else FILE_SECONDS):
                raise UserError(
                    f"The server's file {path} did not appear. Its shared_storage_path must be a folder that this "
                    "machine sees under the same name."
                )
            await asyncio.sleep(POLL_SECONDS)
        tensors = await asyncio.to_thread(_read_copies, path) if read else None
        _delete(path)
    return tensors


def _read_copies(path: Path) -> dict[str, Tensor]:
    """The tensors of a mapped file would keep it on disk."""
    with explained(f"The server's file {path} is damaged", "Check its disk.", SafetensorError):
        return {name: tensor.clone() for name, tensor in load_file(path).items()}


def _is_being_written(path: Path) -> bool:
    """The server holds a lock on a file beside it meanwhile, which other users may only read."""
    import fcntl  # as vLLM locks it; Windows has none

    try:
        with Path(f"{path}.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, BlockingIOError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    Path(f"{path}.lock").unlink(missing_ok=True)

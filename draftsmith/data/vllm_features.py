"""Hidden states from a running vLLM server, for `data.features=vllm`. None of the target's layers is loaded here."""

import asyncio
import json
import shlex
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from draftsmith.data.config import ServerConfig
from draftsmith.data.connection import Connection
from draftsmith.data.document import Document
from draftsmith.errors import UserError
from draftsmith.http_client import RequestFailure
from draftsmith.target.info import FinalLayers
from draftsmith.target.signals import teacher_of, with_untaught_start
from draftsmith.target.spec import TargetSpec
from draftsmith.terminal import log
from draftsmith.transfers import pinned_for, to_device

PROBE_TEXT = "The old ferry crossed the river twice a day, once in the morning and once again before the sun went down."
#: The server rounds differently, so its choice need only be among this many of ours.
PROBE_CANDIDATES = 3
PROBE_LENGTHS = (5, 9, 13)

#: A text's states `[tokens, layers, width]`, the last before the final norm, and its next token.
States = tuple[Tensor, int]


def _server_layers(spec: TargetSpec, layers: tuple[int, ...]) -> list[int]:
    """The server's last layer comes before the final norm, so it gives the states on both sides of that."""
    return [layer for layer in layers if layer != spec.pre_norm_tap]


def serve_command(spec: TargetSpec, layers: tuple[int, ...]) -> str:
    drafter = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": _server_layers(spec, layers)}},
    }
    connector = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": "SHARED_FOLDER"},
    }
    model = "MERGED_MODEL" if spec.adapter else spec.model
    flags = ["--speculative-config", json.dumps(drafter), "--kv-transfer-config", json.dumps(connector)]
    return shlex.join(["vllm", "serve", model, *flags])


class VllmExtractor:
    """Gives documents their signals. The teacher is computed here, from the last state."""

    def __init__(self, server: ServerConfig, final: FinalLayers, layers: tuple[int, ...], top_k: int) -> None:
        self.server = server
        self.final = final
        self.spec = final.info.spec
        self.layers = layers
        self.top_k = top_k

    @torch.no_grad()
    def check(self) -> None:
        """Refuse a server whose last states do not lead to the tokens that it chooses itself."""
        tokens = self.final.info.chat.encode(PROBE_TEXT)
        for hidden, next_token in self._fetch([tokens[:length] for length in PROBE_LENGTHS]):
            logits = self.final.logits(self.final.normed(hidden[-1:, -1].to(self.final.device)))
            if next_token not in logits[0].topk(PROBE_CANDIDATES).indices.tolist():
                raise self._wrong_server("gives states that are not those of this model's last layer")

    @torch.no_grad()
    def extract(self, documents: list[Document]) -> list[Document]:
        """A document whose states are not finite is left out, with a warning."""
        extracted = []
        for document, (hidden, _) in zip(documents, self._fetch([one.tokens[:-1] for one in documents]), strict=True):
            if not hidden.isfinite().all():
                log.warning("The server's states for row %d are not finite, so this step lacks it.", document.row)
                continue
            states = to_device(pinned_for(hidden, self.final.device), self.final.device)
            normed = self.final.normed(states[:, -1])
            first_taught = document.loss_mask.index(True, 1) - 1
            teacher = teacher_of(self.final.logits(normed[first_taught:]), self.top_k)
            parts = [states[:, :-1], normed[:, None]]
            if self.spec.pre_norm_tap in self.layers:
                parts.append(states[:, -1:])
            features = torch.cat([part.bfloat16() for part in parts], dim=1)
            extracted.append(replace(document, signals=with_untaught_start(features, *teacher)))
        if not extracted:
            raise UserError("All of the server's states for a batch are not finite. Serve the model in bfloat16.")
        return extracted

    def _fetch(self, texts: list[list[int]]) -> list[States]:
        with closing(Connection(self.server)) as connection:
            room = asyncio.Semaphore(self.server.concurrency)
            requests = [connection.submit(self._fetch_one(connection, room, tokens)) for tokens in texts]
            return [request.result() for request in requests]

    async def _fetch_one(self, connection: Connection, room: asyncio.Semaphore, tokens: list[int]) -> States:
        request = {
            "model": self.server.model or self.spec.model,
            "prompt": tokens,
            "max_tokens": 1,
            "temperature": 0,
            "repetition_penalty": 1.0,
            "return_token_ids": True,
        }
        try:
            async with room:
                completion = await connection.complete(request, with_states=True)
        except RequestFailure as failure:
            raise UserError(
                f"The server at {connection.address} gave no hidden states ({failure}). Check that it runs, and that "
                "its --max-model-len is above data.max_length. The same command goes on from the last checkpoint."
            ) from None
        match completion:
            case {"choices": [{"token_ids": [int(next_token)]}]}, {"token_ids": ids, "hidden_states": hidden}:
                layer_count = len(_server_layers(self.spec, self.layers))
                if ids.tolist() != tokens:
                    raise self._wrong_server("wrote states for other tokens than it was sent")
                if hidden.shape != (len(tokens), layer_count, self.spec.hidden_size):
                    wanted = f"{layer_count} layers of width {self.spec.hidden_size}"
                    raise self._wrong_server(f"gives states shaped {list(hidden.shape)}, and the head needs {wanted}")
                return hidden, next_token
        raise self._wrong_server("was not started to give hidden states")

    def _wrong_server(self, problem: str) -> UserError:
        return UserError(
            f"The server in data.server.url {problem}. Start it with: {serve_command(self.spec, self.layers)}"
        )

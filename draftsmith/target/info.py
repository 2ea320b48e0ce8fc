"""A target without its decoder layers: its shapes, its tokens, the matrices that heads share, and its final norm."""

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import SharedEmbeddings, final_norm, fingerprint
from draftsmith.target.weights import load_modules


class TargetInfo:
    """A target apart from its layers. Without `model`, its two matrices are read from the files on first use."""

    def __init__(self, source: ModelSource, fingerprint: str = "", model: PreTrainedModel | None = None) -> None:
        self.source = source
        self.chat = source.chat
        self.spec = replace(source.spec, fingerprint=fingerprint)
        self.device: torch.device = source.device if model is None else model.device
        self.dtype: torch.dtype = source.dtype if model is None else model.dtype
        #: The model for its `generation_config`, and for what `generate` builds from that. It may lack its weights.
        self.generation_model = source.build_skeleton() if model is None else model
        self._given_model = model

    @staticmethod
    def read(source: ModelSource) -> "TargetInfo":
        """No weights are read until a matrix is asked for, and then only the embedding and the output matrix.

        A fingerprint needs every layer, so `spec.fingerprint` is empty unless the model is in memory.
        """
        if not source.in_memory:
            return TargetInfo(source)
        model = source.load_model()
        return TargetInfo(source, fingerprint(model), model)

    @property
    def architecture(self) -> str:
        """The name of the model's class, such as `LlamaForCausalLM`."""
        return type(self.generation_model).__name__

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens that end an answer: those of the generation config, and the template's end of turn."""
        eos = self.generation_model.generation_config.eos_token_id
        return self.chat.with_end_of_turn({eos} if isinstance(eos, int) else set(eos or []))

    @functools.cached_property
    def frozen(self) -> SharedEmbeddings:
        """The matrices that heads borrow, on `device`. The embedding is scaled as the first layer sees it."""
        embedding, output = self._embedding_layers
        table = embedding.weight
        if type(embedding) is not nn.Embedding:
            # Calling the module applies any scaling, as Gemma's does.
            with torch.no_grad():
                table = embedding(torch.arange(self.spec.vocab_size, device=table.device))
        return SharedEmbeddings(table.detach().to(self.device), output.weight.detach().to(self.device))

    @property
    def raw_embedding(self) -> Tensor:
        """The input embedding's weight `[vocabulary, width]` as it is stored, before any scaling."""
        return self._embedding_layers[0].weight.detach()

    @functools.cached_property
    def _embedding_layers(self) -> tuple[nn.Embedding, nn.Linear]:
        model = self.source.build_skeleton() if self._given_model is None else self._given_model
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        if self._given_model is None:
            load_modules(self.source, model, layers)
        return layers


class FinalLayers:
    """The final norm and the output matrix, read from the model's files. No other layer is."""

    def __init__(self, source: ModelSource) -> None:
        if source.in_memory or source.gguf:
            raise UserError("data.features=vllm needs target.name to be the hub id or folder that the server has.")
        self.info = TargetInfo.read(source)
        self.device = source.device
        self.config = source.config.get_text_config(decoder=True)

        skeleton = source.build_skeleton()
        norm = final_norm(skeleton)
        load_modules(source, skeleton, [norm])
        self.norm = norm.float()

    def normed(self, states: Tensor) -> Tensor:
        """From the last layer's output `[rows, width]` to the last entry of transformers' `hidden_states`."""
        return self.norm(states.float())

    def logits(self, normed: Tensor) -> Tensor:
        matrix = self.info.frozen.unembedding
        logits = F.linear(normed.to(matrix.dtype), matrix)
        # Cohere multiplies, Granite divides, and Gemma caps.
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

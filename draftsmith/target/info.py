"""What is known of a target without running it: its shapes, its tokens and the matrices that heads share."""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from draftsmith.target.chat import Chat
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import SharedEmbeddings, TargetSpec, fingerprint
from draftsmith.target.stored import build_skeleton, read_embedding_layers


class TargetInfo:
    """A target apart from its layers. `read` makes one without loading them, and a `Target` is one too."""

    def __init__(self, model: PreTrainedModel, chat: Chat, spec: TargetSpec) -> None:
        self._model = model
        self.chat = chat
        self.spec = spec
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype

    @staticmethod
    def read(source: ModelSource) -> "TargetInfo":
        """No weights are read until a matrix is asked for, and then only the embedding and the output matrix.

        A fingerprint needs every layer, so `spec.fingerprint` is empty unless the model is in memory.
        """
        if not source.in_memory:
            return StoredTargetInfo(source, build_skeleton(source))
        model = source.load_model()
        return TargetInfo(model, source.chat, replace(source.spec, fingerprint=fingerprint(model)))

    @property
    def architecture(self) -> str:
        """The name of the model's class, such as `LlamaForCausalLM`."""
        return type(self._model).__name__

    @property
    def generation_model(self) -> PreTrainedModel:
        """The model for its `generation_config`, and for what `generate` builds from that. It may lack its weights."""
        return self._model

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens that end an answer: those of the generation config, and the template's end of turn."""
        eos = self._model.generation_config.eos_token_id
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
        embedding, _ = self._embedding_layers
        return embedding.weight.detach()

    @functools.cached_property
    def _embedding_layers(self) -> tuple[nn.Embedding, nn.Linear]:
        return self._model.get_input_embeddings(), self._model.get_output_embeddings()


class StoredTargetInfo(TargetInfo):
    """Its model is a skeleton, and the two embedding layers are read from the files on first use."""

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel) -> None:
        TargetInfo.__init__(self, skeleton, source.chat, source.spec)
        self.device = source.device
        self.dtype = source.dtype
        self._source = source

    @functools.cached_property
    def _embedding_layers(self) -> tuple[nn.Embedding, nn.Linear]:
        return read_embedding_layers(self._source)

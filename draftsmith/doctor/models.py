"""Models and tokenizers made up on the spot, so that nothing is downloaded."""

from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, PreTrainedTokenizerFast

from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import fast_bfloat16
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
START = 256
STOP = 257


class Shape(NamedTuple):
    """A Llama's sizes."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    vocab_size: int


#: One for checks, and those of SmolLM2-135M and -360M, Llama 3.2 1B and Llama 3 8B.
SHAPES = {
    "tiny": Shape(256, 512, layers=4, heads=4, kv_heads=2, vocab_size=512),
    "135m": Shape(576, 1536, layers=30, heads=9, kv_heads=3, vocab_size=49_152),
    "360m": Shape(960, 2560, layers=32, heads=15, kv_heads=5, vocab_size=49_152),
    "1b": Shape(2048, 8192, layers=16, heads=32, kv_heads=8, vocab_size=128_256),
    "8b": Shape(4096, 14_336, layers=32, heads=32, kv_heads=8, vocab_size=128_256),
}


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each byte, and then `START` and `STOP`."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, bos_token="<s>", eos_token="</s>")


def usual_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if fast_bfloat16(device) else torch.float16


def random_model(
    shape: Shape, device: torch.device, dtype: torch.dtype, context: int = 4096, weight_size: float = 0.005
) -> PreTrainedModel:
    """Its weights are bfloat16 values in any `dtype`, as those of real checkpoints are."""
    config = LlamaConfig(
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocab_size,
        max_position_embeddings=context,
        initializer_range=weight_size,
        bos_token_id=START,
        eos_token_id=STOP,
        pad_token_id=STOP,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def as_target(model: PreTrainedModel, runtime: str = "auto", quantization: str = "none") -> Target:
    settings = TargetConfig(runtime=runtime, quantization=quantization)
    return Target.load(ModelSource.from_model(model, byte_tokenizer(), settings))

"""The cost of one verification pass beside the limit that memory bandwidth sets. It downloads nothing."""

import argparse
import statistics

import torch
from common import print_table
from transformers import AutoModelForCausalLM, LlamaConfig

from draftsmith.decode.pace import clock
from draftsmith.decode.tuning import hardware
from draftsmith.target.loading import choose_device, choose_dtype
from draftsmith.target.native.backend import NativeBackend
from draftsmith.target.session import TreeSession
from draftsmith.target.tuned import TunedBackend

# Width, MLP width, layers, heads, key heads and vocabulary.
SHAPES = {
    "135m": (576, 1536, 30, 9, 3, 49_152),
    "360m": (960, 2560, 32, 15, 5, 49_152),
    "8b": (4096, 14_336, 32, 32, 8, 128_256),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=SHAPES, default="8b")
parser.add_argument("--contexts", type=int, nargs="+", default=[256, 2048, 8000])
parser.add_argument("--nodes", type=int, nargs="+", default=[1, 4, 6, 8, 16, 32])
options = parser.parse_args()

names = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
config, device = LlamaConfig(**dict(zip(names, SHAPES[options.shape], strict=True))), choose_device("auto")
with device:
    model = (
        AutoModelForCausalLM.from_config(config, dtype=choose_dtype("auto", device, config))
        .eval()
        .requires_grad_(False)
    )
for parameter in model.parameters():
    parameter.copy_(parameter.bfloat16())  # as in real checkpoints


def median_ms(*actions) -> list[float]:
    samples = [[] for _ in actions]
    for _ in range(9):
        for action, times in zip(actions, samples, strict=True):
            start = clock(device)
            action()
            times.append(1000 * (clock(device) - start))
    return [statistics.median(times) for times in samples]


def verifier(session: TreeSession, nodes: int):
    return lambda: (session.verify([0] * nodes, list(range(-1, nodes - 1))), session.keep([]))


with torch.inference_mode():
    backend, block = NativeBackend.for_model(model) or TunedBackend(model), torch.ones(2**28, device=device)
    bandwidth = block.nbytes / median_ms(block.sum)[0]
    weights = 2 * sum(parameter.numel() for name, parameter in model.named_parameters() if "embed" not in name)
    print(
        f"{hardware(device)}; {backend.name}; {bandwidth / 1e6:.0f} GB/s, "
        f"so 16-bit weights take {weights / bandwidth:.1f} ms"
    )
    session, rows = TreeSession(backend, ()), []
    for context in sorted(options.contexts):
        session.prefill(torch.randint(config.vocab_size, (context - len(session.tokens),)).tolist())
        rows.append(
            [context, *(f"{ms:.1f}" for ms in median_ms(*(verifier(session, nodes) for nodes in options.nodes)))]
        )
print_table(["Context", *(f"{nodes} nodes, ms" for nodes in options.nodes)], rows)

"""Check an EAGLE-3 head's logits against the model classes of speculators and SpecForge, in both directions.

Run it in an environment that has those two packages as well as draftsmith, with TORCHDYNAMO_DISABLE=1.
HEAD is our folder; the others are its exports with export.format=speculators and export.format=sglang.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3, prepare_decoder_attention_mask
from speculators.models.eagle3 import Eagle3DraftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from draftsmith.heads.context import PackedContext
from draftsmith.heads.folder import load_head
from draftsmith.target.spec import SharedEmbeddings

TEXT = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in his book."
STEPS, TOLERANCE = 3, 1e-4
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("head", "speculators", "sglang"):
    parser.add_argument(name, type=Path)
options = parser.parse_args()

torch.set_grad_enabled(False)
spec = (source := load_head(options.head)).target
model = AutoModelForCausalLM.from_pretrained(spec.name, dtype=torch.float32)
frozen = SharedEmbeddings(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
tokens = AutoTokenizer.from_pretrained(spec.name)(TEXT, return_tensors="pt").input_ids
states, rows = model(tokens, output_hidden_states=True).hidden_states, tokens.shape[1] - STEPS
features, positions = torch.cat([states[tap][:, :rows] for tap in source.taps], dim=-1), torch.arange(rows)


def ours(head):
    head.attach(frozen)
    context, logits = PackedContext({}, positions, [rows], [rows]), []
    carry = (
        head.remember(torch.stack([states[tap][0, :rows] for tap in head.taps], 1), tokens[0, 1 : rows + 1], context),
    )
    for step in range(STEPS):
        state, carry = head.step(carry, tokens[0, 1 + step : rows + 1 + step], step, context)
        logits.append(head.logits(state, step))
    return torch.stack(logits)


def speculators_logits(peer):
    logits = []
    hook = peer.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0, :rows]))
    # It shifts the tokens itself at each step, so it is given all of them.
    padded = torch.cat([states[tap][:, :-1] for tap in source.taps], dim=-1)
    peer(padded, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=STEPS)
    hook.remove()
    return torch.stack(logits)


def specforge_logits(peer):
    state, cache, logits = peer.project_hidden_states(features), [[], []], []
    mask = prepare_decoder_attention_mask(torch.ones(1, rows, dtype=torch.bool), (1, rows), state, 0)
    for step in range(STEPS):
        embedded = frozen.embedding[tokens[:, 1 + step : rows + 1 + step]]
        state = peer.backbone(embedded, state, cache, mask, positions[None])
        logits.append(peer.compute_logits(state)[0])
    return torch.stack(logits)


def open_speculators():
    config = Eagle3DraftModel.config_class.from_pretrained(options.speculators)
    config.transformer_layer_config._attn_implementation = "eager"
    return Eagle3DraftModel.from_pretrained(options.speculators, config=config, dtype=torch.float32)


def open_specforge():
    peer = LlamaForCausalLMEagle3(LlamaConfig.from_pretrained(options.sglang))
    peer.load_state_dict(load_file(options.sglang / "model.safetensors") | {"embed_tokens.weight": frozen.embedding})
    return peer


peers = {
    "speculators": (open_speculators(), speculators_logits),
    "SpecForge": (open_specforge(), specforge_logits),
}
errors = {}
for name, (peer, logits_of) in peers.items():
    errors[f"exported to {name}"] = (logits_of(peer.eval()) - ours(source)).abs().max()
    # Changed weights, saved by the peer itself, make the way back a test of its own.
    for key, parameter in peer.named_parameters():
        if "embed" not in key:
            parameter.mul_(1 + 0.05 * torch.randn_like(parameter))
    with tempfile.TemporaryDirectory() as scratch:
        peer.save_pretrained(scratch)
        errors[f"imported from {name}"] = (logits_of(peer) - ours(load_head(scratch, spec))).abs().max()
for direction, error in errors.items():
    print(f"{direction}: logits differ by at most {error:.1e}")
sys.exit(0 if all(error <= TOLERANCE for error in errors.values()) else 1)

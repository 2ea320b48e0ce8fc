"""Training tokens/s against the EAGLE-3 model of speculators in a plain loop, at equal shapes and precision.

Needs `pip install speculators==0.9.0`, best in an environment of its own. The trainers take turns on the same batches.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from common import print_table
from draftsmith.train.examples import Examples
from draftsmith.train.sizing import sized_options, sized_training
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers import LlamaConfig

from draftsmith.data.store import Store
from draftsmith.decode.pacing import clock
from draftsmith.heads.adapters.mappings import layer_config
from draftsmith.heads.folder import build_head
from draftsmith.train.batches import global_batches
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.config import TrackConfig, TrainConfig
from draftsmith.train.trainer import Plan, Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", type=Path, help="a data folder with stored features")
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument("--device", type=torch.device, default="cpu")
parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
options = parser.parse_args()

store, device = Store(options.store), options.device
examples = Examples(store, (), None, device)
defaults = TrainConfig(optimizer="adamw", precision=options.precision, freeze_output=True, fitted_start=False)
defaults = sized_training(defaults, device, store.spec)
auto = {"_target_": "draftsmith.heads.eagle3.Eagle3", "vocab_size": "auto", "shape": "auto"}
head_options = sized_options(auto, store.spec, None, defaults)


def ours(**changes) -> Trainer:
    folder = Path(tempfile.mkdtemp())
    plan = Plan(replace(defaults, **changes), TrackConfig(), folder, 0, None, Checkpoints(folder, {}))
    return Trainer(build_head(store.spec, head_options), examples, plan, device)


def theirs(like: Trainer):
    head = like.head
    layer = LlamaConfig(**layer_config(head.shape, len(head.layers), head.target, "llama"))
    # Flex attention has no backward pass on a CPU.
    layer._attn_implementation = "simple_flex_attention" if device.type == "cuda" else "sdpa"
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=len(head.vocabulary))
    model = Eagle3DraftModel(config).to(device)
    model.embed_tokens.weight.data.copy_(examples.frozen.embedding)
    for output in (model.lm_head, model.verifier_lm_head):
        output.requires_grad_(False).weight.copy_(head.lm_head.weight)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sum(map(torch.numel, trained)) == sum(p.numel() for p in head.parameters() if p.requires_grad)
    optimizer = torch.optim.AdamW(trained, defaults.lr, fused=True)
    losses = resolve_loss_config("kl_div", "fused" if device.type == "cuda" else "eager")

    def step(entries) -> None:
        documents = [examples.load(entry) for entry in entries]
        batch = like.packer.pack(documents)
        written = torch.tensor([flag for document in documents for flag in document.loss_mask[1:]], device=device)
        inputs = {
            "hidden_states": batch.features.flatten(1),
            "input_ids": batch.roots,
            "document_ids": torch.repeat_interleave(torch.tensor(batch.lengths, device=device)),
            "loss_mask": written,
            "position_ids": batch.positions + 1,
            "verifier_last_hidden_states": batch.final.float().roll(-1, 0),
        }
        with torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bfloat16"):
            inputs = {name: tensor[None] for name, tensor in inputs.items()}
            _, loss, _ = model(**inputs, ttt_steps=head.trained_depth, loss_config=losses)
        assert loss.isfinite()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


steps = {
    "speculators": theirs(default := ours()),
    "ours, every depth of every draft, whole softmax": ours(depth_keep=1.0, softmax_size=10**6)._step,
    "ours, every depth of every draft": ours(depth_keep=1.0)._step,
    "ours": default._step,
}
seconds, tokens, batches = dict.fromkeys(steps, 0.0), 0, global_batches(examples.training, defaults.batch_tokens, 0, 0)
for number in range(options.rounds + 1):
    entries = next(batches)
    for name, step in steps.items():
        start = clock(device)
        step(entries)
        seconds[name] += (clock(device) - start) * bool(number)  # the first round warms up
    tokens += sum(entry.supervised_tokens for entry in entries) * bool(number)
print_table(
    ["Trainer", "Supervised tokens/s", "Over speculators"],
    [[name, round(tokens / spent), seconds["speculators"] / spent] for name, spent in seconds.items()],
)

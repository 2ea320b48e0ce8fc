"""Training tokens/s against the EAGLE-3 model of speculators in a plain loop, at equal shapes and precision.

Needs `pip install speculators==0.9.0`, best in an environment of its own. The trainers take turns on the same batches.
"""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from common import print_table
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers import LlamaConfig

from draftsmith.data.features import StoredFeatures
from draftsmith.data.store import Entry, Store
from draftsmith.decode.costs import clock
from draftsmith.heads.adapters.mappings import layer_config
from draftsmith.train.batches import global_batches
from draftsmith.train.config import ResolvedTrainConfig, TrainConfig
from draftsmith.train.dataset import TrainingData
from draftsmith.train.learner import Learner
from draftsmith.train.resolve import resolve_training
from draftsmith.train.start import initialise_from_data, new_head

HEAD = {"_target_": "draftsmith.heads.eagle3.Eagle3", "vocab_size": "auto", "shape": "auto"}
Step = Callable[[list[Entry]], None]


def our_learner(data: TrainingData, config: ResolvedTrainConfig) -> Learner:
    head = new_head(HEAD, data.store.spec, config, supervised_tokens=None).to(data.device)
    head.attach(data.frozen)
    initialise_from_data(head, data, fitted_start=False)
    learner = Learner(head, config, data.tap_columns(head.taps))
    if learner.can_sample_softmax:
        learner.sample_softmax(data.ranked_tokens)
    return learner


def our_step(data: TrainingData, config: ResolvedTrainConfig) -> Step:
    learner = our_learner(data, config)
    numbers = itertools.count()

    def step(entries: list[Entry]) -> None:
        stats = [data.store.token_stats(entry) for entry in entries] if learner.can_sample_softmax else []
        learner.step(data.features.fetch(entries), next(numbers), config.lr, stats)

    return step


def their_step(data: TrainingData, config: ResolvedTrainConfig) -> Step:
    """speculators' model, with the shapes and the frozen matrices of ours."""
    like = our_learner(data, config)
    head = like.head
    device = data.device
    on_gpu = device.type == "cuda"
    layer = LlamaConfig(**layer_config(head.shape, len(head.layers), head.target, "llama"))
    # Flex attention has no backward pass on a CPU.
    layer._attn_implementation = "simple_flex_attention" if on_gpu else "sdpa"
    model_config = Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=len(head.vocabulary))
    model = Eagle3DraftModel(model_config).to(device)
    model.embed_tokens.weight.data.copy_(data.frozen.embedding)
    for output in (model.lm_head, model.verifier_lm_head):
        output.requires_grad_(False).weight.copy_(head.lm_head.weight)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sum(map(torch.numel, trained)) == sum(p.numel() for p in head.parameters() if p.requires_grad)
    optimizer = torch.optim.AdamW(trained, config.lr, fused=True)
    losses = resolve_loss_config("kl_div", "fused" if on_gpu else "eager")

    def step(entries: list[Entry]) -> None:
        documents = data.features.fetch(entries)
        batch = like.packer.pack(documents)
        loss_mask = [bit for document in documents for bit in document.loss_mask[1:]]
        inputs = {
            "hidden_states": batch.features.flatten(1),
            "input_ids": batch.roots,
            "document_ids": torch.repeat_interleave(torch.tensor(batch.lengths, device=device)),
            "loss_mask": torch.tensor(loss_mask, device=device),
            "position_ids": batch.positions + 1,
            "verifier_last_hidden_states": batch.final.float().roll(-1, 0),
        }
        batch_of_one = {name: tensor[None] for name, tensor in inputs.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=config.precision == "bfloat16"):
            _, loss, _ = model(**batch_of_one, ttt_steps=head.trained_depth, loss_config=losses)
        assert loss.isfinite()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path, help="a data folder with stored features")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()

    store = Store(options.store)
    data = TrainingData(store, StoredFeatures(store), options.device)
    asked = TrainConfig(optimizer="adamw", precision=options.precision, freeze_output=True, fitted_start=False)
    config = resolve_training(asked, options.device, store.spec)
    every_depth = replace(config, depth_keep=1.0)
    steps = {
        "speculators": their_step(data, config),
        "ours, every depth of every draft, whole softmax": our_step(data, replace(every_depth, softmax_size=10**6)),
        "ours, every depth of every draft": our_step(data, every_depth),
        "ours": our_step(data, config),
    }

    batches = global_batches(data.training, config.batch_tokens, seed=0, start=0)
    warm_up = next(batches)
    for step in steps.values():
        step(warm_up)
    seconds = dict.fromkeys(steps, 0.0)
    tokens = 0
    for entries in itertools.islice(batches, options.rounds):
        tokens += sum(entry.supervised_tokens for entry in entries)
        for name, step in steps.items():
            start = clock(options.device)
            step(entries)
            seconds[name] += clock(options.device) - start
    rows = [[name, round(tokens / spent), seconds["speculators"] / spent] for name, spent in seconds.items()]
    print_table(["Trainer", "Supervised tokens/s", "Over speculators"], rows)


if __name__ == "__main__":
    main()

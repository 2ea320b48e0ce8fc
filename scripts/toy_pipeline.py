"""Data, training, evaluation and export, on a small model that first learns generated text. It downloads nothing.

A random model's tokens cannot be drafted. This one's can, so a head that learns nothing here shows a fault.
"""

import random
import sys
import tempfile
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from draftsmith import Run
from draftsmith.doctor.models import STOP, Shape, byte_tokenizer, random_model
from draftsmith.target.devices import choose_device

SHAPE = Shape(128, 256, layers=4, heads=4, kv_heads=2, vocab_size=512)
STEPS = 120
BATCH = 8
LEARNING_RATE = 3e-3
LEAST_ACCEPTANCE = 2.0
ANIMALS = ("fox", "heron", "otter", "badger", "wren", "toad", "hare", "moth")
PLACES = ("river", "meadow", "forest", "harbour", "valley", "orchard")
TIMES = ("dawn", "noon", "dusk", "night")


def conversation(rng: random.Random) -> list[dict[str, str]]:
    animal, place, time = (rng.choice(words) for words in (ANIMALS, PLACES, TIMES))
    question = f"{rng.randrange(1000)}: {animal}, {place}, {time}?"
    answer = f"At {time} the {animal} leaves the {place} and looks for food."
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def taught_model(tokenizer: PreTrainedTokenizerFast, rng: random.Random) -> PreTrainedModel:
    model = random_model(SHAPE, choose_device("auto"), torch.float32, weight_size=0.02).requires_grad_().train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEPS)
    for _ in range(STEPS):
        texts = [tokenizer.apply_chat_template(conversation(rng), tokenize=False) for _ in range(BATCH)]
        rows = [torch.tensor(tokenizer.encode(text)) for text in texts]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=STOP).to(model.device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"The model has learnt its text to a loss of {loss.item():.2f}.", flush=True)
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = byte_tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        taught_model(tokenizer, rng).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        settings = {
            "data.max_new_tokens": 64,
            "train": {"max_steps": 60, "batch_tokens": 512, "evaluations": 1},
            "eval": {"max_new_tokens": 64, "drafters": ["head"]},
            "tree.nodes": 8,
        }
        run = Run(Path(scratch, "run"), folder, settings=settings)
        prompts = list(dict.fromkeys(conversation(rng)[0]["content"] for _ in range(136)))
        run.make_data(prompts[8:])
        run.train()
        results = run.evaluate(prompts[:8])
        run.export("vllm")

    (entry,) = (entry for entry in results.results if entry.drafter)
    environment = results.environment
    print(f"{environment.hardware}, {environment.dtype}, runtime: {environment.runtime}.")
    print(f"Acceptance length {entry.acceptance_length:.2f} at 8 nodes, and {entry.speedup:.2f}x plain decoding.")
    print(f"{entry.identical_outputs} of {entry.prompts} outputs equal plain decoding's.")
    if any(not difference.near_tie for difference in entry.differences):
        sys.exit("An output differs by more than a near-tie.")
    if entry.acceptance_length < LEAST_ACCEPTANCE:
        sys.exit(f"The head has not learnt: acceptance should be above {LEAST_ACCEPTANCE}.")


if __name__ == "__main__":
    main()

"""Time and peak memory of data and training on a narrow random model: for ten times the rows, and for one huge row."""

import json
import random
import tempfile
from pathlib import Path

from common import SMALL, draftsmith, print_table
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

WORDS = ["river", "stone", "cloud", "paper", "green", "seven", "under", "light"]


def measure(folder: Path, vocabulary: int, rows: int, length: int, *words: str) -> tuple[float, float]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, max_position_embeddings=4096, **sizes)).save_pretrained(
        folder / "model"
    )
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder / "model")
    rng = random.Random(0)
    lines = (json.dumps({"prompt": "Go on.", "answer": " ".join(rng.choices(WORDS, k=length))}) for _ in range(rows))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    data = [f"data.path={folder / 'rows.jsonl'}", "data.regenerate=false", f"data.rows={rows}", "data.max_length=4096"]
    return draftsmith("train", f"target.name={folder / 'model'}", f"output_dir={folder}", *data, *words)


huge = ["head.steps=7", "head.vocab_size=null", "train.depth_keep=1", "train.max_steps=1"]
cases = {
    "100 rows, one epoch": (49_152, 100, 48, "train.max_epochs=1"),
    "1,000 rows, one epoch": (49_152, 1000, 48, "train.max_epochs=1"),
    "vocabulary 150,000, one row of 4,096 tokens, 7 steps": (150_000, 1, 4200, *huge),
}
with tempfile.TemporaryDirectory() as scratch:
    results = [[name, *measure(Path(scratch, str(index)), *case)] for index, (name, case) in enumerate(cases.items())]
print_table(["Case", "Seconds", "Peak GB"], results)

"""A random Qwen3.5 of 0.5B parameters: training data against an earlier checkout, and trees against chains.

git worktree add ../released 910e6d2
python scripts/hybrid_speed.py ../released
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from common import SMALL, VALIDATION_PROMPTS, in_checkout, print_table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from draftsmith.data.store import Store
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target

#: Qwen3.5-0.8B's layers, with SmolLM2's vocabulary.
SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 49152}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True}
SHAPE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "eos_token_id": 2}
PARENTS = {"One token": [-1], "A chain of 8": list(range(-1, 7)), "A tree of 8": [-1, 0, 0, 0, 1, 1, 2, 4]}
CONTEXT = 256
REPEATS = 12
ANSWER_TOKENS = 32


def data_rate(checkout: Path, model: Path, rows: int) -> float:
    """Supervised tokens a second. Both checkouts answer the same prompts to the end, so no deadline favours one."""
    with tempfile.TemporaryDirectory() as folder:
        work = [f"data.path={VALIDATION_PROMPTS}", f"data.rows={rows}", f"data.max_new_tokens={ANSWER_TOKENS}"]
        in_checkout(checkout, "-m", "draftsmith", "data", f"target.name={model}", *work, f"output_dir={folder}")
        store = Store(Path(folder, "data"))
        return store.counts()["supervised_tokens"] / store.seconds


@torch.inference_mode()
def pass_costs(model: Path, runtime: str) -> list[object]:
    target = Target.load(ModelSource.find(TargetConfig(str(model), device="cpu", runtime=runtime)))
    session = target.session()
    session.prefill(torch.randint(20_000, (CONTEXT,)).tolist())
    seconds = defaultdict(list)
    for _ in range(REPEATS):
        for name, parents in PARENTS.items():
            start = time.perf_counter()
            session.verify(torch.randint(20_000, (len(parents),)).tolist(), parents)
            session.keep([0])
            seconds[name].append(time.perf_counter() - start)
    one, chain, tree = (1000 * statistics.median(times) for times in seconds.values())
    return [target.runtime, one, chain, tree, tree / chain]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rows", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch)
        config = AutoConfig.for_model("qwen3_5_text", **SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(model)
        costs = [pass_costs(model, runtime) for runtime in ("auto", "eager")]
        print_table(["Runtime", *(f"{name}, ms" for name in PARENTS), "Tree over chain"], costs)
        theirs, ours = (data_rate(one, model, options.rows) for one in (options.checkout, Path(__file__).parents[1]))
        print_table(["Their supervised tokens/s", "Ours", "Ratio"], [[theirs, ours, ours / theirs]])

"""Check that an engine drafts the same tokens with an export as draftsmith does with its source.

llama.cpp:  check_export.py HEAD EXPORT --llama-cpp build/bin/llama-speculative-simple --target-gguf TARGET.gguf
vLLM:       check_export.py HEAD EXPORT --vllm <the python of an environment with vLLM>
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from engines import llama_cpp

from draftsmith.decode.config import TreeConfig
from draftsmith.decode.drafters.head_runtime import HeadRuntime
from draftsmith.decode.engine import DrafterSpec, DrafterWeights, Engine
from draftsmith.decode.grow import grow
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.questions import read_questions
from draftsmith.export.portability import method_of
from draftsmith.heads.folder import load_head
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("head", type=Path)
parser.add_argument("export", type=Path)
engines = parser.add_mutually_exclusive_group(required=True)
engines.add_argument("--llama-cpp", type=Path)
engines.add_argument("--vllm", type=Path)
parser.add_argument("--target-gguf", type=Path)
parser.add_argument("--prompts", help="any file that eval reads; the bundled prompts by default")
parser.add_argument("--limit", type=int, default=20)
parser.add_argument("--new-tokens", type=int, default=64)
options = parser.parse_args()
if options.llama_cpp and not options.target_gguf:
    parser.error("--llama-cpp needs --target-gguf")

head = load_head(options.head)
target = Target.load(ModelSource.find(TargetConfig(head.target.name, dtype="float32")))
method = method_of(head)
count = min(3, head.depth) if method in ("eagle", "eagle3") else head.depth
questions = read_questions(EvalConfig(options.prompts, limit=options.limit), target.chat, target.spec)
prompts = [target.chat.prompt_tokens(question.messages) for question in questions]


def run_vllm() -> list[dict]:
    job = {"model": head.target.name, "export": str(options.export.resolve()), "method": method, "count": count}
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "job.json")).write_text(
            json.dumps(job | {"prompts": prompts, "new_tokens": options.new_tokens})
        )
        quiet = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        subprocess.run(
            [options.vllm, Path(__file__).parent / "engines/vllm_drafts.py", path], env=os.environ | quiet, check=True
        )
        return json.loads(path.read_text())


def run_llama_cpp(prompt: list[int]) -> dict:
    draft = llama_cpp.head_options(options.export / "head.gguf", method, count)
    text = target.chat.decode(prompt, special=True)
    return llama_cpp.trace(
        llama_cpp.run(options.llama_cpp, options.target_gguf, text, options.new_tokens, [*draft, "-v"]), prompt
    )


# A trace is the engine's whole sequence, and its drafts by the length of the sequence when it made them.
traces = run_vllm() if options.vllm else [run_llama_cpp(prompt) for prompt in prompts]
exact, agreed, their_rounds, our_rounds = HeadRuntime(head, target.frozen, exact=True), [], [], []
chain = Engine(DrafterWeights(target, DrafterSpec(head)), TreeConfig(count + 1, "chain"))
with torch.inference_mode():
    for prompt, trace in zip(prompts, traces, strict=True):
        drafter, tokens, read = exact.drafter(), trace["tokens"], 0
        features = target.session(drafter.taps).prefill(tokens).features
        # Near the end an engine shortens the draft, which changes what a block head predicts.
        whole = [(length, theirs) for length, theirs in trace["drafts"] if len(theirs) == count]
        for length, theirs in whole:
            drafter.observe(tokens[:length], features[read : length - 1])
            ours, read = grow(tokens[length - 1], [drafter], count + 1, count, branches=1)[1:], length - 1
            agreed += [node.token == token for node, token in zip(ours, theirs, strict=True)]
        starts = [length for length, _ in trace["drafts"] if length > len(prompt)] + [len(tokens)]
        their_rounds += torch.tensor(starts).diff().tolist()
        our_rounds += [len(one.tokens) for one in chain.rounds(prompt, options.new_tokens, 0, None, None, None)][1:]
share, theirs, ours = (sum(values) / len(values) for values in (agreed, their_rounds, our_rounds))
print(
    f"{sum(agreed)} of {len(agreed)} drafted tokens are ours ({share:.1%}). "
    f"Acceptance length {theirs:.3f} there, {ours:.3f} here."
)
sys.exit(0 if share >= 0.95 and abs(theirs / ours - 1) <= 0.05 else 1)

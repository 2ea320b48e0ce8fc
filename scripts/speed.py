"""Race draftsmith against its own plain decoding, transformers and llama.cpp, interleaved on the standard slice.

Only decoding is timed, not reading the prompt. Finished questions are kept, so the same command resumes.
"""

import argparse
import functools
from dataclasses import replace
from pathlib import Path

import torch
from common import draftsmith, print_table, standard_slice
from engines import llama_cpp
from lockstep import in_lockstep, primed
from scipy import stats

from draftsmith.cli.config import load_config
from draftsmith.cli.decoding import open_drafts
from draftsmith.cli.workspace import Workspace, chosen_head
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.engine import DrafterSpec, DrafterWeights, Engine
from draftsmith.decode.loop import Generation
from draftsmith.decode.tuning import hardware
from draftsmith.eval.contenders import Transformers
from draftsmith.eval.questions import prompt_tokens, read_questions
from draftsmith.eval.tuner import tune, tuning_documents
from draftsmith.files import append_line, digest, read_lines
from draftsmith.heads.folder import build_head

AUTO, PLAIN, UNTRAINED = "auto", "plain", "untrained head, auto"
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
parser.add_argument("run", type=Path, help="an output_dir with a head")
parser.add_argument("settings", nargs="*", help="such as eval.stride=40, for a part of the slice")
parser.add_argument("--nodes", type=int, nargs="+", default=[2, 3, 4, 6, 8, 12, 16], help="fixed sizes to sweep")
parser.add_argument("--llama-cpp", type=Path, help="a native build of llama-speculative-simple")
parser.add_argument("--target-gguf", type=Path, help="the target in bfloat16, as its checkpoint is")
parser.add_argument("--llama-modes", nargs="+", choices=llama_cpp.MODES, default=list(llama_cpp.MODES))
parser.add_argument("--llama-flash", choices=["on", "off"], default="on", help="use the faster on your machine")
options = parser.parse_args()

words = [f"output_dir={options.run}", "target.dtype=float32", *standard_slice(options.spec_bench), *options.settings]
request = load_config(words)
chosen_head(request)
config, space = request.config, Workspace(request.config)
target, folder = space.target, options.run / f"speed-{digest(vars(options))}"
trained = DrafterWeights(target, replace(open_drafts(space), tunings=[folder / "tuning.json"]))
torch.manual_seed(0)
untrained = DrafterWeights(target, DrafterSpec(build_head(target.spec, trained.drafts.head.options)))
untrained.drafts.head.vocabulary.copy_(trained.drafts.head.vocabulary)
if not (folder / "tuning.json").exists():
    tune(Engine(trained, TreeConfig(1)), tuning_documents(target, space.existing_store(), 0), folder / "tuning.json")


def ours(prompt: list[int]) -> dict:
    session = target.session(auto.idle[0][1].taps)
    with torch.inference_mode():
        features = session.prefill(prompt).features
    ready = {name: primed(engine, prompt, session.cache, features) for name, engine in engines.items()}
    streams = {name: one.rounds(prompt, config.eval.max_new_tokens, 0, None, None, None) for name, one in ready.items()}
    return {
        name: {
            "tokens": Generation("", passes).tokens,
            "lengths": [len(one.tokens) for one in passes[1:]],
            "seconds": sum(one.seconds for one in passes[1:]),
        }
        for name, passes in in_lockstep(streams).items()
    }


def in_transformers(name: str, arguments: dict, prompt: list[int]) -> dict:
    return {f"transformers {name}": Transformers(name, 0, config.eval, target, arguments).answer(prompt, 0)}


def in_llama_cpp(mode: str, prompt: list[int]) -> dict:
    words = [*llama_cpp.mode_options(mode, folder / "gguf/head.gguf"), "-fa", options.llama_flash]
    text = target.chat.decode(prompt, special=True)
    log = llama_cpp.run(options.llama_cpp, options.target_gguf, text, config.eval.max_new_tokens - 1, words)
    return {f"llama.cpp {mode}": llama_cpp.speed(log, prompt)}


auto = Engine(trained, TreeConfig())
engines = {AUTO: auto} | {f"{nodes} nodes": Engine(trained, TreeConfig(nodes)) for nodes in options.nodes}
engines |= {PLAIN: Engine(trained, TreeConfig(1), []), UNTRAINED: Engine(untrained, TreeConfig())}
modes = {"generate": {}, "prompt lookup": {"prompt_lookup_num_tokens": 10}}
racers = [ours, *(functools.partial(in_transformers, *mode) for mode in modes.items())]
if options.llama_cpp:
    if not (folder / "gguf").exists():
        draftsmith("export", words[0], "export.format=gguf", "export.dtype=bfloat16", f"export.path={folder / 'gguf'}")
    racers += [functools.partial(in_llama_cpp, mode) for mode in options.llama_modes]

questions = read_questions(config.eval, target.chat, target.spec)
for number in range(len(read_lines(folder / "answers.jsonl")), len(questions)):
    prompt, shift = prompt_tokens(target.chat, questions[number], questions[number].messages), number % len(racers)
    # The order rotates, so that drift in the machine's speed favours nobody.
    answered = [pair for racer in racers[shift:] + racers[:shift] for pair in racer(prompt).items()]
    append_line(folder / "answers.jsonl", dict(answered))
    print(f"{number + 1} of {len(questions)} questions", flush=True)


def columns(name: str) -> list[list[float]]:
    """Tokens and seconds, for each question."""
    return [
        [one[name].get("decoded") or sum(one[name]["lengths"]) for one in answers],
        [one[name]["seconds"] for one in answers],
    ]


def lead(tokens, seconds, their_tokens, their_seconds, axis=-1):
    return tokens.sum(axis) * their_seconds.sum(axis) / (seconds.sum(axis) * their_tokens.sum(axis))


answers, rows = read_lines(folder / "answers.jsonl"), []
for name in answers[0]:
    (tokens, seconds), paired = columns(name), columns(AUTO) + columns(name)
    rounds = sum(one[name].get("rounds") or len(one[name]["lengths"]) for one in answers)
    low, high = stats.bootstrap(paired, lead, paired=True, method="percentile", rng=0).confidence_interval
    same = [one[name]["tokens"] == one["transformers generate"]["tokens"] for one in answers if "tokens" in one[name]]
    speed, auto_speed = sum(tokens) / sum(seconds), sum(paired[0]) / sum(paired[1])
    ratio = f"{auto_speed / speed:.2f}x ({low:.2f}-{high:.2f})" if name != AUTO else ""
    rows.append([name, sum(tokens) / rounds, f"{speed:.1f}", ratio, f"{sum(same)}/{len(same)}" if same else ""])
print(f"{target.spec.name}; {hardware(target.device)}; {target.runtime}; auto grows up to {auto.costs.nodes} nodes")
print_table(["Decoder", "Acceptance length", "Tokens/s", "Lead of `auto`", "Equal to `generate`"], rows)

"""Race draftsmith against its own plain decoding, transformers and llama.cpp, interleaved on the standard slice.

Only decoding is timed, not reading the prompt. Finished questions are kept, so the same command resumes.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import draftsmith, print_table, standard_slice
from engines import llama_cpp
from lockstep import in_lockstep
from scipy import stats

from draftsmith.conf.loader import load_settings
from draftsmith.conf.schema import Config
from draftsmith.conf.values import from_command_line
from draftsmith.data.store import Store
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.drafters.spec import DrafterSpec
from draftsmith.decode.drafters.weights import DrafterWeights
from draftsmith.decode.generation import Generation
from draftsmith.decode.params import SamplingParams
from draftsmith.decode.speculator import Speculator
from draftsmith.decode.tuning import hardware
from draftsmith.eval.contenders import PROMPT_LOOKUP_TOKENS, Transformers
from draftsmith.eval.questions import prompt_tokens, read_questions
from draftsmith.eval.tuner import tune, tuning_documents
from draftsmith.files import append_line, digest, read_lines
from draftsmith.heads.folder import build_head, find_head, head_target
from draftsmith.layout import RunFolder
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target

AUTO = "auto"
GENERATE = "transformers generate"
TRANSFORMERS_MODES = {GENERATE: {}, "transformers prompt lookup": {"prompt_lookup_num_tokens": PROMPT_LOOKUP_TOKENS}}

# One question's answers, by decoder. Each has `seconds`, and either `tokens` and the `lengths` of its rounds or,
# from llama.cpp, only the counts `decoded` and `rounds`.
Answers = dict[str, dict]
Racer = Callable[[list[int]], Answers]


def parse_arguments() -> argparse.Namespace:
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
    if options.llama_cpp and not options.target_gguf:
        parser.error("--llama-cpp needs --target-gguf")
    return options


def load_weights(config: Config, run: RunFolder) -> DrafterWeights:
    """The run's head and that head's target, unless the settings name others."""
    head_folder = find_head(config.drafter.head or run.head)
    settings = config.target
    made_for = head_target(head_folder)
    if settings.name is None and made_for:
        settings = replace(settings, name=made_for.model, adapter=settings.adapter or made_for.adapter)
    source = ModelSource.find(settings)
    drafters = DrafterSpec.open(replace(config.drafter, head=str(head_folder)), settings, source.spec, source.chat)
    return DrafterWeights(Target.load(source), drafters)


def tune_once(weights: DrafterWeights, store_folder: Path, path: Path) -> None:
    """The race keeps a tuning of its own, so that a resumed one grows the same trees."""
    weights.spec.tunings = [path]
    if not path.exists():
        store = Store(store_folder) if Store.exists(store_folder) else None
        documents = tuning_documents(weights.target, store, seed=0)
        tune(Speculator(weights, TreeConfig(nodes=1)), documents, path)


def untrained_like(weights: DrafterWeights) -> DrafterWeights:
    """A random head of the same shape, which shows what a useless drafter costs."""
    trained = weights.spec.head
    torch.manual_seed(0)
    head = build_head(weights.target.spec, trained.options)
    head.vocabulary.copy_(trained.vocabulary)
    return DrafterWeights(weights.target, DrafterSpec(head))


def build_engines(weights: DrafterWeights, sizes: list[int]) -> dict[str, Speculator]:
    engines = {AUTO: Speculator(weights, TreeConfig())}
    for size in sizes:
        engines[f"{size} nodes"] = Speculator(weights, TreeConfig(nodes=size))
    engines["plain"] = Speculator(weights, TreeConfig(nodes=1), names=[])
    engines["untrained head, auto"] = Speculator(untrained_like(weights), TreeConfig())
    return engines


def race_draftsmith(engines: dict[str, Speculator], params: SamplingParams, prompt: list[int]) -> Answers:
    """All our engines in lockstep. Each reads the prompt for itself, which is not timed."""
    streams = {name: engine.twin().generate_rounds(prompt, params) for name, engine in engines.items()}

    answers = {}
    for name, passes in in_lockstep(streams).items():
        rounds = passes[1:]
        answers[name] = {
            "tokens": Generation("", passes).tokens,
            "lengths": [len(round_.tokens) for round_ in rounds],
            "seconds": sum(round_.seconds for round_ in rounds),
        }
    return answers


def race_transformers(contender: Transformers, prompt: list[int]) -> Answers:
    return {contender.name: contender.answer(prompt, seed=0)}


def race_llama_cpp(
    options: argparse.Namespace, mode: str, head_file: Path, target: Target, max_new_tokens: int, prompt: list[int]
) -> Answers:
    flags = [*llama_cpp.mode_options(mode, head_file), "-fa", options.llama_flash]
    text = target.chat.decode(prompt, special=True)
    # Our first token comes from reading the prompt and is not timed, so llama.cpp decodes one fewer.
    log = llama_cpp.run(options.llama_cpp, options.target_gguf, text, max_new_tokens - 1, flags)
    return {f"llama.cpp {mode}": llama_cpp.speed(log, prompt)}


def export_once(run: RunFolder, folder: Path) -> Path:
    """The head as a GGUF file."""
    if not folder.exists():
        settings = ["export.format=gguf", "export.dtype=bfloat16", f"export.path={folder}"]
        draftsmith("export", f"output_dir={run.root}", *settings)
    return folder / "head.gguf"


def race(racers: list[Racer], prompts: list[list[int]], journal: Path) -> list[Answers]:
    """Every question's answers. Those that `journal` lacks are decoded and added to it."""
    for number in range(len(read_lines(journal)), len(prompts)):
        # The order rotates, so that drift in the machine's speed favours nobody.
        first = number % len(racers)
        answers = {}
        for racer in racers[first:] + racers[:first]:
            answers |= racer(prompts[number])
        append_line(journal, answers)
        print(f"{number + 1} of {len(prompts)} questions", flush=True)
    return read_lines(journal)


def tokens_and_seconds(results: list[Answers], name: str) -> tuple[np.ndarray, np.ndarray]:
    """What one decoder timed, for each question."""
    answers = [result[name] for result in results]
    tokens = [answer["decoded"] if "decoded" in answer else sum(answer["lengths"]) for answer in answers]
    return np.array(tokens), np.array([answer["seconds"] for answer in answers])


def speed_ratio(
    tokens: np.ndarray, seconds: np.ndarray, their_tokens: np.ndarray, their_seconds: np.ndarray, axis: int = -1
) -> np.ndarray:
    """Our tokens a second over theirs. The bootstrap passes many resamples at once, with questions along `axis`."""
    speed = tokens.sum(axis) / seconds.sum(axis)
    their_speed = their_tokens.sum(axis) / their_seconds.sum(axis)
    return speed / their_speed


def lead_of_auto(results: list[Answers], name: str) -> str:
    """How much faster `auto` is, with a 95% interval from resampling the questions if there are several."""
    if name == AUTO:
        return ""
    samples = (*tokens_and_seconds(results, AUTO), *tokens_and_seconds(results, name))
    lead = f"{speed_ratio(*samples):.2f}x"
    if len(results) == 1:
        return lead
    low, high = stats.bootstrap(samples, speed_ratio, paired=True, method="percentile", rng=0).confidence_interval
    return f"{lead} ({low:.2f}-{high:.2f})"


def equal_to_generate(results: list[Answers], name: str) -> str:
    if "tokens" not in results[0][name]:
        return ""
    equal = sum(result[name]["tokens"] == result[GENERATE]["tokens"] for result in results)
    return f"{equal}/{len(results)}"


def table_row(results: list[Answers], name: str) -> list[object]:
    tokens, seconds = tokens_and_seconds(results, name)
    answers = [result[name] for result in results]
    rounds = sum(answer["rounds"] if "rounds" in answer else len(answer["lengths"]) for answer in answers)
    speed = f"{tokens.sum() / seconds.sum():.1f}"
    return [name, tokens.sum() / rounds, speed, lead_of_auto(results, name), equal_to_generate(results, name)]


def main() -> None:
    options = parse_arguments()
    words = ["target.dtype=float32", *standard_slice(options.spec_bench), *options.settings]
    config = load_settings(from_command_line(words)).config
    max_new_tokens = config.eval.max_new_tokens
    run = RunFolder(options.run)
    folder = options.run / f"speed-{digest(vars(options))}"

    weights = load_weights(config, run)
    target = weights.target
    store_folder = Path(config.data.store).expanduser() if config.data.store else run.store
    tune_once(weights, store_folder, folder / "tuning.json")
    engines = build_engines(weights, options.nodes)

    racers: list[Racer] = [functools.partial(race_draftsmith, engines, SamplingParams(max_new_tokens))]
    for name, arguments in TRANSFORMERS_MODES.items():
        contender = Transformers(name, temperature=0, config=config.eval, target=target, options=arguments)
        racers.append(functools.partial(race_transformers, contender))
    if options.llama_cpp:
        head_file = export_once(run, folder / "gguf")
        for mode in options.llama_modes:
            racers.append(functools.partial(race_llama_cpp, options, mode, head_file, target, max_new_tokens))

    questions = read_questions(config.eval, target.chat, target.spec)
    prompts = [prompt_tokens(target.chat, question, question.messages) for question in questions]
    results = race(racers, prompts, folder / "answers.jsonl")

    largest = engines[AUTO].tree_size
    print(f"{target.spec.name}; {hardware(target.device)}; {target.runtime}; auto grows up to {largest} nodes")
    header = ["Decoder", "Acceptance length", "Tokens/s", "Lead of `auto`", "Equal to `generate`"]
    print_table(header, [table_row(results, name) for name in results[0]])


if __name__ == "__main__":
    main()

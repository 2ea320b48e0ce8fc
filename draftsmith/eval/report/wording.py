"""The captions and notes that the terminal and the page share."""

import re
from pathlib import PurePath

from draftsmith.eval.metrics import grouped
from draftsmith.eval.questions import BUNDLED
from draftsmith.eval.results import ChainEntry, Results, of_run
from draftsmith.eval.verdict import MIN_PROMPTS, wrong_outputs
from draftsmith.paths import without_folders
from draftsmith.target.spec import JOINER

OWN_DECODER = "draftsmith's own decoder"
TREE_KINDS = {"dynamic": "dynamic trees", "fixed": "fixed trees", "chain": "chains"}
# An absolute path: all of a quoted word, or else up to a space.
LOCAL_PATH = re.compile(r"""(?<=')~?/[^']+|(?<=")~?/[^"]+|(?:^|(?<=[\s=(]))~?/[^\s;]+""")
# The characters that can start markup in the middle of a line. An underscore inside a word cannot.
MARKUP = re.compile(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])")


def number(value: float | None, pattern: str = "{:.2f}") -> str:
    return "-" if value is None else pattern.format(value)


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def as_markdown(text: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    return MARKUP.sub(r"\\\g<0>", one_line(str(text)))


def shared(text: str) -> str:
    """A command, a note or JSON for a file that gets shared: each local path is cut to its last part."""
    return LOCAL_PATH.sub(lambda path: without_folders(path[0]), text)


def without_model_folders(name: str) -> str:
    """A target's name, which joins those of a model and its adapter."""
    return JOINER.join(map(without_folders, name.split(JOINER)))


def speed_caption(results: Results) -> str:
    """The runtime that the table of speeds holds for."""
    environment = results.environment
    methods = _tree_kinds(results)
    if any("lookup" in entry.mix for entry in results.results):
        methods.append("lookup")
    using = f", with {' and '.join(methods)}," if methods else ""
    runtime = f"Runtime: {environment.runtime}, in {environment.dtype}."
    return f"Speed in {OWN_DECODER}{using} on {environment.hardware}. {runtime}"


def chains_by_run(results: Results) -> dict[str, list[ChainEntry]]:
    """The chain entries of each run, under the title of its row."""
    return grouped(results.chain, lambda entry: of_run(entry.run or results.best.run, "head"))


def setup(results: Results) -> str:
    """What one run measured, and on what."""
    facts = {key.replace("_", " "): str(value) for key, value in results.environment if value}
    parts = [f"{key}: {without_model_folders(value)}" for key, value in facts.items()]
    if results.draft_model:
        parts.append(f"small model: {without_folders(results.draft_model)}")
    if kinds := _tree_kinds(results):
        parts.append(f"drafts: {' and '.join(kinds)}")
    # The folders of a path are left out, as the page gets shared.
    source = results.prompt_source or results.config.eval.path or BUNDLED
    parts.append(f"prompts: {PurePath(source).name or source}")
    parts.append(f"at most {results.config.eval.max_new_tokens} new tokens")
    return "; ".join(parts) + "."


def notes(results: Results) -> list[str]:
    """What a reader should know beside the verdict, the most important first."""
    best = results.ranking[0]
    found = wrong_outputs(results) + results.warnings
    if best.prompts < MIN_PROMPTS:
        found.append(f"A verdict needs at least {MIN_PROMPTS} prompts, and this had {best.prompts}.")
    if results.draft_model and any("model" in entry.mix for entry in results.results):
        found.append(f"'model' is the small model {without_folders(results.draft_model)}.")
    if not results.config.eval.engine:
        found.append("Speed in vLLM, SGLang or llama.cpp is another matter, and unknown until eval.engine measures it.")
    if not best.is_plain and best.break_even_acceptance:
        least = best.break_even_acceptance
        found.append(f"In {OWN_DECODER}, {best.name} stops paying below an acceptance length of {least:.2f}.")
    if best.looping_share:
        note = f"{best.looping_share:.0%} of the outputs loop, which flatters any drafter."
        if rest := best.without_loops:
            note += f" Without them: acceptance {rest.acceptance_length:.2f}, speed-up {number(rest.speedup)}x."
        found.append(note)
    for title, entries in chains_by_run(results).items():
        longest = entries[-1]
        if longest.depth < longest.drafted:
            found.append(f"The {title} has a depth of {longest.depth}, so longer chains repeat that figure.")
    for entry in results.results + results.baselines:
        for difference in entry.differences:
            cause = "a near-tie" if difference.near_tie else "too wide for rounding: please report it"
            found.append(
                f"{entry.name} diverges from plain decoding at token {difference.position} "
                f"of question {difference.question}, turn {difference.turn}. "
                f"The logit gap is {number(difference.logit_gap, '{:.2g}')}, {cause}."
            )
    return found


def _tree_kinds(results: Results) -> list[str]:
    kinds = [entry.tree_kind or results.config.tree.kind for entry in results.results if not entry.is_plain]
    return [TREE_KINDS.get(kind, kind) for kind in dict.fromkeys(kinds)]

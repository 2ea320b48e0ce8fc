"""Put every question to every variant, and record the answers."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from draftsmith.data.readers.formats import Conversation
from draftsmith.data.turns import answer_turns
from draftsmith.eval.differences import find_difference
from draftsmith.eval.questions import Question, prompt_tokens
from draftsmith.eval.results import PLAIN, label_of
from draftsmith.eval.turns import Turn
from draftsmith.eval.variants import Variant
from draftsmith.files import append_line, read_lines, write_lines
from draftsmith.target.messages import IMAGE_MARK, images_of
from draftsmith.target.reasoning import Reasoning
from draftsmith.target.target import Target
from draftsmith.terminal import log, progress

WARM_UP_PROMPT = "Name three rivers, and say where each one flows."
WARM_UP_TOKENS = 16
Record = TypeVar("Record")


def run_questions(
    target: Target, questions: list[Question], variants: list[Variant], journal: Path, seed: int
) -> list[Turn]:
    """`journal` gets one line for each finished question, and a second call goes on from it."""
    warm_up_prompt = target.chat.prompt_tokens(WARM_UP_PROMPT)[: target.spec.context // 2]
    for variant in variants:
        replace(variant, config=replace(variant.config, max_new_tokens=WARM_UP_TOKENS)).answer(warm_up_prompt, seed)

    def work(index: int) -> list[Turn]:
        return ask(target, questions[index], index, variants, seed)

    by_question = run_journaled(journal, len(questions), work, title="eval", unit="questions")
    for question, turns in zip(questions, by_question, strict=True):
        for turn in turns:  # A journal holds only the ids.
            if images := images_of(question.messages)[: turn.get("images")]:
                turn["prompt_ids"] = target.chat.processor_for("images").attach(turn["prompt_ids"], images)
    return [turn for turns in by_question for turn in turns]


def ask(target: Target, question: Question, index: int, variants: list[Variant], seed: int) -> list[Turn]:
    """The turns of the question at `index`."""
    for variant in variants:
        variant.reset()
    histories = [question.messages[:turn] for turn in question.turns]
    follow_ups = iter(question.follow_ups)
    turns = []
    for messages in histories:
        number = 1 + len(answer_turns(Conversation(messages)))
        prompt = prompt_tokens(target.chat, question, messages)
        if len(prompt) >= target.spec.context:
            log.warning("Turn %d of question %s is beyond the context, and is left out.", number, question.label)
            break

        # The order rotates, so that drift in the machine's speed favours none.
        first = (index + number) % len(variants)
        order = variants[first:] + variants[:first]
        answers = {variant.label: variant.answer(prompt, seed + index) for variant in order}
        for variant in variants:
            answer, plain = answers[variant.label], answers[label_of(PLAIN, variant.temperature)]["tokens"]
            if variant.repeats_plain and answer["tokens"] != plain:
                params = variant.config.sampling(variant.temperature, seed + index)
                answer["difference"] = find_difference(target, prompt, answer["tokens"], plain, params)
        turn = Turn(
            question=question.label,
            turn=number,
            category=question.category or "all",
            prompt=messages[-1]["content"].replace(IMAGE_MARK, "[image] "),
            prompt_tokens=len(prompt),
            prompt_ids=prompt,
            images=len(images_of(messages)),
            answers=answers,
        )
        turns.append(turn)

        # All go on from one history, that of the first plain decoder, so that they stay comparable.
        if messages is histories[-1] and (follow_up := next(follow_ups, None)):
            plain = answers[label_of(PLAIN, variants[0].temperature)]["tokens"]
            reply = Reasoning(target.chat).as_message(prompt, plain)
            histories.append([*messages, reply, {"role": "user", "content": follow_up}])
    return turns


def run_journaled(path: Path, count: int, work: Callable[[int], Record], title: str, unit: str) -> list[Record]:
    """`work(0)` to `work(count - 1)`. Each result is a line of the journal at `path`, and is not computed twice."""
    finished = read_lines(path)
    # Writing it back drops a last line that a kill cut off.
    write_lines(path, finished)
    if finished:
        log.info("Resuming after %d finished %s.", len(finished), unit)
    with progress(title) as show:
        for index in range(len(finished), count):
            finished.append(work(index))
            append_line(path, finished[-1])
            show(len(finished) / count, f"{len(finished)} of {count} {unit}")
    return finished

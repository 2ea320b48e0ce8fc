"""Put every question to every contender, in turn, and keep each finished question."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.eval.contenders import Answer, Contender
from draftsmith.eval.questions import Question, prompt_tokens
from draftsmith.files import append_line, read_lines, write_lines
from draftsmith.target.target import Target
from draftsmith.terminal import log, progress

Turn = dict[str, Any]  # question, turn, category, prompt, and under `answers` each contender's by its label
WARM_UP_PROMPT = "Name three rivers, and say where each one flows."


@torch.inference_mode()
def _difference(target: Target, prompt: list[int], answer: Answer, plain: Answer) -> dict[str, Any]:
    """Where two greedy outputs part, and how close the target's logits for the two tokens are there."""
    pairs = enumerate(zip(answer["tokens"], plain["tokens"], strict=False))
    at, (ours, theirs) = next(((i, pair) for i, pair in pairs if pair[0] != pair[1]), (None, (0, 0)))
    if at is None:
        return {"position": min(len(answer["tokens"]), len(plain["tokens"])), "logit_gap": None}
    logits = target.session().prefill(prompt + plain["tokens"][:at]).logits[0].float()
    # Rounding in the target's precision can move a logit by a few steps of this size.
    step = torch.finfo(target.dtype).eps * float(logits.abs().max())
    gap = abs(float(logits[theirs] - logits[ours]))
    return {"position": at, "logit_gap": gap, "near_tie": gap <= max(4 * step, 1e-3)}


def _turns(target: Target, question: Question, number: int, contenders: list[Contender], seed: int) -> Iterator[Turn]:
    plains = {contender.temperature: contender.label for contender in contenders if contender.name == "plain"}
    messages = list(question.messages)
    for contender in contenders:
        contender.reset()
    for turn, follow_up in enumerate([*question.follow_ups, None], 1):
        prompt = prompt_tokens(target.chat, question, messages)
        if len(prompt) >= target.spec.context:
            log.warning("Turn %d of question %s is beyond the context, and is left out.", turn, question.label)
            return
        # The order rotates, so that drift in the machine's speed favours nobody.
        shift = (number + turn) % len(contenders)
        answers = {each.label: each.answer(prompt, seed + number) for each in contenders[shift:] + contenders[:shift]}
        for each in contenders:
            if not each.temperature and answers[each.label]["tokens"] != answers[plains[0]]["tokens"]:
                answers[each.label]["difference"] = _difference(target, prompt, answers[each.label], answers[plains[0]])
        facts = {"question": question.label, "turn": turn, "category": question.category}
        yield facts | {"prompt": messages[-1]["content"], "prompt_tokens": len(prompt), "answers": answers}
        # All go on from one history, so that they stay comparable.
        reply = target.chat.decode(answers[next(iter(plains.values()))]["tokens"])
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": follow_up}]


def run_questions(
    target: Target, questions: list[Question], contenders: list[Contender], journal: Path, seed: int
) -> list[Turn]:
    """`journal` gets one line for each finished question, and a second call goes on from it."""
    finished = read_lines(journal)
    write_lines(journal, finished)
    if finished:
        log.info("Resuming after %d finished questions.", len(finished))
    warm_up = target.chat.prompt_tokens(WARM_UP_PROMPT)[: target.spec.context // 2]
    for contender in contenders:
        replace(contender, config=replace(contender.config, max_new_tokens=16)).answer(warm_up, seed)
    with progress("eval") as show:
        for number in range(len(finished), len(questions)):
            finished.append(list(_turns(target, questions[number], number, contenders, seed)))
            append_line(journal, finished[-1])
            show((number + 1) / len(questions), f"{number + 1} of {len(questions)} questions")
    return [turn for turns in finished for turn in turns]

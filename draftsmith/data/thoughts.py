"""The reasoning in an answer, which many templates cut out of a finished turn although the model wrote it."""

import re

from draftsmith.target.chat import Message
from draftsmith.target.reasoning import CLOSING, OPENING, closing_of

#: The tag with which a prompt ends lies within this many characters of its end.
TAIL = 64


def with_thought(prompt: str, answer: str, message: Message) -> str:
    """The answer as the model would go on from the prompt, given how the template wrote the finished `message`."""
    opened = _ending(OPENING, prompt)
    closing = CLOSING.search(answer)
    if _ending(CLOSING, prompt):  # thinking is off
        return answer

    inline = CLOSING.search(message["content"])
    if inline:
        thought = message["content"][: inline.end()].lstrip()
        words = OPENING.sub("", message["content"][: inline.start()], count=1).strip()
    elif opened:
        words = message.get("reasoning_content", "").strip()
        thought = words + (closing.group() if closing else closing_of(opened.group()))
    else:
        return answer

    is_whole = closing is not None and words in answer[: closing.start()]
    if not is_whole:
        # Any thought that the template wrote is an empty one, in place of the message's or before it.
        rest = answer[closing.end() :] if closing else answer
        answer = rest if rest.lstrip().startswith(thought.strip()) else thought + rest
    again = OPENING.match(answer.lstrip()) if opened else None
    return answer.lstrip()[again.end() :] if again else answer


def without_thought(prompt: str, answer: str) -> str:
    """Where the prompt has closed the thought, the answer begins after any that the template wrote."""
    closing = CLOSING.search(answer) if _ending(CLOSING, prompt) else None
    return answer[closing.end() :] if closing else answer


def _ending(tag: re.Pattern[str], prompt: str) -> re.Match[str] | None:
    tail = prompt[-TAIL:]
    return next((match for match in tag.finditer(tail) if match.end() == len(tail)), None)

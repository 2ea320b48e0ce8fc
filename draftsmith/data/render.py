"""Turn conversations into tokens and loss masks, for any chat template."""

from draftsmith.data.document import Document
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat, shared_length

MIN_ANSWER_TOKENS = 2  # a root and a label
# The reasons under which dropped rows are counted.
TOO_LONG = "prompt fills data.max_length"
NO_ANSWER = "no answer of two tokens or more"
REFUSED = "refused by the chat template"


def prompt_to_answer(chat: Chat, conversation: Conversation, max_length: int) -> list[int]:
    """The generation prompt of the last turn that fits. A plain document is a prompt, or a base model's opening."""
    if conversation.text is not None:
        # This comes first for chat models too: a template that refuses one plain turn stops the run here.
        tokens = chat.prompt_tokens(conversation.text)
        if not chat.templated:
            return tokens[: max_length // 2]
        conversation = Conversation([{"role": "user", "content": conversation.text}])

    # The target may write the turn after the last message, or replace any answer to a user or a tool.
    roles = [message["role"] for message in conversation.messages] + ["assistant"]
    for turn in reversed(range(1, len(roles))):
        if roles[turn] == "assistant" and roles[turn - 1] in ("user", "tool"):
            tokens = chat.encode(_render(chat, conversation, turn, reply=True))
            if len(tokens) + MIN_ANSWER_TOKENS <= max_length:
                return tokens
    raise Dropped(TOO_LONG)


def written_documents(
    chat: Chat, conversation: Conversation, row: int, max_length: int, stops: set[int]
) -> list[Document]:
    """Documents with the file's own answers.

    Each answer follows the very tokens of its generation prompt. Where a template rewrites earlier turns,
    the later answer starts a document of its own.
    """
    documents: list[Document] = []
    if conversation.text is not None:
        documents = _text_documents(chat, conversation.text, row, max_length)

    reason = NO_ANSWER
    for turn, message in enumerate(conversation.messages):
        if message["role"] != "assistant" or turn == 0:
            continue
        prompt_text = _render(chat, conversation, turn, reply=True)
        answered_text = _render(chat, conversation, turn + 1, reply=False)
        prompt = chat.encode(prompt_text)
        if len(prompt) + MIN_ANSWER_TOKENS > max_length:
            reason = TOO_LONG
            break
        answer = _answer_tokens(chat, prompt_text, answered_text, message["content"], stops)
        answer = answer[: max_length - len(prompt)]

        loss_mask: list[bool] = []
        if documents and _starts_with(prompt, documents[-1].tokens):
            # The turn extends the document so far, whose answers stay supervised.
            loss_mask = documents.pop().loss_mask
        loss_mask += [False] * (len(prompt) - len(loss_mask))
        loss_mask += [True] * len(answer)
        documents.append(Document(row, prompt + answer, loss_mask))

    supervised = [document for document in documents if document.supervised_tokens]
    if not supervised:
        raise Dropped(reason)
    return supervised


def _render(chat: Chat, conversation: Conversation, turns: int, reply: bool) -> str:
    """The first `turns` messages as text; with `reply`, up to where the assistant starts to write."""
    try:
        return chat.render(conversation.messages[:turns], reply, conversation.tools)
    except UserError as error:
        raise Dropped(REFUSED) from error


def _text_documents(chat: Chat, text: str, row: int, max_length: int) -> list[Document]:
    """Plain text in pieces of `max_length` tokens, supervised throughout."""
    tokens = chat.tokenizer(text, verbose=False).input_ids
    documents = []
    for start in range(0, len(tokens), max_length):
        piece = tokens[start : start + max_length]
        loss_mask = [False] + [True] * (len(piece) - 1)  # nothing predicts a first token
        documents.append(Document(row, piece, loss_mask))
    return documents


def _starts_with(tokens: list[int], prefix: list[int]) -> bool:
    return tokens[: len(prefix)] == prefix


def _answer_tokens(chat: Chat, prompt_text: str, answered_text: str, content: str, stops: set[int]) -> list[int]:
    """The tokens that the model would have written after the prompt, up to and with its stop token."""
    start = _answer_start(prompt_text, answered_text, content.strip())
    tokens = chat.encode(answered_text[start:], opening=False)
    # What follows the last stop token, often a newline, is the template's and not the model's.
    stop_positions = [position for position, token in enumerate(tokens) if token in stops]
    if stop_positions:
        return tokens[: stop_positions[-1] + 1]
    return tokens


def _answer_start(prompt_text: str, answered_text: str, content: str) -> int:
    """Where the answer begins in the text of the answered conversation."""
    if answered_text.startswith(prompt_text):
        return len(prompt_text)
    # The template writes a finished turn unlike an open one, as thinking modes do. The answer then begins
    # with its content or, if that is not found, where the two texts part.
    parting = shared_length(prompt_text, answered_text)
    if not content:
        return parting
    return max(parting, answered_text.rfind(content))

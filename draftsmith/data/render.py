"""Turn conversations into tokens and masks, for any chat template."""

from draftsmith.data.document import Document
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat, shared_length

LEAST_ANSWER = 2  # a root and a label
TOO_LONG = "prompt fills data.max_length"


def _rendered(chat: Chat, conversation: Conversation, turns: int, reply: bool) -> str:
    try:
        return chat.render(conversation.messages[:turns], reply, conversation.tools)
    except UserError as error:
        raise Dropped("refused by the chat template") from error


def prompt_to_answer(chat: Chat, conversation: Conversation, max_length: int) -> list[int]:
    """The generation prompt of the last turn that fits. A plain document is a prompt, or a base model's opening."""
    if conversation.text is not None:
        tokens = chat.prompt_tokens(conversation.text)
        if not chat.templated:
            return tokens[: max_length // 2]
        conversation = Conversation([{"role": "user", "content": conversation.text}])
    roles = [message["role"] for message in conversation.messages] + ["assistant"]
    for turns in range(len(roles) - 1, 0, -1):
        if roles[turns] == "assistant" and roles[turns - 1] in ("user", "tool"):
            tokens = chat.encode(_rendered(chat, conversation, turns, reply=True))
            if len(tokens) + LEAST_ANSWER <= max_length:
                return tokens
    raise Dropped(TOO_LONG)


def _answer_tokens(chat: Chat, prompt: str, whole: str, content: str, stops: set[int]) -> list[int]:
    start = len(prompt)
    if not whole.startswith(prompt):
        # The template writes a finished turn unlike an open one, as thinking modes do.
        shared = shared_length(prompt, whole)
        found = whole.rfind(content.strip()) if content.strip() else -1
        start = found if found >= shared else shared
    tokens = chat.encode(whole[start:], opening=False)
    # What follows the stop token, often a newline, is the template's and not the model's.
    ends = [index for index, token in enumerate(tokens) if token in stops]
    return tokens[: ends[-1] + 1] if ends else tokens


def written_documents(
    chat: Chat, conversation: Conversation, row: int, max_length: int, stops: set[int]
) -> list[Document]:
    """Documents with the file's own answers.

    Each answer follows the very tokens of its generation prompt. Where a template rewrites earlier turns,
    the later answer starts a document of its own.
    """
    documents: list[Document] = []
    if conversation.text is not None:
        tokens = chat.tokenizer(conversation.text, verbose=False).input_ids
        pieces = [tokens[start : start + max_length] for start in range(0, len(tokens), max_length)]
        documents = [Document(row, piece, [False] + [True] * (len(piece) - 1)) for piece in pieces]
    reason = "no answer of two tokens or more"
    for turn, message in enumerate(conversation.messages):
        if message["role"] != "assistant" or turn == 0:
            continue
        prompt, whole = _rendered(chat, conversation, turn, True), _rendered(chat, conversation, turn + 1, False)
        before = chat.encode(prompt)
        if len(before) + LEAST_ANSWER > max_length:
            reason = TOO_LONG
            break
        tokens = (before + _answer_tokens(chat, prompt, whole, message["content"], stops))[:max_length]
        continues = documents and before[: len(documents[-1].tokens)] == documents[-1].tokens
        written = documents.pop().loss_mask if continues else []
        written += [False] * (len(before) - len(written)) + [True] * (len(tokens) - len(before))
        documents.append(Document(row, tokens, written))
    if kept := [document for document in documents if document.supervised_tokens]:
        return kept
    raise Dropped(reason)

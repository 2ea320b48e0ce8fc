"""Conversations through chat templates of many kinds, held to `apply_chat_template`."""

import functools
import itertools
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import STOP, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftsmith import UserError
from draftsmith.data.config import DataConfig
from draftsmith.data.prepare import Preparer
from draftsmith.data.readers.formats import Dropped, to_conversation
from draftsmith.data.report import DataReport
from draftsmith.target.chat import Chat

TOOLS = "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
DOCUMENTS = "{% for document in documents or [] %}<s>document\n{{ document.text }}</s>\n{% endfor %}"
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
NO_THINKING = "{% if enable_thinking is false %}<think></think>{% endif %}"
PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"


def turns(body, opening="", messages="messages"):
    loop = f"{{% for m in {messages} %}}<s>{{{{ m.role }}}}\n{body}</s>\n{{% endfor %}}"
    return loop + f"{{% if add_generation_prompt %}}<s>assistant\n{opening}{{% endif %}}"


TEMPLATES = {
    "chat": TOOLS + DOCUMENTS + turns(THOUGHT + "{{ m.content }}" + CALLS, NO_THINKING),
    "plain": turns("{{ m.content }}"),
    "parts only": turns(PARTS + CALLS),
    "trims": turns("{{ m.content | trim }}" + CALLS),
    "last thought only": turns("{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}" + CALLS),
    "opens thought": turns("{{ m.content.split('</think>')[-1] }}" + CALLS, "<think>\n"),
    "empty thought": turns("{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"),
    "cuts thought": turns("{{ m.content.split('</think>')[-1] }}"),
    "numbers turns": turns("{% if m.role == 'user' %}{{ loop.index }}. {% endif %}{{ m.content }}" + CALLS),
    "late system": turns(
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}" + CALLS,
        messages="messages if m.role != 'system'",
    ),
    "no system": "{% if messages[0].role == 'system' %}{{ raise_exception('This model has no system turn') }}"
    "{% endif %}" + turns("{{ m.content }}"),
    "text arguments": turns(
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ '>' + c.function.arguments }}{% endfor %}"
    ),
    "wrapped tools": "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" + turns("{{ m.content }}"),
    "no question": turns("{{ m.text }}"),
}
ASK = {"role": "user", "content": "Last ferry?"}
SAY = {"role": "assistant", "content": "At nine."}
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": '{"port": "Oban"}'}}]}
INLINE = {"role": "assistant", "content": "<think>\nIt ends at 21:00.</think>At nine."}
ASKED = "<s>user\nLast ferry?</s>\n<s>assistant\n"
CALLED = '<call>{"name": "tide", "arguments": {"port": "Oban"}}</call></s>'


@functools.cache
def chat_of(template):
    return Chat(make_tokenizer(TEMPLATES[template]))


def preparer_of(chat, **settings):
    target = SimpleNamespace(chat=chat, stop_tokens={STOP})
    return Preparer(target, DataConfig(**{"max_length": 10**6} | settings).sized_for("cpu", 10**6))


def prepared(template, row, **settings):
    """The row's prompt, or with `regenerate=False` its documents with ⟦ ⟧ around what is supervised; and report."""
    chat = chat_of(template)
    preparer = preparer_of(chat, **settings)
    conversation = to_conversation("here", row, {})
    report = DataReport()
    if settings.get("regenerate", True):
        return chat.decode(list(preparer.prompts(conversation, report))[-1], special=True), report
    text = ""
    for document in preparer.documents(conversation, 0, report):
        for supervised, run in itertools.groupby(zip(document.tokens, document.loss_mask, strict=True), lambda x: x[1]):
            words = chat.decode([token for token, _ in run], special=True)
            text += f"⟦{words}⟧" if supervised else words
    return text, report


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("parts only", [ASK], ASKED),
        ("chat", {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}}, ASKED + "<think></think>"),
        ("chat", {"question": "Last ferry?", "documents": ["To 21:00"]}, "<s>document\nTo 21:00</s>\n" + ASKED),
        ("chat", [SYSTEM | {"role": "developer"}, ASK], "<s>system\nBe brief.</s>\n" + ASKED),
        ("wrapped tools", {"messages": [ASK], "tools": [{"name": "tide"}]}, "tide;" + ASKED),
        ("chat", {"text": ASKED + "At nine.</s>\n"}, ASKED),
        ("chat", {"prompt": ASKED + "At"}, ASKED + "At"),
        ("chat", {"prompt": "What is <s> for?"}, "<s>user\nWhat is <s> for?</s>\n<s>assistant\n"),
    ],
    ids=range(8),
)
def test_the_template_gets_what_a_server_would_send(template, row, expected):
    assert prepared(template, row)[0] == expected


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("opens thought", [ASK, INLINE], "<think>\n⟦It ends at 21:00.</think>At nine.</s>⟧"),
        ("opens thought", [ASK, SAY | {"reasoning": "So."}], "<think>\n⟦So.</think>At nine.</s>⟧"),
        ("opens thought", [ASK, SAY], "<think>\n⟦</think>At nine.</s>⟧"),
        ("empty thought", [ASK, INLINE], f"⟦{INLINE['content']}</s>⟧"),
        ("cuts thought", [ASK, INLINE], f"⟦{INLINE['content']}</s>⟧"),
        ("chat", [ASK, SAY | {"reasoning_content": "So."}], "⟦<think>So.</think>At nine.</s>⟧"),
        (
            "chat",
            {"messages": [ASK, INLINE], "chat_template_kwargs": {"enable_thinking": False}},
            "<think></think>⟦At nine.</s>⟧",
        ),
        ("text arguments", [ASK, CALL], '⟦>{"port": "Oban"}</s>⟧'),
        ("parts only", [ASK, SAY], "⟦At nine.</s>⟧"),
        ("chat", {"text": ASKED + "At nine.</s>\n"}, "⟦At nine.</s>⟧\n"),
        ("chat", {"prompt": ASKED, "completion": "At nine."}, "⟦At nine.</s>⟧"),
        *(
            ("chat", [ASK, SAY | off, ASK, SAY | {"weight": 1}], f"At nine.</s>\n{ASKED}⟦At nine.</s>⟧")
            for off in ({"weight": 0}, {"train": False}, {"loss": False}, {"masked": True})
        ),
    ],
    ids=range(15),
)
def test_the_supervised_span_is_what_the_model_would_write(template, row, expected):
    assert prepared(template, row, regenerate=False)[0] == ASKED + expected


def test_a_call_that_was_cut_off_costs_only_its_own_turn():
    cut_off = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": '{"port": "Ob'}}]}
    text, report = prepared("chat", [ASK, cut_off, ASK, CALL], regenerate=False)
    assert text == f'{ASKED}<call>{{"name": "tide", "arguments": {{}}}}</call></s>\n{ASKED}⟦{CALLED}⟧'
    assert list(report.notes) == ["a tool call's arguments are not a JSON object, and count as {}"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [ASK, SAY], "assistant_masks": [0, 1]}, "assistant_masks"),
        ({"text": "At nine.", "input_ids": [4, 5], "labels": [-100, 5]}, "labels"),
        ([ASK, SAY | {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}], "train_detail"),
    ],
)
def test_a_files_own_token_mask_is_refused_by_name_where_its_answers_are_used(row, name):
    with pytest.raises(Dropped, match=f"{name}, which is not supported"):
        prepared("chat", row, regenerate=False)
    assert prepared("chat", row)[0].endswith("<s>assistant\n")


def test_a_rewritten_question_is_not_taken_for_the_answer():
    text, _ = prepared("late system", [SYSTEM, ASK, CALL], regenerate=False)
    assert text == f"<s>user\nBe brief. Last ferry?</s>\n<s>assistant\n⟦{CALLED}⟧"


def test_data_system_is_for_rows_without_one():
    for row in ([ASK], {"text": "Last ferry?"}):
        assert prepared("chat", row, system="Ours.")[0] == "<s>system\nOurs.</s>\n" + ASKED
    assert "Ours." not in prepared("chat", [SYSTEM, ASK], system="Ours.")[0]


@pytest.mark.parametrize(
    ("template", "row", "reason"),
    [
        ("no system", [SYSTEM, ASK], "refused by the chat template: This model has no system turn"),
        ("no question", [ASK], "leaves out the user's words"),
        ("no question", {"prompt": "user"}, "leaves out the user's words"),
        ("chat", {"text": "<|im_start|>user\nHi<|im_end|>\n"}, "another chat template"),
    ],
)
def test_a_row_that_cannot_be_rendered_is_dropped_with_the_reason(template, row, reason):
    with pytest.raises(Dropped, match=reason):
        prepared(template, row)


def test_a_callers_prompt_is_adapted_and_checked_too():
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Last ferry?"}]}]
    assert chat_of("plain").render(in_parts, reply=True) == chat_of("parts only").render([ASK], reply=True) == ASKED
    with pytest.raises(UserError, match="leaves out the user's words"):
        chat_of("no question").prompt_tokens("Last ferry?")


def test_what_the_template_leaves_out_is_noted():
    row = {
        "messages": [ASK, SAY | CALL | {"reasoning_content": "So."}],
        "tools": [{"name": "tide"}],
        "documents": ["To 21:00"],
        "chat_template_kwargs": {"enable_thinking": True, "chat_template": "{{ 1 }}"},
    }
    text, report = prepared("plain", row, regenerate=False)
    assert text == ASKED + "⟦At nine.</s>⟧"
    left_out = ["tools", "documents", "enable_thinking", "chat_template", "tool calls", "reasoning"]
    assert list(report.notes) == [f"the chat template leaves out the row's {name}" for name in left_out]
    assert report.columns_left_out == ["tools", "documents"]
    assert list(prepared("chat", row, regenerate=False)[1].notes) == [
        "the chat template leaves out the row's chat_template"
    ]


def test_an_answer_gets_no_stray_space_from_sentencepiece():
    letters = ["▁", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<s>", "</s>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATES["chat"])
    preparer = preparer_of(Chat(tokenizer), regenerate=False)
    preparer.stops = {tokenizer.convert_tokens_to_ids("</s>")}
    (document,) = preparer.documents(to_conversation("here", [ASK, SAY], {}), 0, DataReport())
    assert document.tokens == tokenizer.apply_chat_template([ASK, SAY]).input_ids[:-1]


# Random conversations

WORDS = st.text('ab <>[]\n"é✓', min_size=1, max_size=8).map(lambda text: f"x{text}y")
CALL_LISTS = st.lists(
    st.dictionaries(WORDS, WORDS, max_size=2).map(lambda values: {"name": "f", "arguments": values}), max_size=2
)


@st.composite
def conversations(draw):
    """Messages as `apply_chat_template` takes them."""
    messages = [{"role": "system", "content": draw(WORDS)}] if draw(st.booleans()) else []
    role = "user"
    for _ in range(draw(st.integers(1, 6))):
        calls = draw(CALL_LISTS) if draw(st.booleans()) else []
        answer = {"role": "assistant", "content": draw(WORDS)}
        answer |= {"reasoning_content": draw(WORDS)} if draw(st.booleans()) else {}
        answer |= {"tool_calls": [{"type": "function", "function": call} for call in calls]} if calls else {}
        messages += [{"role": role, "content": draw(WORDS)}, answer]
        role = "tool" if calls else "user"
    return messages


def as_logged(message):
    """As OpenAI's API has it: content in parts, and arguments as JSON text."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    calls = [{"function": call | {"arguments": json.dumps(call["arguments"])}} for call in calls]
    return message | {"content": [{"type": "text", "text": message["content"]}], "tool_calls": calls or None}


def written_as(template, message):
    """What the model writes for an answer, up to its stop token."""
    calls = "".join(
        f"<call>{json.dumps(call['function'], ensure_ascii=False)}</call>" for call in message.get("tool_calls", [])
    )
    reasoning = message.get("reasoning_content", "")
    thought = f"<think>{reasoning}</think>" if reasoning and template in ("chat", "last thought only") else ""
    if template == "opens thought":
        thought = f"{reasoning}</think>"
    return f"{thought}{message['content']}{calls}</s>"


@settings(max_examples=120)
@given(
    template=st.sampled_from(
        ["chat", "parts only", "trims", "last thought only", "opens thought", "numbers turns", "late system"]
    ),
    messages=conversations(),
    tools=st.sampled_from([None, [{"type": "function", "function": {"name": "f"}}]]),
    documents=st.sampled_from([None, [{"text": "A passage"}]]),
    max_length=st.sampled_from([150, 400, 10**6]),
)
def test_rendering_follows_apply_chat_template(template, messages, tools, documents, max_length):
    chat = chat_of(template)
    row = {"messages": [as_logged(message) for message in messages], "tools": tools, "documents": documents}
    conversation = to_conversation("here", row, {})
    given = (
        [message | {"content": as_logged(message)["content"]} for message in messages]
        if template == "parts only"
        else messages
    )
    expected = []
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            options = {"tools": tools, "documents": documents, "add_generation_prompt": True}
            prompt = chat.tokenizer.apply_chat_template(given[:turn], **options).input_ids
            answer = chat.tokenizer.encode(written_as(template, message))
            if len(prompt) + 2 <= max_length:
                expected.append((prompt, answer[: max_length - len(prompt)]))
    preparer = preparer_of(chat, max_length=max_length)
    if not expected:
        with pytest.raises(Dropped, match="max_length"):
            next(preparer.prompts(conversation, DataReport()))
        return

    assert list(preparer.prompts(conversation, DataReport())) == [prompt for prompt, _ in expected]
    found = []
    for document in preparer.documents(conversation, 0, DataReport()):
        end = 0
        for supervised, run in itertools.groupby(document.loss_mask):
            start, end = end, end + len(list(run))
            if supervised:
                found.append((document.tokens[:start], document.tokens[start:end]))
    assert found == expected


@pytest.mark.parametrize("regenerate", [True, False])
@pytest.mark.parametrize("max_length", [1000, 10**6])
@pytest.mark.parametrize("template", ["chat", "opens thought"])
def test_the_work_grows_with_the_messages_and_not_with_their_square(template, max_length, regenerate, monkeypatch):
    tokenizer = chat_of(template).tokenizer
    apply = tokenizer.apply_chat_template
    rendered = []
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda turns, **more: rendered.append(len(turns)) or apply(turns, **more)
    )
    work = []
    for exchanges in (20, 200):
        rendered.clear()
        prepared(template, [ASK, SAY] * exchanges, max_length=max_length, regenerate=regenerate)
        work.append(sum(rendered))
    assert work[1] <= 12 * work[0]

"""Request logs and the less usual layouts, and what the summary says about them."""

import contextlib
import json
import shutil

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import make_tokenizer, write_rows

import draftsmith
from draftsmith import UserError
from draftsmith.data.config import Source
from draftsmith.data.given import records_of
from draftsmith.data.readers.formats import Conversation, Dropped, to_conversation
from draftsmith.data.readers.rows import MAX_ROW_CHARACTERS
from draftsmith.data.sources import mix, read_conversations
from draftsmith.data.store import Store
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.questions import prompt_tokens, read_questions
from draftsmith.target.chat import Chat

ASK = {"role": "user", "content": "Last ferry?"}
SAY = {"role": "assistant", "content": "At nine."}
SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "tide", "arguments": {"port": "Oban"}}
AS_TEXT = {"name": "tide", "arguments": '{"port": "Oban"}'}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
CALL_7 = CALL | {"tool_calls": [{"id": "7", "type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "14:05"}
REQUEST = {"model": "m", "messages": [SYSTEM, ASK], "max_tokens": 9}
RESPONSE = {"choices": [{"index": 0, "message": SAY | {"tool_calls": None}}]}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {}}}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def gemini(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


GEMINI = [gemini("user", "Last ferry?"), gemini("model", "At nine.")]
LAYOUTS = {
    "batch": ({"custom_id": "a", "url": "/v1/chat/completions", "body": REQUEST}, [SYSTEM, ASK]),
    "batch of completions": ({"body": {"model": "m", "prompt": "Last ferry?"}}, [ASK]),
    "batch of responses": (
        {"body": {"model": "m", "instructions": "Be brief.", "input": "Last ferry?"}},
        [SYSTEM, ASK],
    ),
    "log": ({"request": {"body": REQUEST}, "response": {"body": RESPONSE}}, [SYSTEM, ASK, SAY]),
    "log as text": ({"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)}, [SYSTEM, ASK, SAY]),
    "log of an error": ({"request": REQUEST, "response": {"error": {"code": 500}}, "text": "failed"}, [SYSTEM, ASK]),
    "trace": ({"input": {"messages": [ASK]}, "output": SAY}, [ASK, SAY]),
    "messages in a cell": ({"prompt": json.dumps([SYSTEM, ASK])}, [SYSTEM, ASK]),
    "an answer in JSON": ({"prompt": "Last ferry?", "answer": '{"text": 9}'}, [ASK, SAY | {"content": '{"text": 9}'}]),
    "history": ({"instruction": "Last ferry?", "input": "", "history": [["Last ferry?", "At nine."]]}, [ASK, SAY, ASK]),
    "preference": (
        {
            "conversations": sharegpt(("human", "Last ferry?")),
            "chosen": sharegpt(("gpt", "At nine."))[0],
            "rejected": "No",
        },
        [ASK, SAY],
    ),
    "preference with its prompt twice": ({"prompt": "Last ferry?", "chosen": [ASK, SAY]}, [ASK, SAY]),
    "preference alone": ({"chosen": [ASK, SAY], "rejected": [ASK]}, [ASK, SAY]),
    "ShareGPT call": (
        sharegpt(("human", "Last ferry?"), ("function_call", json.dumps(FUNCTION)), ("observation", "14:05")),
        [ASK, CALL, RESULT],
    ),
    "older call": (
        [
            ASK,
            {"role": "assistant", "content": None, "function_call": AS_TEXT},
            RESULT | {"role": "function", "name": "tide"},
        ],
        [ASK, CALL, RESULT | {"name": "tide"}],
    ),
    "Anthropic": (
        [
            ASK,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "7", "name": "tide", "input": {"port": "Oban"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "7", "content": "14:05"}]},
        ],
        [ASK, CALL_7, RESULT | {"tool_call_id": "7"}],
    ),
    "Responses": (
        {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Last ferry?"}]},
                {"type": "function_call", "call_id": "7", **AS_TEXT},
                {"type": "function_call_output", "call_id": "7", "output": "14:05"},
            ]
        },
        [ASK, CALL_7, RESULT | {"tool_call_id": "7"}],
    ),
    "Gemini": ({"systemInstruction": gemini("system", "Be brief."), "contents": GEMINI}, [SYSTEM, ASK, SAY]),
    "Gemini in a table": ({"contents": json.dumps(GEMINI)}, [ASK, SAY]),
    "Gemini's batch": (
        {
            "request": {
                "contents": [{"parts": [{"text": "Last ferry?"}]}],
                "config": {"system_instruction": "Be brief."},
            },
            "response": {"candidates": [{"content": GEMINI[1]}]},
        },
        [SYSTEM, ASK, SAY],
    ),
    "Gemini's call": (
        {
            "contents": [
                GEMINI[0],
                gemini(
                    "model",
                    {"text": "So.", "thought": True},
                    {"functionCall": {"name": "tide", "args": {"port": "Oban"}}},
                ),
                gemini("user", {"functionResponse": {"name": "tide", "response": {"at": 14}}}),
            ]
        },
        [ASK, CALL | {"reasoning_content": "So."}, RESULT | {"name": "tide", "content": '{"at": 14}'}],
    ),
    "contents that are no messages": ({"question": "Last ferry?", "contents": "A timetable"}, [ASK]),
    "parts with values": (
        [
            ASK,
            {
                "role": "assistant",
                "content": [{"type": "reasoning", "value": "So."}, {"type": "text", "value": "At nine."}],
            },
        ],
        [ASK, SAY | {"reasoning_content": "So."}],
    ),
    "several parts": (
        [ASK | {"content": [{"type": "text", "text": word} for word in "ab"]}],
        [ASK | {"content": "a\nb"}],
    ),
    "keys of the template's own": ([ASK | {"speaker_id": 3}], [ASK | {"speaker_id": 3}]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_row_gives_its_messages_whole(name):
    row, expected = LAYOUTS[name]
    assert to_conversation("here", row, {}).messages == expected


@pytest.mark.parametrize(
    "extra",
    [
        {"tools": [TOOL]},
        {"functions": [TOOL["function"]]},
        {"tools": [{"type": "function", **TOOL["function"]}]},
        {"tools": [{"name": "tide", "input_schema": {}}]},
        {"tools": [{"functionDeclarations": [TOOL["function"]]}]},
    ],
)
def test_a_request_brings_its_tools_and_template_arguments(extra):
    request = REQUEST | extra | {"reasoning_effort": "low", "extra_body": {"chat_template_kwargs": {"think": False}}}
    for key, mapping in (("request", {}), ("log", {"messages": "log.body.messages"})):
        row = to_conversation("here", {"id": 1, key: {"body": request}}, mapping)
        assert (row.tools, row.arguments) == ([TOOL], {"reasoning_effort": "low", "think": False})
        assert row.left_out == ["id", f"{key}.body.model", f"{key}.body.max_tokens"]


def test_a_requests_switches_reach_the_template():
    for off in (False, "FALSE"):
        row = to_conversation("here", REQUEST | {"tools": [TOOL], "tool_choice": "none", "enable_thinking": off}, {})
        assert (row.tools, row.arguments) == (None, {"enable_thinking": False})


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [ASK, SAY], "continue_final_message": True}, "continue_final_message"),
        ({"body": REQUEST | {"extra_body": {"add_generation_prompt": False}}}, "add_generation_prompt"),
        ({"messages": [ASK, SAY], "chat_template_kwargs": {"continue_final_message": True}}, "continue_final_message"),
        ([ASK, SAY | {"prefix": True}], "prefix"),
        (REQUEST | {"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"model": "m", "prompt": "def f(", "suffix": "return 1"}, "suffix"),
        ({"model": "m", "input": "And then?", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"messages": [ASK], "videos": ["map.mp4"]}, "'videos'"),
        ([ASK | {"audio": ["AA=="]}], "'audio'"),
        ({"contents": [gemini("user", "Where?", {"fileData": {"fileUri": "map.png"}})]}, "'filedata'"),
        ({"prompt": "Draw a map.", "answer": [{"type": "image", "image": "map.png"}]}, "'image'"),
    ],
    ids=range(11),
)
def test_what_changes_the_prompt_and_cannot_be_followed_is_refused_by_name(row, name):
    dropped = to_conversation("here", row, {})
    assert isinstance(dropped, Dropped) and str(dropped).startswith(f"{name}, which is not ")


def test_such_fields_are_harmless_at_their_defaults_and_in_a_data_sets_own_columns():
    row = {"prompt": "Last ferry?", "continue_final_message": "False", "add_generation_prompt": True, "suffix": "Jr."}
    assert to_conversation("here", row | {"images": []}, {}).messages == [ASK]
    assert to_conversation("here", row | {"image": "logo.png"}, {"prompt": "prompt"}).messages == [ASK]


def test_columns_take_dotted_paths():
    row = {"Ticket": {"notes": ["old", "Last ferry?"]}, "reply.text": "At nine.", "text": "x"}
    for path in ("ticket.notes.1", "ticket.notes[-1]"):
        read = to_conversation("here", row, {"prompt": path, "answer": "reply.text", "system": "sytsem"})
        assert (read.messages, read.left_out, read.missing) == ([ASK, SAY], ["text"], ["sytsem"])


@pytest.mark.parametrize(
    ("ticket", "path"), [({"text": None}, "ticket.text"), (None, "ticket.text"), (["a", None], "ticket[1]")]
)
def test_a_null_along_a_mapped_path_is_an_empty_row_and_no_error(ticket, path):
    assert str(to_conversation("here", {"id": 1, "ticket": ticket}, {"prompt": path})) == "no prompt"
    with pytest.raises(UserError, match="none of the mapped columns"):
        to_conversation("here", {"id": 1, "ticket": {"body": "Hi"}}, {"prompt": path})


def test_a_column_that_only_has_a_parts_name_is_left_out_unless_it_is_mapped():
    row = {"prompt": "Last ferry?", "history": "Opened in 1907", "response_format": "markdown"}
    assert to_conversation("here", row, {}).left_out == ["history", "response_format"]
    with pytest.raises(UserError, match="should be JSON"):
        to_conversation("here", row, {"history": "history"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [54, 71, 68]}, "token ids"),
        ({"turns": [54, 71]}, "token ids"),
        ({"request": REQUEST, "body": REQUEST}, "request and body could each be the request"),
        ({"log": REQUEST}, "no prompt was found among log.*data.columns.messages=<column>.<key>"),
        ({"prompt": str([ASK])}, "should be JSON"),
        ({"messages": [{"content": "Hi"}]}, "has no role"),
        ({"messages": [ASK], "tools": [{"name": "caf\udce9"}]}, "not UTF-8"),
    ],
    ids=range(7),
)
def test_what_would_be_misread_is_refused(row, message):
    with pytest.raises(UserError, match=f"here: .*{message}"):
        to_conversation("here", row, {})


def test_arrows_filler_does_not_reach_the_template(tmp_path):
    other = {"name": "fare", "arguments": {"age": 9}}
    rows = [{"messages": [ASK, CALL | {"tool_calls": [{"function": call}]}]} for call in (FUNCTION, other)]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "a.parquet")
    expected = [to_conversation("here", row, {}) for row in rows]
    assert list(read_conversations(Source(str(tmp_path / "a.parquet")))) == expected
    frame = table.to_pandas()
    for prompts in (table, frame.to_dict("records"), frame["messages"]):
        assert [to_conversation(*record, {}) for record in records_of(prompts)] == expected


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("a.jsonl", '{"prompt": "cut'),
        ("a.jsonl", '{"prompt": ['),
        ("a.jsonl", "[INFO] started"),
        ("a.jsonl", "2026-01-05 started"),
        ("a.jsonl", '{"other": 1}'),
        ("a.jsonl", json.dumps({"prompt": "a" * 3 * MAX_ROW_CHARACTERS})),
        ("a.json", '{"prompt": "a",,}'),
        ("a.csv", "a,b,c"),
        ("a.txt", "a" * 3 * MAX_ROW_CHARACTERS),
    ],
    ids=range(9),
)
def test_skipping_costs_only_the_broken_row(name, broken, tmp_path):
    first, last = (json.dumps({"text": text}) if ".json" in name else text for text in ("one", "two"))
    header = "text\n" if name == "a.csv" else ""
    (tmp_path / name).write_text(f"{header}{first}\n{broken}\n{last}\n")
    source = Source(str(tmp_path / name))
    rows = list(mix([source], 0, skip_broken=True))
    assert sorted(str(row) if isinstance(row, Dropped) else row.text for row in rows) == ["broken", "one", "two"]
    with pytest.raises(UserError, match=rf"{name}, line {2 + bool(header)}: .*data.on_error=skip"):
        list(mix([source], 0))


KEYS = st.sampled_from(
    [
        "messages",
        "role",
        "content",
        "user",
        "type",
        "text",
        "prompt",
        "tools",
        "history",
        "chosen",
        "body",
        "input",
        "tool_calls",
        "name",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | KEYS | st.sampled_from([ASK, SAY, CALL, "[", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@settings(max_examples=200)
@given(VALUES)
def test_any_json_is_a_row_or_a_user_error(value):
    with contextlib.suppress(UserError):
        assert isinstance(to_conversation("here", value, {}), Conversation | Dropped)


def test_evaluation_prompts_get_their_template_arguments(target):
    chat = Chat(make_tokenizer("{{ messages[0].content }} {{ tone }}"))
    rows = [{"body": {"messages": [ASK], "chat_template_kwargs": {"tone": "dry"}}}]
    (question,) = read_questions(EvalConfig(), chat, target.spec, rows)
    assert chat.decode(prompt_tokens(chat, question, question.messages)) == "Last ferry? dry"


# The commands


def data(cli, model_dir, folder, *words, status=0):
    return cli(
        "data", f"target.name={model_dir}", f"output_dir={folder}", "data.max_new_tokens=4", *words, status=status
    )


def test_the_summary_accounts_for_every_row_and_column(model_dir, tmp_path, cli):
    rows = [{"id": 1, "body": REQUEST}, {"id": 2, "body": REQUEST}, [ASK, {"role": "bing", "content": "Hi"}], {"x": 1}]
    path = write_rows(tmp_path / "a.jsonl", rows)
    columns = "Columns used: body.messages. Left out: id, body.model, body.max_tokens."
    assert columns in data(cli, model_dir, tmp_path, f"data.path={path}", "data.on_error=skip", "data.preview=true").err
    said = data(cli, model_dir, tmp_path, f"data.path={path}", "data.on_error=skip").err
    assert columns in said and "a.jsonl, line 4: no prompt" in said
    summary = draftsmith.Run(tmp_path).make_data()
    assert (summary.rows_kept, summary.rows_dropped) == (1, {"duplicate": 1, "unknown role 'bing'": 1, "broken": 1})
    assert (summary.columns_used, summary.notes) == (["body.messages"], {"the answer ends at data.max_new_tokens=4": 1})


def test_a_row_is_a_duplicate_also_of_one_whose_file_is_gone(model_dir, tmp_path, cli):
    (tmp_path / "logs").mkdir()
    monday = write_rows(tmp_path / "logs/1.jsonl", [{"prompt": "a", "answer": "x"}, {"prompt": "b"}])
    data(cli, model_dir, tmp_path, f"data.path={tmp_path}/logs")
    monday.unlink()
    write_rows(tmp_path / "logs/2.jsonl", [{"prompt": "a", "answer": "y"}, {"prompt": "c"}])
    assert "4 rows read, 3 kept, 1 dropped (1 duplicate)" in data(cli, model_dir, tmp_path).err


def test_the_templates_reason_reaches_the_user(tmp_path, model_dir, cli):
    tokenizer = make_tokenizer("{{ raise_exception('No system turn') }}")
    words = [f"data.path={write_rows(tmp_path / 'a.jsonl', [[SYSTEM, ASK]])}"]
    model = shutil.copytree(model_dir, tmp_path / "model")
    tokenizer.save_pretrained(model)
    for more in ([], ["data.preview=true"]):
        assert "No system turn" in data(cli, model, tmp_path / "run", *words, *more, status=2).err


def test_synthetic_prompts_are_announced_and_get_data_system(model_dir, tmp_path, cli):
    shown = data(cli, model_dir, tmp_path, "data.system=Be brief.", "data.preview=true")
    assert shown.out.startswith("<s>system\nBe brief.</s>\n<s>user\n") and "writes its own prompts" in shown.err
    assert (
        "In 2 rows, the prompt is synthetic"
        in data(cli, model_dir, tmp_path, "data.system=Be brief.", "data.rows=2").err
    )
    store = Store(tmp_path / "data")
    assert make_tokenizer().decode(store.read(store.entries[0]).tokens).startswith("<s>system\nBe brief.")
    assert "data.system differs" in data(cli, model_dir, tmp_path, "data.system=Other", "data.rows=3", status=2).err


@pytest.mark.parametrize(
    "word",
    [
        "data.batch_size=10000000",
        "data.on_error=ignore",
        "data.temperature=inf",
        "train.loss.depth_decay=1e300",
        "train.loss.depth_weights=[1,nan]",
        "train.feature_noise=nan",
        "data.server.url=http://127.0.0.1:80a/v1",
    ],
)
def test_absurd_settings_are_refused_by_name(word, model_dir, tmp_path, cli):
    assert word.partition("=")[0] in data(cli, model_dir, tmp_path, word, status=2).err

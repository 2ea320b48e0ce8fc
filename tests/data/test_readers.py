import csv
import gzip
import itertools
import json

import datasets
import pytest
from tiny import write_rows

from draftsmith import UserError
from draftsmith.data.config import Source
from draftsmith.data.readers import records
from draftsmith.data.readers.formats import Dropped
from draftsmith.data.readers.rows import MAX_ROW_CHARACTERS
from draftsmith.data.sources import mix, read_conversations

PAIRS = [("Hi, you; there", "Hello"), ("Two\nlines", 'Say "é"'), ("3", "4")]
CLEAN = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]
LAYOUTS = {
    "openai": lambda q, a: {
        "messages": [{"role": "user", "content": [{"type": "text", "text": q}]}, {"role": "assistant", "content": a}]
    },
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "capitals": lambda q, a: {"Messages": [{"Role": "USER", "Content": q}, {"ROLE": "Assistant", "content": a}]},
    "bare list": lambda q, a: [{"role": "user", "content": q}, {"role": "assistant", "content": a}],
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "question": lambda q, a: {"Question": q, "Answer": a},
}
ROWS = [LAYOUTS["completion"](*pair) for pair in PAIRS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
TABLE = 'prompt{0}completion\n"Hi, you; there"{0}Hello\n"Two\nlines"{0}"Say ""é"""\n3{0}4\n'
FILES = {
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "one line.jsonl": json.dumps(ROWS).encode(),
    "from jq.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS).encode(),
    "from pandas.json": json.dumps([row | {"score": float("nan"), "id": 2**80} for row in ROWS]).encode(),
    "lines.json": LINES.encode(),
    "marked.jsonl": b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n\r\n").encode(),
    "wide.jsonl": LINES.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "plain.csv": TABLE.format(",").encode(),
    "excel.CSV": (
        "\ufeffMy prompts;\r\n\r\n" + TABLE.format(";").replace("\n", "\r\n").replace("prompt", "Prompt ") + ";\r\n"
    ).encode(),
    "spaced.csv": TABLE.format(", ").encode(),
    "tabs.tsv": TABLE.format("\t").encode(),
}


def read(path, **options):
    return list(read_conversations(Source(str(path), **options)))


def messages(path, **options):
    return [row.messages for row in read(path, **options)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_detected(layout, tmp_path):
    assert messages(write_rows(tmp_path / "a.jsonl", [LAYOUTS[layout](*pair) for pair in PAIRS])) == CLEAN


@pytest.mark.parametrize("name", FILES)
def test_untidy_files_read_as_the_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert messages(tmp_path / name) == CLEAN


def test_parquet_saved_data_sets_folders_and_globs(tmp_path):
    data = datasets.Dataset.from_list([{"messages": turns} for turns in CLEAN])
    data.to_parquet(tmp_path / "both/a[1].parquet")
    data.save_to_disk(tmp_path / "saved")
    write_rows(tmp_path / "both/b.jsonl", ROWS)
    assert messages(tmp_path / "saved") == messages(tmp_path / "both/*.parquet") == CLEAN
    assert messages(tmp_path / "both") == CLEAN * 2
    assert messages(tmp_path) == CLEAN * 3  # A saved data set does not hide the files beside it.


def test_hub_names_go_to_datasets(monkeypatch):
    calls = []
    table = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: calls.append((args, options)) or table)
    assert messages("someone/chats", split="test", subset="en", streaming=True) == CLEAN
    assert calls == [(("someone/chats",), {"name": "en", "split": "test", "streaming": True})]


def test_column_mapping_text_and_tools(tmp_path):
    odd = write_rows(tmp_path / "odd.jsonl", [{"Ask": q, "said": a, "text": "ignored"} for q, a in PAIRS])
    assert messages(odd, columns={"prompt": "ask", "answer": "said"}) == CLEAN
    (tmp_path / "a.txt").write_text("one\n\ntwo\n")
    assert [row.text for row in read(tmp_path / "a.txt")] == ["one", "two"]
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    (row,) = read(
        write_rows(
            tmp_path / "t.jsonl", [{"system": "Be brief", "tools": [{"name": "f"}], "messages": [CLEAN[0][0], call]}]
        )
    )
    assert row.tools == [{"name": "f"}] and row.messages[0] == {"role": "system", "content": "Be brief"}
    assert row.messages[2]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


def test_spaces_around_a_category_do_not_make_another(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,category\na,geography\nb,geography \nc," "\n')
    assert [row.category for row in read(tmp_path / "a.csv")] == ["geography", "geography", None]


def test_unusable_rows_are_reported_not_lost(tmp_path):
    picture = {"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": "x"}]}]}
    rows = read(write_rows(tmp_path / "a.jsonl", [{"prompt": " "}, {"prompt": None}, picture, ROWS[0]]))
    assert [str(row) for row in rows if isinstance(row, Dropped)] == [
        "no prompt",
        "no prompt",
        "'video_url', which is not text",
    ]
    assert len(rows) == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": "cut', "line 4: this is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},\n', "line 3: the list is not closed"),
        ("a.jsonl", '\n{"prompt": "a", "question": "b"}', "line 2: prompt and question could each be"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: two keys differ only in letter case"),
        ("a.jsonl", '{"body": "a"}', "line 1: no prompt was found among body"),
        ("a.jsonl", "[54, 71]", "line 1: a message should be an object"),
        ("a.jsonl", b'{"prompt": "caf\xe9"}', "line 1: the text is not UTF-8"),
        ("a.jsonl", json.dumps({"prompt": "a" * 3 * MAX_ROW_CHARACTERS}), "line 1: the row is over the limit"),
        ("a.csv", "prompt,answer\na,b\nc,d,e\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", "prompt,image\na,iVBORw0K" + "A" * MAX_ROW_CHARACTERS, "line 2: the row is over the limit"),
        ("a.csv", "x,y\n1,2\n", "line 1: no header"),
        ("a.csv", "id,ticket\n1,Hi\n2,question\n3,Bye\n", "line 1: no header"),
        ("a.csv", 'id,ticket\n1,"Fill in:\nquestion;answer;score\nWhy;So;1"\n', "line 1: no header"),
        ("a.csv", "Define this\nprompt\nHi\n", "line 1: no header"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "a",,}]', "line 3: this is not valid JSON"),
        ("a.json", json.dumps([{"prompt": "a" * 3 * MAX_ROW_CHARACTERS}]), "line 1: the row is over the limit"),
        ("a.json", "[" * 99_000 + "]" * 99_000, "line 1: .* nested too deeply"),
        ("a.jsonl", LINES + '{"prompt": "a\tb"}', "line 4: .*control character at character 14 of the row"),
        ("a.jsonl", '{"prompt": ' + "[" * 900 + "]" * 900 + "}", "line 1: .* nested too deeply"),
        ("a.jsonl", '{"prompt": ' + "[" * 99_000 + "]" * 99_000 + "}", "line 1: .* nested too deeply"),
        ("a.csv", "prompt,tools\na," + "[" * 99_000 + "]" * 99_000, "line 2: .* nested too deeply"),
    ],
    ids=range(21),
)
def test_what_is_ambiguous_names_file_and_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{name}, {message}"):
        read(tmp_path / name)


def test_a_mix_follows_its_weights_and_ends_with_its_files(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": str(index)} for index in range(1500)])
    rows = list(mix([Source(str(path), weight=3), Source(weight=1)], seed=0))
    assert sorted(int(row.messages[0]["content"]) for row in rows if row) == list(range(1500))
    assert 0.2 < rows.count(None) / len(rows) < 0.3


@pytest.mark.parametrize("header", [["id", "prompt"], ["prompt"]])
@pytest.mark.parametrize(
    "cell",
    [
        "Fill in this table:\nquestion,answer\nWhat is 2+2,4",
        "Check this table:\n| Question | Answer |\n|---|---|\n| 2+2 | 4 |\nThanks",
        "Define: prompt; input; output",
    ],
)
def test_a_cell_that_looks_like_a_header_is_a_prompt(header, cell, tmp_path):
    prompts = ["First", cell, "Last"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [header, *([number, prompt][-len(header) :] for number, prompt in enumerate(prompts))]
        )
    assert [row.messages[0]["content"] for row in read(tmp_path / "a.csv")] == prompts


def test_a_title_that_could_be_the_header_of_one_column_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("Conversations\nMay\nid;prompt\n1;Hi\n")
    with pytest.raises(UserError, match="line 1 and line 3 could each be the header"):
        read(tmp_path / "a.csv")


def test_the_header_of_a_second_table_is_no_prompt(tmp_path):
    (tmp_path / "a.csv").write_text(2 * ("\ufeff" + TABLE.format(",")))
    rows = read(tmp_path / "a.csv")
    assert str(rows.pop(3)) == "the header again" and [row.messages for row in rows] == CLEAN * 2


@pytest.mark.parametrize(("name", "rows"), [("a.csv", "prompt\nHi\n"), ("a.txt", "Hi\n"), ("a.jsonl", LINES)])
def test_a_markdown_fence_is_refused_by_name(name, rows, tmp_path):
    (tmp_path / name).write_text(f"```text\n{rows}```\n")
    with pytest.raises(UserError, match="starts with a Markdown fence"):
        read(tmp_path / name)


def test_an_array_is_read_across_the_windows_that_hold_it(tmp_path):
    texts = [f"{number} " + "a" * 300_000 for number in range(12)]
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in texts], indent=1))
    assert [row.text for row in read(tmp_path / "a.json")] == texts


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "someone/chats"])
def test_the_start_of_the_stream_is_a_fair_sample_of_a_sorted_source(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers = [str(number) for number in range(6000)]
    (tmp_path / "a.txt").write_text("\n".join(numbers))
    (tmp_path / "a.csv").write_text("\n".join(["text", *numbers]))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_dict({"text": numbers}))
    first = [int(row.text) for row in itertools.islice(mix([Source(name)], seed=0), 200)]
    assert 80 < sum(number >= 3000 for number in first) < 120


def test_the_order_of_a_stores_rows_is_fixed_whatever_memory_holds(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("\n".join("abcdefghijk"))

    def order(**options):
        return "".join(row.text for row in mix([Source(str(tmp_path / "a.txt"))], seed=0, **options))

    assert order(whole=False) == "bjifkcdheag"  # as earlier releases numbered them
    assert order() == "bhjkgifdeac"
    monkeypatch.setattr(records, "FIRST_PASS_ROWS", 2)
    monkeypatch.setattr(records, "PASS_ROWS", 3)
    assert order() == "bhjkgifdeac"

"""Prompts that are handed over in memory."""

import itertools
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch

from draftsmith.data.given import records_of
from draftsmith.data.readers.finding import ListedSource
from draftsmith.data.readers.formats import to_conversation
from draftsmith.data.readers.records import read_records
from draftsmith.data.readers.rows import MAX_ROW_CHARACTERS
from draftsmith.errors import UserError

MESSAGES = [{"role": "user", "content": "Hi"}]


def test_strings_messages_and_rows_become_the_same_conversation():
    records = list(records_of(["Hi", MESSAGES, {"question": "Hi"}]))
    assert records == [
        ("prompts[0]", {"prompt": "Hi"}),
        ("prompts[1]", {"messages": MESSAGES}),
        ("prompts[2]", {"question": "Hi"}),
    ]
    assert [to_conversation(where, record, {}).messages for where, record in records] == [MESSAGES] * 3


def test_data_sets_and_their_columns_are_read():
    table = datasets.Dataset.from_dict({"prompt": ["a", "b"]})
    for prompts in (table, table.to_iterable_dataset(), table["prompt"], table.to_pandas()["prompt"]):
        assert [record for _, record in records_of(prompts)] == [{"prompt": "a"}, {"prompt": "b"}]


def test_prompts_are_read_only_when_asked_for():
    numbers = itertools.count()
    records = records_of(str(number) for number in numbers)
    assert next(records) == ("prompts[0]", {"prompt": "0"})
    assert next(numbers) == 1


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("Hi", "one string.*in a list"),
        (Path("prompts.jsonl"), "data.path=prompts.jsonl"),
        ({"prompt": "Hi"}, "one dict"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"prompt": ["a"]})), r"splits \(train\)"),
        (pd.DataFrame({"prompt": ["a"]}), "DataFrame.*to_dict"),
        (3, "of type int"),
        (MESSAGES, r"prompts\[0\] is one message"),
        ([1, 2], r"prompts\[0\] holds token ids"),
        (["Hi", [1, 2]], r"prompts\[1\] holds token ids"),
        (torch.ones(2, 3, dtype=torch.long), "token ids"),
        ([["a", "b"]], "not of messages"),
        (["Hi", None], r"prompts\[1\] is of type NoneType"),
        (["x" * (MAX_ROW_CHARACTERS + 1)], r"prompts\[0\]: the row is over the limit"),
        ([], "empty"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_mistakes_name_their_fix(prompts, message):
    with pytest.raises(UserError, match=message):
        list(records_of(prompts))


def test_given_files_are_read_in_their_order(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    records = read_records(ListedSource(str(tmp_path), files=[tmp_path / "c.txt", tmp_path / "a.txt"]))
    assert [record()["text"] for _, record, _ in records] == ["c", "a"]

"""Constrained decoding and log-probabilities."""

import json
import re

import jsonschema
import pytest
import torch
from conftest import PINNED
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from pydantic import BaseModel
from scripted import Oracle
from tiny import STOP, TEMPLATE, make_head, make_target, make_tokenizer

import draftsmith
from draftsmith.data.store import Store
from draftsmith.engine.grammar import JSON_LAYOUT, compiler_for
from draftsmith.engine.params import SamplingParams
from draftsmith.heads.folder import save_head
from draftsmith.spec.drafters.weights import DrafterWeights

PROMPT = [5, 9, 17, 5, 9, 17, 40, 41, 5, 9, 80, 3]
PROPERTIES = {
    "name": {"type": "string", "maxLength": 5},
    "kind": {"enum": ["animal", "animate", "plant"]},
    "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}


def load(target, template=TEMPLATE, **options):
    return draftsmith.load(target.model, tokenizer=make_tokenizer(template), **options)


@torch.no_grad()
def by_transformers(target):
    """Greedy tokens under llguidance's masks, and the log-probabilities that each was chosen from."""
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, JSON_LAYOUT)
    matcher = LLMatcher(from_tokenizer(target.chat.tokenizer), grammar)
    tokens, logprobs = [], []
    while STOP not in tokens:
        logits = target.model(torch.tensor([PROMPT + tokens])).logits[0, -1]
        logits[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
        logprobs.append(logits.log_softmax(-1))
        tokens.append(int(logits.argmax()))
        matcher.consume_token(tokens[-1])
    return tokens, logprobs


def test_tokens_and_logprobs_are_those_of_transformers_under_the_masks(target, monkeypatch):
    tokens, expected = by_transformers(target)
    monkeypatch.setattr(DrafterWeights, "drafter", lambda *_: Oracle(PROMPT + tokens, rank=1))
    answer = load(target, lookup=True, nodes=16).generate(PROMPT, json_schema=SCHEMA, logprobs=3)
    assert answer.tokens == tokens
    assert answer.acceptance_length > 4
    for token, found, row in zip(tokens, answer.logprobs, expected, strict=True):
        assert found.chosen == pytest.approx(float(row[token]), abs=1e-3)
        top = {int(id_): float(value) for value, id_ in zip(*row.topk(3), strict=True) if value.isfinite()}
        assert found.top == pytest.approx(top, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"nodes": 12}), ("llama", {"nodes": 6, "tree": "chain"}), ("qwen3_5_text", {"nodes": 8})],
)
def test_drafts_keep_to_the_grammar_and_change_nothing(kind, options, tmp_path):
    target = make_target(kind)
    save_head(make_head(target, "eagle3"), tmp_path)
    plain, drafting = load(target), load(target, head=tmp_path, lookup=True, **options)
    prompts = [PROMPT[:length] for length in (3, 7, 12)]
    for sampling in ({}, {"temperature": 1.0, "seed": 1}, {"temperature": 0.7, "seed": 2, "top_k": 5}):
        answers = drafting.generate_batch(prompts, json_schema=SCHEMA, **sampling)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer.tokens == plain.generate(prompt, json_schema=SCHEMA, **sampling).tokens
            jsonschema.validate(json.loads(answer.text), SCHEMA)
            assert answer.sources.count("grammar") > 10

    done = []
    for round_ in answer.passes:
        paths = []
        for token, parent in zip(round_.tree.tokens, round_.tree.parents, strict=True):
            paths.append([] if parent < 0 else [*paths[parent], token])
        matcher = compiler_for(target).grammar(SamplingParams(json_schema=SCHEMA), []).matcher
        assert all(matcher.validate_tokens(done + path) == len(done + path) for path in paths)
        done += round_.tokens


def test_a_regex_and_a_pydantic_model(target):
    class Verdict(BaseModel, extra="forbid"):
        guilty: bool

    decoder = load(target, lookup=True, nodes=8)
    for pattern in (r"\d{3}/(é|ü){2}-end", r"^[ab]{4}$"):
        assert re.fullmatch(pattern, "".join(decoder.stream(PROMPT, temperature=1.0, regex=pattern)))
    Verdict.model_validate_json(decoder.generate(PROMPT, json_schema=Verdict).text)


def test_the_grammar_starts_after_a_thought(target):
    thinking = TEMPLATE.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")

    def allows(template, text):
        decoder = load(target, template)
        chat = decoder._target.chat
        matcher = compiler_for(decoder._target).grammar(SamplingParams(regex="yes"), chat.prompt_tokens("?")).matcher
        return matcher.consume_tokens(chat.encode(text)) and matcher.is_accepting()

    assert allows(thinking, "yes") and allows(thinking, "<think>no < maybe</think>\n\nyes")
    assert not allows(thinking, "<think>no</think>no") and not allows(TEMPLATE, "<think></think>yes")
    opened = thinking.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    assert allows(opened, "no</think>yes") and not allows(opened, "yes")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{"}, "cannot be read as JSON"),
        ({"json_schema": [1]}, "no JSON object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"const": "a" * 100_000}}, "100,000 characters"),
        ({"json_schema": {"type": "object", "properties": dict.fromkeys(range(700), True)}}, "max is 2000"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a", "json_schema": {}}, "only one"),
        ({"logprobs": 21}, "from 0 to 20"),
    ],
)
def test_what_cannot_be_kept_to_is_refused(target, options, message):
    with pytest.raises(draftsmith.UserError, match=message):
        load(target).generate(PROMPT, **options)


def test_a_run_makes_data_trains_and_evaluates_under_a_schema(model_dir, target, tmp_path, cli):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    words = [f"target.name={model_dir}", f"output_dir={tmp_path / 'run'}", *PINNED]
    sizes = ["data.rows=6", "train.max_steps=2", "train.batch_tokens=128"]
    cli("train", *words, *sizes, f"data.json_schema={tmp_path / 'schema.json'}")
    store = Store(tmp_path / "run/data")
    for document in map(store.read, store.entries):
        jsonschema.validate(json.loads(target.chat.decode(document.tokens[document.last_answer.start :])), SCHEMA)
    assert "data.regex differs" in cli("data", *words, "data.json_schema=null", "data.regex=a+", status=2).err

    run = draftsmith.Run(tmp_path / "run", settings={"eval.json_schema": SCHEMA, "tree.nodes": 8})
    (entry,) = run.evaluate(["One", "Two"]).results
    assert entry.identical_to_generate == 2 and entry.acceptance_length > 2
    assert cli("generate", *words, "tree.nodes=4", "prompt=Hi", "generate.regex=yes").out == "yes\n"

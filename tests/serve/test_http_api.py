import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import httpx
import openai
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from serving import ENDLESS, INTERCEPTED, ask, connect, intercept, metric, serving, wait_for
from tiny import STOP, TEMPLATE, reference, save_model

from draftsmith.errors import UserError
from draftsmith.serve.config import ServeConfig
from draftsmith.serve.prepare import ServedModel
from draftsmith.serve.response_format import find_response_format
from draftsmith.serve.server import REQUEST_SECONDS, bound_socket
from draftsmith.target.source import ModelSource

PROMPTS = ["Hello", "Why is the sky blue?", "abc abc abc abc", "é 日本語", "a" * 200, "One more"]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '<call>{"name": "weather", "arguments": {"city": "Zürich"}}</call>'
RESPONSE_TEMPLATE = {
    "start_anchor": "<s>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"\s*<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}


@pytest.fixture(scope="module")
def served(trained):
    with serving(f"output_dir={trained}", "serve.max_sequences=3", "serve.max_queue=9") as served:
        yield served


@pytest.fixture(scope="module")
def parsing(tmp_path_factory):
    """Its template opens the reasoning if it is told to `ponder`."""
    folder = tmp_path_factory.mktemp("parsing")
    save_model(folder / "model", template=TEMPLATE + "{% if ponder %}<think>{% endif %}")
    (folder / "response.json").write_text(json.dumps(RESPONSE_TEMPLATE))
    with serving(f"target.name={folder / 'model'}", f"serve.response_template={folder / 'response.json'}") as served:
        yield served


@pytest.fixture
def slow(monkeypatch):
    intercept(monkeypatch, lambda length: time.sleep(0.02))


@pytest.fixture
def script(monkeypatch, target):
    def make_it_say(text):
        tokens = [*target.chat.encode(text), STOP]
        intercept(monkeypatch, tokens.__getitem__)

    return make_it_say


def expected(target, prompt, length=24, **options):
    return reference(target.model, target.chat.prompt_tokens(prompt), length, **options)


def streamed_text(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_requests_at_once_each_get_what_the_model_would_say(served, target):
    def both_ways(prompt):
        return ask(served, prompt), list(ask(served, prompt, stream=True, stream_options={"include_usage": True}))

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(both_ways, PROMPTS))
    for prompt, (whole, chunks) in zip(PROMPTS, replies, strict=True):
        tokens = expected(target, prompt)
        assert whole.choices[0].message.content == streamed_text(chunks) == target.chat.decode(tokens)
        reason = "stop" if tokens[-1] == STOP else "length"
        assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == reason
        assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices == []
        for usage in (whole.usage, chunks[-1].usage):
            assert (usage.prompt_tokens, usage.completion_tokens) == (
                len(target.chat.prompt_tokens(prompt)),
                len(tokens),
            )
        # The client does not check what it is sent, unless it is asked to.
        type(whole).model_validate(whole.to_dict())
        type(chunks[0]).model_validate(chunks[0].to_dict())
        assert "warnings" not in whole.to_dict()


@pytest.mark.filterwarnings("ignore:deprecated")  # so OpenAI calls this route
def test_completions_take_texts_tokens_and_batches_without_a_template(served, target):
    tokens = [target.chat.encode(text) for text in ("Once", "Twice upon")]
    texts = [target.chat.decode(reference(target.model, prompt, 16)) for prompt in tokens]
    create = served.client.completions.create
    assert create(model="tiny", prompt="Once", temperature=0).choices[0].text == texts[0]
    chunks = create(model="tiny", prompt=tokens[1], temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[1]
    batch = create(model="tiny", prompt=tokens, temperature=0, n=2)
    assert [(choice.index, choice.text) for choice in batch.choices] == list(enumerate(texts[i // 2] for i in range(4)))
    assert batch.usage.prompt_tokens == 14


def test_a_seed_gives_the_same_text_alone_and_among_others(served):
    def sample(seed):
        return ask(served, temperature=1.0, seed=seed).choices[0].message.content

    alone = [sample(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(4))) == alone
    assert len(set(alone)) == 4
    assert [choice.message.content for choice in ask(served, temperature=1.0, seed=1, n=3).choices] == alone[1:]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"logit_bias": {"0": 6, "70": -100}}, {"sequence_bias": [[[0], 6.0], [[70], -100.0]]}),
        ({"repetition_penalty": 3}, {"repetition_penalty": 3.0}),
        ({"logit_bias": {STOP: 100}, "min_tokens": 5}, {"sequence_bias": [[[STOP], 100.0]], "min_new_tokens": 5}),
        ({"logit_bias": {STOP: 3}, "ignore_eos": True}, {"sequence_bias": [[[STOP], 3.0]], "eos_token_id": None}),
        ({"temperature": 5, "min_p": 1}, {}),
        ({"temperature": 5, "top_k": 1}, {}),
        ({"temperature": 5, "top_p": 1e-6, "top_k": -1}, {}),
    ],
    ids=str,
)
def test_sampling_fields_act_as_in_transformers(ours, theirs, served, target):
    tokens = expected(target, "Hello", **theirs)
    assert not theirs or tokens != expected(target, "Hello")
    assert "ignore_eos" not in ours or STOP in tokens[:-1]
    reply = ask(served, extra_body=ours)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (
        target.chat.decode(tokens),
        len(tokens),
    )


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, -0.7), (-2, 0.9)])
def test_presence_and_frequency_penalties_follow_openais_formula(presence, frequency, served, target):
    prompt = target.chat.prompt_tokens("Hello")

    def penalise(input_ids, scores):
        penalties = torch.zeros_like(scores)
        for token, count in Counter(input_ids[0, len(prompt) :].tolist()).items():
            penalties[0, token] = presence + count * frequency
        return scores - penalties

    tokens = expected(target, "Hello", 48, logits_processor=[penalise])
    assert tokens != expected(target, "Hello", 48)
    reply = ask(served, max_tokens=48, presence_penalty=presence, frequency_penalty=frequency)
    assert reply.choices[0].message.content == target.chat.decode(tokens)


@pytest.mark.parametrize(("max_tokens", "text", "reason"), [(99, "né ENa ", "stop"), (6, "né EN", "length")])
def test_no_part_of_a_stop_string_is_sent(max_tokens, text, reason, served, script):
    script("né ENa END more")
    options = {"stop": ["END", "never"], "max_tokens": max_tokens, **INTERCEPTED}
    (choice,) = ask(served, **options).choices
    chunks = list(ask(served, stream=True, **options))
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    assert (streamed_text(chunks), chunks[-1].choices[0].finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("said", "options", "reasoning", "content", "calls", "reason"),
    [
        (f"<think>Hm.</think>\n\nLooking.\n{CALL}\n{CALL}", {}, "Hm.", "Looking.", 2, "tool_calls"),
        (f"{CALL}\n{CALL}", {"parallel_tool_calls": False}, "", "", 1, "tool_calls"),
        ("Hm.</think>1 < 2", {"extra_body": {"chat_template_kwargs": {"ponder": True}}}, "Hm.", "1 < 2", 0, "stop"),
        (f"So {CALL}", {"max_tokens": 20}, "", f"So {CALL}"[:20], 0, "length"),
        (f"{CALL}\n<call>{{oops}}</call> on", {}, "", "\n<call>{oops}</call> on", 1, "tool_calls"),
        ("<think>Hm.</think><call>[1]</call>", {}, "Hm.", "<call>[1]</call>", 0, "stop"),
        (CALL, {"tool_choice": "none"}, "", CALL, 0, "stop"),
        (CALL, {"tools": []}, "", CALL, 0, "stop"),
    ],
    ids=["all parts", "one call", "opened by the template", "cut off", "malformed", "no function", "none", "no tools"],
)
def test_reasoning_and_tool_calls_are_split_off(said, options, reasoning, content, calls, reason, parsing, script):
    script(said)
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "temperature": 0}
    request |= options | INTERCEPTED
    # The client's own code joins the pieces of the stream.
    joined = ChatCompletionStreamState()
    for chunk in parsing.client.chat.completions.create(stream=True, **request):
        joined.handle_chunk(chunk)
    for reply in (parsing.client.chat.completions.create(**request), joined.current_completion_snapshot):
        (choice,) = reply.choices
        message = choice.message
        assert (getattr(message, "reasoning_content", ""), message.content or "") == (reasoning, content)
        made = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
        assert (made, choice.finish_reason) == ([("weather", {"city": "Zürich"})] * calls, reason)
        assert len({call.id for call in message.tool_calls or []}) == calls


def test_a_model_of_unknown_markup_is_read_by_the_commonest_and_says_so(served, script):
    script('<think>Hm.</think><tool_call>{"name": "weather", "arguments": {}}</tool_call>')
    reply = ask(served, tools=TOOLS, max_tokens=99, **INTERCEPTED)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls[0].function.name) == ("Hm.", None, "weather")
    assert "serve.response_template" in reply.warnings[0]


@pytest.mark.parametrize(
    ("fields", "last_fields", "theirs"),
    [
        ({"continue_final_message": True, "add_generation_prompt": False}, {}, {"continue_final_message": True}),
        ({}, {"prefix": True}, {"continue_final_message": True}),
        ({"add_generation_prompt": False}, {}, {}),
    ],
    ids=str,
)
def test_a_request_chooses_how_its_prompt_ends(fields, last_fields, theirs, served, target):
    messages = [{"role": "user", "content": "Rivers?"}, {"role": "assistant", "content": "Nile, "} | last_fields]
    prompt = target.chat.tokenizer.apply_chat_template(messages, **theirs).input_ids
    request = {"messages": messages, "max_tokens": 12, "temperature": 0} | fields
    reply = served.http.post("/v1/chat/completions", json=request).json()
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["choices"][0]["message"]["content"] == target.chat.decode(reference(target.model, prompt, 12))


def test_stop_strings_count_only_after_min_tokens(served, target):
    (letter,) = target.chat.encode("a")
    options = {"logit_bias": {letter: 100}, "stop": "a", "extra_body": {"min_tokens": 10}}
    reply = ask(served, **options)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("a" * 10, 11)
    assert streamed_text(ask(served, stream=True, **options)) == "a" * 10


def test_a_conversation_with_tools_reaches_the_template_in_its_own_form(served, target):
    def conversation(role, content, arguments, silence):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [
            {"role": role, "content": "Be brief."},
            {"role": "user", "content": content},
            {"role": "assistant", "content": silence, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ]

    sent = conversation("developer", [{"type": "text", "text": text} for text in "ab"], '{"city": "Oslo"}', None)
    meant = conversation("system", "a\nb", {"city": "Oslo"}, "")
    for tool_choice, tools in (("auto", TOOLS), ("none", None)):
        prompt = target.chat.tokenizer.apply_chat_template(meant, tools, add_generation_prompt=True).input_ids
        options = {"tools": TOOLS, "tool_choice": tool_choice, "max_completion_tokens": 8, "temperature": 0}
        reply = served.client.chat.completions.create(model="tiny", messages=sent, **options)
        assert reply.usage.prompt_tokens == len(prompt)
        assert reply.choices[0].message.content == target.chat.decode(reference(target.model, prompt, 8))
        assert ("serve.response_template" in str(reply.to_dict().get("warnings"))) == bool(tools)


def test_what_has_no_effect_is_reported_and_nulls_are_not(served, caplog):
    harmless = {"logprobs": None, "stop": None, "user": "u", "top_logprobs": 0, "response_format": {"type": "text"}}
    harmless |= {"mirostat": 0, "stop_token_ids": [], "skip_special_tokens": True, "repeat_penalty": 1.0}
    assert "warnings" not in ask(served, model="", extra_body=harmless | {"trace": None}).to_dict()
    options = {"store": True, "reasoning_effort": "low", "extra_body": {"trace\nError: forged": 2}}
    first_chunk, *_ = ask(served, stream=True, **options)
    for reply in (ask(served, **options), first_chunk):
        assert reply.model == "tiny" and len(reply.warnings) == 3
        assert all(word in str(reply.warnings) for word in ("store", "reasoning_effort", "trace"))
    assert caplog.text.count("forged") == 1 and "\nError" not in caplog.text


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        (b"{", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "JSON object"),
        (b'{"messages": [{"role": "user"}], "temperature": NaN}', 400, "temperature"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "usr", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [1]}]}, 400, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, 400, "input_audio"),
        ({"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, 400, "images"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, 400, "function_call"),
        ({"model": "gpt-9"}, 404, "has only tiny"),
        ({"tools": [{"function": WEATHER | {"strict": True, "parameters": {"not": {}}}}]}, 400, "not"),
        ({"documents": [{"text": "a"}]}, 400, "takes no documents"),
        ({"continue_final_message": True, "add_generation_prompt": True}, 400, "Choose one"),
        ({"chat_template": "mine"}, 400, "does not support chat_template"),
        ({"stop_token_ids": [5]}, 400, "does not support stop_token_ids"),
        ({"skip_special_tokens": False}, 400, "does not support skip_special_tokens"),
        ({"truncate_prompt_tokens": 5}, 400, "does not support truncate_prompt_tokens"),
        ({"mirostat": 2}, 400, "does not support mirostat"),
        ({"prompt": "a", "tools": TOOLS}, 400, "does not support tools"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, 400, "maximum context length is 512"),
        ({"messages": [{"role": "user", "content": "a" * 400_000}]}, 413, "maximum context length is 512"),
        ({"max_tokens": 500}, 400, "Lower max_tokens to 488"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": 2}, 400, "top_p"),
        ({"seed": 2**70}, 400, "seed"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"logit_bias": {"259": 1}}, 400, "outside the vocabulary"),
        ({"logit_bias": {"-1": 1}}, 400, "logit_bias"),
        ({"stop": ["a"] * 65}, 400, "stop: List should have at most 64"),
        ({"stop": "a" * 1025}, 400, "at most 1024 characters"),
        ({"n": 7}, 400, "a request may have 6"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"response_format": {"type": "json_schema"}}, 400, '"json_schema": {"schema"'),
        ({"response_format": {"type": "json_object", "schema": {"uniqueItems": True}}}, 400, "uniqueItems"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 3}, 400, "Leave out min_tokens"),
        ({"response_format": {"type": "json_object"}, "continue_final_message": True}, 400, "a whole answer"),
        ({"regex": "(" + "a" * 400}, 400, "Simplify it"),
        ({"tool_choice": "required"}, 400, "no such function"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "rain"}}}, 400, "asks for 'rain'"),
        ({"tools": TOOLS, "tool_choice": "any"}, 400, "'auto', 'none' or 'required'"),
        ({"chat_template_kwargs": {"chat_template": "mine"}}, 400, "is not one"),
        ({"prompt": "a", "prompt_logprobs": 0}, 400, "does not support prompt_logprobs"),
        ({"prompt": [1, 259]}, 400, "outside the vocabulary of tiny."),
        ({"prompt": ["a", ""]}, 400, "empty"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_wrong_request_gets_an_error_that_names_its_fault(fields, status, words, served):
    is_chat = not isinstance(fields, dict) or "prompt" not in fields
    route = "/v1/chat/completions" if is_chat else "/v1/completions"
    if isinstance(fields, dict):
        messages = {"messages": [{"role": "user", "content": "Hello"}]} if is_chat else {}
        fields = json.dumps(messages | {"stream": True} | fields)
    response = served.http.post(route, content=fields)
    error = response.json()["error"]
    assert response.status_code == status and words in error["message"] and len(error["message"]) < 300
    assert error.keys() == {"message", "type", "param", "code"}


def test_other_routes(served):
    assert served.http.get("/health").status_code == served.http.head("/health").status_code == 200
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only tiny"):
        served.client.models.retrieve("other/model")
    with pytest.raises(openai.NotFoundError, match="This server has POST /v1/chat"):
        served.client.embeddings.create(model="tiny", input="a")
    from_a_page = {"origin": "null", "content-type": "text/plain"}
    assert served.http.post("/v1/completions", content='{"prompt": "a"}', headers=from_a_page).status_code == 415


@pytest.mark.parametrize(
    ("host", "status"), [("localhost:1", 200), ("[::1]:1", 200), ("rebound.example", 403), ("[", 403)]
)
def test_without_a_key_only_localhost_is_answered(host, status, served):
    assert served.http.get("/v1/models", headers={"host": host}).status_code == status


def test_the_metrics_count_tokens_and_acceptance(served):
    names = ["draftsmith_generated_tokens", "draftsmith_prompt_tokens", "vllm:spec_decode_num_drafts"]
    names += ["vllm:spec_decode_num_accepted_tokens", "vllm:spec_decode_num_accepted_tokens_per_pos"]
    before = [metric(served, f"{name}_total") for name in names]
    usage = ask(served, logit_bias={"65": 100}).usage  # lookup soon guesses this
    generated, prompt, rounds, accepted, by_position = (
        metric(served, f"{name}_total") - earlier for name, earlier in zip(names, before, strict=True)
    )
    assert (generated, prompt) == (usage.completion_tokens, usage.prompt_tokens)
    assert 0 < accepted == by_position == generated - 1 - rounds
    assert metric(served, "draftsmith_acceptance_length") > 1


def test_a_full_queue_refuses_and_clients_that_leave_free_it(served, slow):
    aborted = metric(served, "draftsmith_answers_total", reason="abort")
    with ask(served, stream=True, n=6, **ENDLESS), ask(served, stream=True, n=5, **ENDLESS):
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            ask(served, n=2)
        with pytest.raises(openai.APITimeoutError):
            ask(served, timeout=0.3, **ENDLESS)  # it leaves from the queue
    wait_for(lambda: metric(served, "draftsmith_answers_total", reason="abort") == aborted + 12)
    with pytest.raises(openai.APITimeoutError):
        ask(served, timeout=0.3, **ENDLESS)  # and this one from the batch
    wait_for(lambda: metric(served, "draftsmith_answers_total", reason="abort") == aborted + 13)
    wait_for(lambda: metric(served, "draftsmith_running") == metric(served, "draftsmith_waiting") == 0)
    assert len(ask(served, n=6, max_tokens=2).choices) == 6


def test_the_largest_request_leaves_room_for_others(served, slow):
    ended = metric(served, "draftsmith_answers_total")
    with ask(served, stream=True, n=6, **ENDLESS):
        assert ask(served, max_tokens=2).usage.completion_tokens == 2
        assert metric(served, "draftsmith_answers_total") == ended + 1
    wait_for(lambda: metric(served, "draftsmith_answers_total") == ended + 7)


HALF_A_REQUEST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"


def test_a_request_has_a_deadline_to_arrive_and_its_answer_has_none(served, monkeypatch, slow):
    monkeypatch.setattr("draftsmith.serve.server.REQUEST_SECONDS", 0.5)
    for sent in (b"", HALF_A_REQUEST[:9], HALF_A_REQUEST):
        with connect(served, sent) as client:
            assert client.recv(1) == b""
    assert ask(served, **ENDLESS | {"max_tokens": 50}).usage.completion_tokens == 50


def test_unfinished_requests_are_limited_in_number(served, monkeypatch):
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(connect(served, HALF_A_REQUEST)) for _ in range(12)]
        wait_for(lambda: served.http.post("/v1/completions", json={}).status_code == 429)
        monkeypatch.setattr("draftsmith.serve.server.MOST_INCOMPLETE", 4)
        monkeypatch.setattr("draftsmith.serve.server.BURST_SECONDS", 0)
        stack.enter_context(connect(served))
        oldest.settimeout(REQUEST_SECONDS / 2)
        assert oldest.recv(1) == b""
        wait_for(lambda: served.http.post("/v1/completions", json={}).status_code == 400)


def test_a_request_that_fails_on_the_way_harms_no_other(served, target, monkeypatch):
    intercept(monkeypatch, lambda length: 1 / (3 - length) and None)
    good = ask(served, stream=True, max_tokens=100, extra_body={"ignore_eos": True})
    with pytest.raises(openai.APIError, match="division by zero"):
        list(ask(served, stream=True, **INTERCEPTED))
    assert streamed_text(good) == target.chat.decode(expected(target, "Hello", 100, eos_token_id=None))


def test_a_pass_that_fails_takes_only_its_own_requests(served, target, monkeypatch, slow):
    def run_out_of_memory(batch):
        raise torch.OutOfMemoryError("about another request")

    running = [ask(served, stream=True, **ENDLESS) for _ in range(3)]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, served)
        wait_for(lambda: metric(served, "draftsmith_running") == 3 and metric(served, "draftsmith_waiting") == 1)
        monkeypatch.setattr(served.server.worker.engine.runner, "run", run_out_of_memory)
        for stream in running:
            with pytest.raises(openai.APIError, match="log has the cause"):
                list(stream)
    assert waiting.result().choices[0].message.content == target.chat.decode(expected(target, "Hello"))


def test_a_small_cache_bounds_the_context_and_is_shared_out(trained, target):
    with serving(f"output_dir={trained}", "serve.cache_tokens=200") as served, ThreadPoolExecutor(4) as pool:
        with pytest.raises(openai.BadRequestError, match="context length is 200"):
            ask(served, "a" * 200)
        prompts = PROMPTS[:4]
        replies = pool.map(lambda text: ask(served, text, max_tokens=None, extra_body={"ignore_eos": True}), prompts)
        for prompt, reply in zip(prompts, list(replies), strict=True):
            tokens = expected(target, prompt, 200 - reply.usage.prompt_tokens, eos_token_id=None)
            assert (reply.choices[0].message.content, reply.usage.total_tokens) == (target.chat.decode(tokens), 200)


def cached_tokens(served, salt):
    usage = ask(served, "Twice the same", extra_body={"cache_salt": salt}).usage
    assert usage.prompt_tokens == 33
    return usage.prompt_tokens_details.cached_tokens


def test_only_requests_with_one_salt_share_the_prefix_cache(served):
    assert [cached_tokens(served, salt) for salt in (None, None, "a", "b", "a", None)] == [0, 0, 0, 0, 32, 0]


def test_a_server_for_one_team_shares_its_cache_and_answers_any_host_under_its_folders_name(model_dir):
    words = [f"target.name={model_dir}", "serve.share_cache=true", "serve.allow_open=true", "serve.model_name=null"]
    with serving(*words) as served:
        assert [cached_tokens(served, salt) for salt in (None, None, "a")] == [0, 32, 0]
        (model,) = served.http.get("/v1/models", headers={"host": "proxy.example"}).json()["data"]
        assert model["id"] == ask(served, model=str(model_dir)).model == model_dir.name


def test_the_model_id_names_the_adapter_and_no_path(target):
    spec = replace(target.spec, name="org/model + /home/someone/week-2", adapter="/home/someone/week-2")
    llm = SimpleNamespace(target=SimpleNamespace(spec=spec, chat=target.chat))
    assert ServedModel(llm, ServeConfig(), 64, find_response_format(target.chat, None)).name == "org/model+week-2"


def test_a_public_address_needs_a_key_or_a_waiver(monkeypatch):
    monkeypatch.setattr(socket, "socket", MagicMock())  # so nothing is bound
    with pytest.raises(UserError, match=r"serve\.allow_open=true"), bound_socket(ServeConfig(host="0.0.0.0")):
        pass
    socket.socket.assert_not_called()
    for guard in ({"allow_open": True}, {"api_key_env": "KEY"}):
        with bound_socket(ServeConfig(host="0.0.0.0", **guard)) as listener:
            listener.bind.assert_called_with(("0.0.0.0", 8000))


def test_a_key_guards_the_api_and_stopping_lets_requests_end(model_dir, monkeypatch, slow):
    monkeypatch.setenv("THE_KEY", "secret")
    monkeypatch.setattr("draftsmith.serve.server.GRACE_SECONDS", 1.5)
    with serving(f"target.name={model_dir}", "serve.api_key_env=THE_KEY") as served:
        for call in (served.client.models.list, lambda: ask(served)):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert served.http.get("/v1/models").status_code == 401
        assert served.http.get("/health").status_code == 200
        served.client.api_key = "secret"
        endless = ask(served, stream=True, **ENDLESS)
        short = ask(served, stream=True, **ENDLESS | {"max_tokens": 6})
        served.server.stop()
        assert served.http.get("/health").status_code == 503
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{served.server.url}/health", trust_env=False)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("serve.port=TAKEN", "Choose another serve.host or serve.port"),
        ("serve.port=70000", "from 0 to 65535"),
        ("serve.api_key_env=NO_SUCH_VARIABLE", "is not set"),
        ("serve.response_template=absent.json", "Could not read absent.json"),
        ("serve.response_template=MODEL/config.json", "refuses the response template"),
        ("serve.record=MODEL", "holds files of yours"),
        ("serve.record=MODEL/config.json", "holds files of yours"),
        ("serve.record=TRAINED/data", "no server recorded"),
    ],
)
def test_mistakes_show_before_the_model_is_loaded(word, message, model_dir, trained, cli, monkeypatch):
    monkeypatch.setattr(ModelSource, "load_model", None)
    files = set(model_dir.iterdir())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        word = word.replace("TAKEN", str(taken.getsockname()[1]))
        word = word.replace("MODEL", str(model_dir)).replace("TRAINED", str(trained))
        assert message in cli("serve", f"target.name={model_dir}", "serve.port=0", word, status=2).err
    assert set(model_dir.iterdir()) == files

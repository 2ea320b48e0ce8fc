import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from serving import INTERCEPTED, ask, intercept, metric, serving, wait_for
from tiny import STOP, TEMPLATE, reference, save_model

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
ENDLESS = {"max_tokens": 400, "extra_body": {"ignore_eos": True}, **INTERCEPTED}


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
        ("<call>[1]</call>", {}, "", "<call>[1]</call>", 0, "stop"),
    ],
    ids=["all parts", "one call", "opened by the template", "cut off", "malformed", "no function"],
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


def test_transformers_own_template_serves_a_qwen(tmp_path, script):
    template = TEMPLATE.replace("<s>assistant", "<|im_start|>assistant")
    with serving(f"target.name={save_model(tmp_path, 'qwen3', template)}") as served:
        script('<think>Hm.</think><tool_call>{"name": "weather", "arguments": {}}</tool_call>')
        message = ask(served, tools=TOOLS, max_tokens=99, **INTERCEPTED).choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls[0].function.name) == ("Hm.", None, "weather")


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
    assert "warnings" not in ask(served, extra_body=harmless | {"mirostat": None}).to_dict()
    options = {"model": "gpt-9", "store": True, "reasoning_effort": "low", "extra_body": {"mirostat": 2}}
    first_chunk, *_ = ask(served, stream=True, **options)
    for reply in (ask(served, **options), first_chunk):
        assert reply.model == "tiny" and len(reply.warnings) == 4
        assert all(word in str(reply.warnings) for word in ("gpt-9", "store", "reasoning_effort", "mirostat"))
    assert caplog.text.count("mirostat") == 1


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        (b"{", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "JSON object"),
        (b'{"messages": [{"role": "user"}], "temperature": NaN}', 400, "temperature"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "usr", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"text": "a"}]}]}, 400, "messages.0.content.0.type"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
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
        ({"stop": ["a"] * 65}, 400, "stop takes up to"),
        ({"n": 10**9}, 400, "the server takes 12"),
        ({"logprobs": True}, 400, "does not support logprobs"),
        ({"response_format": {"type": "json_object"}}, 400, "does not support response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, 400, "does not support tool_choice"),
        ({"chat_template_kwargs": {"chat_template": "mine"}}, 400, "is not one"),
        ({"prompt": "a", "logprobs": 0}, 400, "does not support logprobs"),
        ({"prompt": [1, 259]}, 400, "outside the vocabulary"),
        ({"prompt": ["a", ""]}, 400, "empty"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_wrong_request_gets_an_error_that_names_its_fault(fields, status, words, served):
    route = "/v1/completions" if isinstance(fields, dict) and "prompt" in fields else "/v1/chat/completions"
    if isinstance(fields, dict):
        fields = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "stream": True} | fields)
    response = served.http.post(route, content=fields)
    error = response.json()["error"]
    assert response.status_code == status and words in error["message"] and len(error["message"]) < 300
    assert error.keys() == {"message", "type", "param", "code"}


def test_other_routes(served):
    assert served.http.get("/health").status_code == 200
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only tiny"):
        served.client.models.retrieve("other/model")
    with pytest.raises(openai.NotFoundError, match="This server has POST /v1/chat"):
        served.client.embeddings.create(model="tiny", input="a")
    from_a_page = {"origin": "null", "content-type": "text/plain"}
    assert served.http.post("/v1/completions", content='{"prompt": "a"}', headers=from_a_page).status_code == 415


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
    with ask(served, stream=True, n=11, **ENDLESS) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            ask(served, n=2)
        with pytest.raises(openai.APITimeoutError):
            ask(served, timeout=0.3, **ENDLESS)  # it leaves from the queue
    wait_for(lambda: metric(served, "draftsmith_answers_total", reason="abort") == aborted + 12)
    with pytest.raises(openai.APITimeoutError):
        ask(served, timeout=0.3, **ENDLESS)  # and this one from the batch
    wait_for(lambda: metric(served, "draftsmith_answers_total", reason="abort") == aborted + 13)
    wait_for(lambda: metric(served, "draftsmith_running") == metric(served, "draftsmith_waiting") == 0)
    assert len(ask(served, n=12, max_tokens=2).choices) == 12


def test_a_request_that_fails_on_the_way_harms_no_other(served, target, monkeypatch):
    intercept(monkeypatch, lambda length: 1 / (3 - length) and None)
    good = ask(served, stream=True, max_tokens=100, extra_body={"ignore_eos": True})
    with pytest.raises(openai.APIError, match="division by zero"):
        list(ask(served, stream=True, **INTERCEPTED))
    assert streamed_text(good) == target.chat.decode(expected(target, "Hello", 100, eos_token_id=None))


def test_a_pass_that_fails_takes_only_its_own_requests(served, target, monkeypatch, slow):
    def run_out_of_memory(feeds):
        raise torch.OutOfMemoryError("about another request")

    running = ask(served, stream=True, n=3, **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, served)
        wait_for(lambda: metric(served, "draftsmith_running") == 3 and metric(served, "draftsmith_waiting") == 1)
        monkeypatch.setattr(served.server.worker.engine.pool, "run", run_out_of_memory)
        with pytest.raises(openai.APIError, match="log has the cause"):
            list(running)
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


def test_a_prompt_that_was_read_is_not_read_again(served):
    first, second = (ask(served, "Twice the same").usage for _ in range(2))
    assert (
        first.prompt_tokens_details.cached_tokens
        < second.prompt_tokens_details.cached_tokens
        == second.prompt_tokens - 1
    )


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

"""Schemas, forced calls and log-probabilities, as OpenAI's client asks for them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel, Field
from serving import ask, serving

from draftsmith.engine.grammar import GrammarCompiler

QUESTION = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200}


class Ticket(BaseModel):
    team: Literal["billing", "shipping"]
    title: str = Field(max_length=4)
    urgent: bool


class Greeting(BaseModel):
    formal: bool


@pytest.fixture(scope="module")
def served(model_dir):
    with serving(f"target.name={model_dir}") as served:
        yield served


def test_the_client_parses_answers_whole_and_streamed(served):
    request = QUESTION | {"response_format": Ticket, "seed": 3, "n": 3}
    whole = served.client.chat.completions.parse(**request)
    with served.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    tickets = [choice.message.parsed for choice in whole.choices]
    assert tickets == [choice.message.parsed for choice in streamed.choices]
    assert len({ticket.title for ticket in tickets}) > 1
    assert ask(served, response_format={"type": "json_object"}).choices[0].message.content.startswith(('{"', "{}"))
    assert (
        served.client.completions.create(model="tiny", prompt="a", extra_body={"regex": "[0-9]{5}"})
        .choices[0]
        .text.isdigit()
    )


def test_a_required_or_named_call_is_made(served):
    tools = [openai.pydantic_function_tool(kind) for kind in (Ticket, Greeting)]
    request = {"tools": tools, "parallel_tool_calls": False} | QUESTION | {"max_tokens": 130}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("draftsmith.serve.chat_prompt.ChatPrompter._arguments", lambda *_: {})  # too long for the model
        for choice, kinds in (("required", Ticket | Greeting), ({"function": {"name": "Greeting"}}, Greeting)):
            (answer,) = served.client.chat.completions.parse(tool_choice=choice, **request).choices
            (call,) = answer.message.tool_calls
            assert isinstance(call.function.parsed_arguments, kinds)
            assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)


def test_logprobs_are_the_models_own_on_both_routes(served, target):
    prompt = target.chat.prompt_tokens("Hello")
    options = {"temperature": 0.5, "seed": 1, "max_tokens": 12}
    (choice,) = ask(served, logprobs=True, top_logprobs=3, **options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    chunks = ask(served, logprobs=True, top_logprobs=3, stream=True, **options)
    assert [one.bytes for chunk in chunks for one in chunk.choices[0].logprobs.content] == [
        one.bytes for one in entries
    ]

    with torch.no_grad():
        expected = target.model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(3).values
    assert [one.logprob for one in entries[0].top_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    plain = served.client.completions.create(model="tiny", prompt=prompt, logprobs=0, **options).choices[0].logprobs
    assert plain.token_logprobs == pytest.approx([entry.logprob for entry in entries], abs=1e-3)
    assert plain.text_offset == [len("".join(plain.tokens[:index])) for index in range(len(entries))]


def test_compiling_holds_up_no_other_request(served, monkeypatch):
    entered, done = threading.Event(), threading.Event()
    grammar = GrammarCompiler.grammar

    def slowly(*arguments):
        entered.set()
        assert done.wait(30)
        return grammar(*arguments)

    monkeypatch.setattr(GrammarCompiler, "grammar", slowly)
    with ThreadPoolExecutor(40) as clients:  # more than any default pool has threads
        waiting = [clients.submit(ask, served, extra_body={"regex": "a"}) for _ in range(40)]
        assert entered.wait(30) and ask(served).choices
        done.set()
    assert {one.result().choices[0].message.content for one in waiting} == {"a"}


def test_the_responses_route_names_the_one_to_use(served):
    with pytest.raises(openai.NotFoundError, match="Responses API"):
        served.client.responses.create(model="tiny", input="Hello")

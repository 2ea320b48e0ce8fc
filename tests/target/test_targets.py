import itertools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scripted import Oracle, decode, greedy
from tiny import (
    ARCHITECTURES,
    make_config,
    make_head,
    make_model,
    make_target,
    make_tokenizer,
    reference,
    save_model,
    target_of,
)
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

import draftsmith
from draftsmith.heads.folder import save_head
from draftsmith.kernel import binding
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.proposer import Proposer
from draftsmith.target.backends import native_torch
from draftsmith.target.backends.families import FAMILIES, LLAMA_FAMILY
from draftsmith.target.backends.generic import GenericBackend
from draftsmith.target.runner import StaticRunner

PROMPT = [5, 9, 17, 5, 9, 17, 40, 41, 5, 9, 80, 3]
BACKENDS = {
    "generic": GenericBackend,
    "native": native_torch.TorchBackend,
    "kernel": lambda model: target_of(model).backend if binding.library() else pytest.skip("no compiler"),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_architecture_decodes_as_generate_does(kind, tmp_path):
    target = make_target(kind)
    save_head(make_head(target, "eagle3"), tmp_path / "head")
    # The model drafts for itself, so paths are really accepted and the cache is really rearranged.
    twin = save_model(tmp_path / "twin", kind)
    tokenizer = target.chat.tokenizer
    decoder = draftsmith.load(target.model, tmp_path / "head", twin, True, 12, "float32", tokenizer=tokenizer)
    output = decoder.generate(PROMPT, max_new_tokens=30)
    assert output.tokens == reference(target.model, PROMPT, 30)
    assert target.backend.verifies_trees
    assert output.acceptance_length > 1.2
    assert target.runtime.startswith("native") == (kind in FAMILIES)


@pytest.mark.parametrize(("kind", "backend"), list(itertools.product(LLAMA_FAMILY, BACKENDS)))
@torch.inference_mode()
def test_runtimes_match_a_plain_pass_across_blocks(kind, backend):
    model, text = make_model(kind), torch.randint(256, (300,)).tolist()
    expected = model(torch.tensor([text]), output_hidden_states=True)
    runner = StaticRunner(BACKENDS[backend](model), (1, 4), [300])
    runner.prefill([text[:254]])
    verified = runner.verify([[text[254], 7, text[255], 8, text[256]]], [-1, 0, 0, 1, 2], path=[0, 2, 4])
    rest = runner.prefill([text[257:]], logit_counts=[43])
    logits, features = (torch.cat([first[[0, 2, 4]], second]) for first, second in zip(verified, rest, strict=True))
    torch.testing.assert_close(logits, expected.logits[0, 254:], atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(features[:, 1], expected.hidden_states[4][0, 254:], atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@torch.inference_mode()
def test_the_kernel_may_cut_a_context_into_parts(kind, threads, monkeypatch):
    model, text = make_model(kind, num_hidden_layers=1), torch.randint(256, (400,)).tolist()
    runner = StaticRunner(BACKENDS["kernel"](model), (), [400])
    runner.prefill([text[:398]])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    logits = runner.verify([[text[398], 7, text[399]]], [-1, 0, 0], path=[]).logits[[0, 2]]
    torch.testing.assert_close(logits, model(torch.tensor([text])).logits[0, 398:], atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(("activation", "runtime"), [("gelu_pytorch_tanh", "native"), ("relu", "generic")])
def test_an_activation_without_an_operator_takes_the_generic_runtime(activation, runtime, caplog):
    assert make_target(hidden_act=activation).runtime.startswith(runtime)
    assert "failed its check" not in caplog.text


def test_a_tolerance_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("DRAFTSMITH_TOLERANCE", "30%")
    with pytest.raises(draftsmith.UserError, match=r"DRAFTSMITH_TOLERANCE must be .*'30%'.*such as 0\.3"):
        make_target()


def test_a_wrong_native_runtime_falls_back_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(binding, "library", lambda: None)
    operators = native_torch.TorchBackend.operators
    monkeypatch.setattr(operators, "swiglu", lambda both: both.chunk(2, dim=-1)[1].contiguous())
    assert make_target().runtime == "generic"
    assert "native runtime failed its check" in caplog.text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("runtime", ["auto", "eager"])
def test_half_precision_runs_on_the_native_runtime(dtype, runtime, model_dir, trained):
    options = {"lookup": True, "nodes": 8, "dtype": dtype, "device": "cpu", "runtime": runtime}
    decoder = draftsmith.load(model_dir, trained / "head", **options)
    tokens = decoder.generate(PROMPT, 20).tokens
    logits = make_model()(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    assert decoder._llm.target.runtime.startswith("native")
    assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() < 0.3


def test_the_generic_runtime_accepts_chains_on_a_hybrid_and_measures_their_costs():
    target = make_target("qwen3_5_text", "generic")
    expected = reference(target.model, PROMPT, 30)
    text = PROMPT + [0 if index % 7 == 6 else token for index, token in enumerate(expected)]
    drafting = Proposer([Oracle(text)], TreeConfig(5), chains=True)
    output = decode(target, drafting, greedy(PROMPT, 30))
    assert output.tokens == expected and output.acceptance_length > 2
    decoder = draftsmith.load(target.model, lookup=True, tokenizer=target.chat.tokenizer)
    assert decoder.generate(PROMPT, 30).tokens == decoder.generate(PROMPT, 30).tokens == expected


def test_alibi_decodes_chains():
    target = make_target("mpt", head_dim=None, num_key_value_heads=None, intermediate_size=None)
    decoder = draftsmith.load(target.model, lookup=True, nodes=8, tokenizer=target.chat.tokenizer)
    assert not target.backend.verifies_trees
    assert decoder.generate(PROMPT, 20).tokens == reference(target.model, PROMPT, 20)


def test_a_model_that_looks_ahead_is_refused_by_name():
    model = make_model("gpt2")
    model.transformer.wte.register_forward_hook(lambda module, inputs, output: output + output.mean(1, keepdim=True))
    with pytest.raises(draftsmith.UserError, match=r"cannot verify drafts correctly on .*gpt2"):
        draftsmith.load(model, tokenizer=make_tokenizer())


def test_the_text_side_of_a_multimodal_checkpoint(tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
    }
    config = Gemma3Config(text_config=make_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=4)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    decoder = draftsmith.load(tmp_path, lookup=True, nodes=8, dtype="float32", device="cpu")
    assert decoder.generate(PROMPT, 20).tokens == reference(decoder.model, PROMPT, 20)


def test_a_lora_adapter_is_part_of_the_target(model_dir, tmp_path, cli):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), LoraConfig(r=4, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    words = [f"target.name={model_dir}", f"target.adapter={tmp_path / 'adapter'}", f"output_dir={tmp_path}"]
    cli("train", *words, "train.max_steps=2", "data.rows=4", "data.max_new_tokens=12")
    options = {"nodes": 4, "dtype": "float32", "device": "cpu"}
    tokens = (
        draftsmith.load(model_dir, tmp_path / "head", adapter=tmp_path / "adapter", **options)
        .generate(PROMPT, 20)
        .tokens
    )
    assert tokens == reference(adapted.merge_and_unload(), PROMPT, 20)
    assert tokens != draftsmith.load(model_dir, **options).generate(PROMPT, 20).tokens

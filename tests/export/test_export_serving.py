"""An export must start in its engine, at a precision that suits it, and beside the right model."""

import json
import os
import shlex
import stat
from fnmatch import fnmatch
from types import SimpleNamespace

import gguf
import huggingface_hub
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tiny import TEMPLATE, make_config, make_head, make_model, make_target, make_tokenizer, save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from unrolled import document_of, training_logits

from draftsmith import Run, UserError
from draftsmith.eval.results import ChainEntry
from draftsmith.export import exporter
from draftsmith.export.config import ExportConfig
from draftsmith.export.merged import SMALL_FILES, copy_model_files
from draftsmith.export.portability import portability_warnings
from draftsmith.heads.folder import load_head, save_head
from draftsmith.integrations import llama_cpp
from draftsmith.integrations.target import ExportTarget
from draftsmith.target.config import TargetConfig


def export(head, model, folder, engine, adapter=None, **settings):
    """Returns the command. The export is in `folder / engine`."""
    save_head(head, folder / "head")
    target = TargetConfig(str(model), adapter and str(adapter))
    return exporter.export(
        head, folder / "head", ExportTarget.of(head.target, target), ExportConfig(engine, **settings), folder / engine
    ).command


def gguf_types(folder):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "gguf/head.gguf").tensors}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_auto_is_the_targets_precision(engine, dtype, target, tmp_path):
    make_model().to(getattr(torch, dtype)).save_pretrained(tmp_path / "model")
    command = export(make_head(target, "eagle3"), tmp_path / "model", tmp_path, engine)
    assert json.loads((tmp_path / engine / "config.json").read_text())["dtype"] == dtype
    assert load_file(tmp_path / engine / "model.safetensors")["fc.weight"].dtype == getattr(torch, dtype)
    if engine == "sglang":
        assert f"--dtype {'float16' if dtype == 'float16' else 'bfloat16'} " in command


def test_gguf_is_quantised_where_the_block_size_divides_a_row(target, model_dir, tmp_path):
    export(make_head(target, "eagle3", shape={"intermediate_size": 48}), model_dir, tmp_path, "gguf")
    types = gguf_types(tmp_path)
    assert types["output.weight"] == types["blk.0.attn_q.weight"] == types["blk.0.ffn_up.weight"] == "Q8_0"
    assert types["blk.0.ffn_down.weight"] == types["fc.weight"] == "BF16"
    assert types["output_norm.weight"] == "F32"


def test_the_llama_cpp_command_keeps_concurrent_drafts_apart(target, model_dir, tmp_path):
    command = export(make_head(target, "eagle3"), model_dir, tmp_path, "gguf")
    assert "--no-spec-draft-backend-sampling" in shlex.split(command, comments=True)


def test_q8_0_is_for_gguf_alone(target, model_dir, tmp_path):
    with pytest.raises(UserError, match="q8_0 is not for vllm"):
        export(make_head(target, "eagle3"), model_dir, tmp_path, "vllm", dtype="q8_0")


@torch.no_grad()
def test_weights_that_overflow_float16_are_refused_or_kept_finer(target, tmp_path):
    make_model().half().save_pretrained(tmp_path / "model")
    head = make_head(target, "eagle3")
    head.lm_head.weight[0, 0] = 1e5
    with pytest.raises(UserError, match=r"lm_head\.weight holds values up to 1e\+05, which overflow float16"):
        export(head, tmp_path / "model", tmp_path, "vllm", dtype="float16")
    assert not (tmp_path / "vllm").exists()
    export(head, tmp_path / "model", tmp_path, "vllm")
    assert load_file(tmp_path / "vllm/model.safetensors")["lm_head.weight"][0, 0] == 1e5


@torch.no_grad()
def test_auto_passes_over_a_precision_that_changes_the_head(target, model_dir, tmp_path):
    head = make_head(target, "eagle3")
    # One huge weight in each block, on a channel that is always zero, leaves no steps for its neighbours.
    head.norm.weight[0] = 0
    head.lm_head.weight[:, 0] = 1000
    with pytest.raises(UserError, match="In q8_0, the export does not compute what its source does"):
        export(head, model_dir, tmp_path, "gguf", dtype="q8_0")
    export(head, model_dir, tmp_path, "gguf")
    assert gguf_types(tmp_path)["output.weight"] == "BF16"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "q8_0"])
def test_the_check_finds_a_wrong_layout_at_every_precision(dtype, target, model_dir, tmp_path, monkeypatch):
    export(make_head(target, "eagle3"), model_dir, tmp_path, "gguf", dtype=dtype)
    monkeypatch.setattr(llama_cpp.names, "halves_to_neighbours", lambda weight, head_dim: weight)
    with pytest.raises(UserError, match="does not compute what its source does"):
        export(make_head(target, "eagle3"), model_dir, tmp_path, "gguf", dtype=dtype)


def test_gguf_describes_the_targets_kind_of_tokenizer(target, model_dir, tmp_path):
    export(make_head(target, "eagle3"), model_dir, tmp_path, "gguf")
    fields = gguf.GGUFReader(tmp_path / "gguf/head.gguf").fields
    assert fields["tokenizer.ggml.model"].contents() == "gpt2" and fields["tokenizer.ggml.merges"].contents()
    assert (
        fields["tokenizer.ggml.token_type"].contents() == [gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 3
    )
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 257


@pytest.fixture
def adapted(model_dir, tmp_path):
    """An adapter's folder, and the model with it merged in."""
    model = get_peft_model(make_model(), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "tickets")
    make_tokenizer("{{ messages[0].content }}").save_pretrained(tmp_path / "tickets")
    return tmp_path / "tickets", model.merge_and_unload()


@pytest.mark.parametrize("engine", ["vllm", "sglang", "speculators", "gguf"])
def test_the_base_model_is_never_served_in_place_of_a_fine_tune(engine, adapted, target, model_dir, tmp_path, caplog):
    command = export(make_head(target, "eagle3"), model_dir, tmp_path, engine, adapted[0])
    assert str(model_dir) not in shlex.split(command, comments=True) and "MERGED_MODEL" in command
    assert "export.merge_adapter=true" in caplog.text
    card = (tmp_path / engine / "README.md").read_text()
    assert "head for tiny with the adapter tickets" in card and "MERGED_MODEL" in card and str(tmp_path) not in card
    if engine == "speculators":
        assert str(model_dir) not in (tmp_path / engine / "config.json").read_text()


@pytest.mark.parametrize(
    ("engine", "version", "lora", "tools"),
    [
        ("vllm", "vLLM 0.32.0", "--lora-modules tickets={} --max-lora-rank 8 --chat-template {}/", "parser hermes"),
        ("sglang", "SGLang 1.0.1", "--lora-paths tickets={} --chat-template {}/", "parser qwen"),
        ("gguf", "commit 0c1e570", "--lora tickets.gguf --chat-template-file {}/", ""),
    ],
)
def test_the_command_comes_with_what_it_needs(engine, version, lora, tools, adapted, target, model_dir, tmp_path, cli):
    adapter = adapted[0]
    calls = TEMPLATE.replace("{{ call.function | tojson }}", "<tool_call>{{ call.function | tojson }}</tool_call>")
    make_tokenizer(calls).save_pretrained(adapter)
    save_head(make_head(target, "eagle3"), tmp_path / "head")
    words = [f"output_dir={tmp_path}", f"target.name={model_dir}", f"target.adapter={adapter}"]
    printed = cli("export", *words, f"export.format={engine}").out.partition("Serve it with")[2]
    card = (tmp_path / "export" / engine / "README.md").read_text()
    for text, path in ((printed, adapter), (card, "tickets")):
        assert version in text and lora.format(path, path) in text and tools in text


@pytest.mark.parametrize(("gain", "drafted"), [(0.9, 7), (0.5, 2)])
def test_the_draft_length_follows_the_evaluated_chains(gain, drafted, target, model_dir, tmp_path, monkeypatch):
    lengths = {count: sum(gain**depth for depth in range(count + 1)) for count in range(1, 8)}
    chains = [
        ChainEntry(drafted=n, depth=n, acceptance_length=one, acceptance_length_interval=None)
        for n, one in lengths.items()
    ]
    found = [SimpleNamespace(faults=[], chain=chains)]
    monkeypatch.setattr(exporter, "evaluations_of", lambda *_: [found.pop()] if found else [])
    command = export(make_head(target, "eagle3"), model_dir, tmp_path, "speculators")
    assert f'"num_speculative_tokens": {drafted}' in command
    assert f'"speculative_tokens": {drafted}' in (tmp_path / "speculators/config.json").read_text()


def test_naming_the_base_model_again_keeps_the_adapter(adapted, model_dir, tmp_path, cli):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path / 'run'}"]
    cli("train", *words, f"target.adapter={adapted[0]}", "data.rows=4", "data.max_new_tokens=8", "train.max_steps=1")
    assert "vllm serve MERGED_MODEL " in cli("export", *words, "export.format=vllm").out


def test_the_merged_model_is_written_and_served(adapted, target, model_dir, tmp_path):
    adapter, expected = adapted
    for _ in range(2):
        command = export(make_head(target, "eagle3"), model_dir, tmp_path, "vllm", adapter, merge_adapter=True)
    merged = shlex.split(command)[2]
    assert merged == str(tmp_path / "vllm-merged")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged).state_dict(), expected.state_dict())
    assert AutoTokenizer.from_pretrained(merged).chat_template == "{{ messages[0].content }}"

    (tmp_path / "vllm-merged/mine.gguf").touch()
    with pytest.raises(UserError, match="did not write"):
        export(make_head(target, "eagle3"), model_dir, tmp_path, "vllm", adapter, merge_adapter=True)
    assert (tmp_path / "vllm-merged/mine.gguf").exists()


def save_adapter(folder, model, seed=0):
    torch.manual_seed(seed)
    lora = LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("asked", "written"), [("auto", "float32"), ("float32", "float32"), ("float16", "float16")])
def test_a_merged_model_is_rounded_only_as_asked(asked, written, target, tmp_path):
    base = save_model(tmp_path / "base")
    make_model().bfloat16().save_pretrained(base)
    adapter = save_adapter(tmp_path / "adapter", make_model())
    export(make_head(target, "eagle3"), base, tmp_path, "vllm", adapter, merge_adapter=True, dtype=asked)
    evaluated = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=written), adapter)
    merged = load_file(tmp_path / "vllm-merged/model.safetensors")
    torch.testing.assert_close(merged, evaluated.merge_and_unload().state_dict(), rtol=0, atol=0)


def test_a_loaded_model_is_written_as_asked_and_left_as_it_is(target, tmp_path):
    save_head(make_head(target, "eagle3"), tmp_path / "head")
    model = make_model()
    settings = {"export.merge_adapter": True, "export.dtype": "bfloat16"}
    Run(tmp_path, model, settings=settings, tokenizer=make_tokenizer()).export("vllm")
    assert load_file(tmp_path / "export/vllm-merged/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    assert model.dtype == torch.float32


def test_an_adapter_that_was_overwritten_is_not_merged_silently(model_dir, tmp_path, cli):
    adapter = save_adapter(tmp_path / "adapter", make_model())
    run = f"output_dir={tmp_path / 'run'}"
    small = ["data.rows=4", "data.max_new_tokens=8", "train.max_steps=1"]
    cli("train", run, f"target.name={model_dir}", f"target.adapter={adapter}", *small)
    cli("eval", run, "eval.limit=1", "eval.max_new_tokens=4", "tree.nodes=2")
    card = tmp_path / "run/export/vllm/README.md"
    assert "weights differ" not in cli("export", run, "export.format=vllm", "export.merge_adapter=true").err
    assert "Speed-up" in card.read_text()
    save_adapter(adapter, make_model(), seed=1)
    assert "weights differ" in cli("export", run, "export.format=vllm", "export.merge_adapter=true").err
    assert "Speed-up" not in card.read_text()


PROCESSOR_FILES = {"preprocessor_config.json", "video_preprocessor_config.json"}


def save_multimodal(folder, kind, **vision):
    text = make_config(f"{kind}_text").to_dict()
    config = AutoConfig.for_model(kind, text_config=text, vision_config={"hidden_size": 16, **vision})
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    for name in PROCESSOR_FILES:
        (folder / name).write_text("{}")
    return folder


def test_a_merged_multimodal_model_has_its_processor(target, tmp_path):
    base = save_multimodal(tmp_path / "base", "gemma3", num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    adapter = save_adapter(tmp_path / "adapter", AutoModelForCausalLM.from_pretrained(base))
    export(make_head(target, "eagle3"), base, tmp_path, "vllm", adapter, merge_adapter=True)
    assert AutoConfig.from_pretrained(tmp_path / "vllm-merged").architectures == ["Gemma3ForConditionalGeneration"]
    assert {file.name for file in (tmp_path / "vllm-merged").iterdir()} >= PROCESSOR_FILES


def test_the_text_side_of_a_multimodal_model_is_merged_under_its_own_names(target, tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5", depth=1, num_heads=2, intermediate_size=8, out_hidden_size=32)
    assert "model.language_model.norm.weight" in load_file(base / "model.safetensors")
    text_model = AutoModelForCausalLM.from_pretrained(base)
    names = set(text_model.state_dict())
    adapter = save_adapter(tmp_path / "adapter", text_model)
    export(make_head(target, "eagle3"), base, tmp_path, "sglang", adapter, merge_adapter=True)
    assert AutoConfig.from_pretrained(tmp_path / "sglang-merged").architectures == ["Qwen3_5ForCausalLM"]
    assert set(load_file(tmp_path / "sglang-merged/model.safetensors")) == names


def test_a_hub_models_small_files_are_fetched_for_its_copy(tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    (copy := tmp_path / "copy").mkdir()

    def download(name, allow_patterns):
        for file in PROCESSOR_FILES | {"model.safetensors"}:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (cache / file).touch()
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    copy_model_files("someone/model", SMALL_FILES, copy)
    assert {file.name for file in copy.iterdir()} == PROCESSOR_FILES


def test_a_run_remembers_that_its_target_was_a_loaded_model(model_dir, tmp_path):
    settings = {"data.rows": 4, "data.max_new_tokens": 8, "train.max_steps": 1}
    Run(tmp_path, AutoModelForCausalLM.from_pretrained(model_dir), settings=settings).train()
    assert f"{model_dir} may hold other weights" in Run(tmp_path).export("vllm").command


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_files_get_the_mode_that_the_umask_gives(umask, mode, target, model_dir, tmp_path):
    before = os.umask(umask)
    try:
        export(make_head(target, "eagle3"), model_dir, tmp_path, "vllm")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*/*")} == {mode}


@pytest.mark.parametrize("name", ["eagle3", "eagle"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 3), (3, 1)])
def test_heads_that_do_not_divide_the_width_get_a_readable_config(name, heads, kv_heads, target, model_dir, tmp_path):
    head = make_head(target, name, shape={"num_heads": heads, "num_kv_heads": kv_heads})
    export(head, model_dir, tmp_path, "vllm")
    assert AutoConfig.from_pretrained(tmp_path / "vllm").num_attention_heads > heads
    reloaded = load_head(tmp_path / "vllm", target.spec)
    reloaded.attach(target.frozen)
    documents = [document_of(target, 16)]
    expected = training_logits(head, documents)
    torch.testing.assert_close(training_logits(reloaded, documents), expected, atol=2e-4, rtol=1e-3)


def test_a_config_that_cannot_be_made_readable_is_refused(target, model_dir, tmp_path):
    head = make_head(target, "eagle3", shape={"num_heads": 33})
    assert any("vllm: transformers cannot read" in warning for warning in portability_warnings(head))
    with pytest.raises(UserError, match=r"not a multiple.*Export to gguf"):
        export(head, model_dir, tmp_path, "vllm")


@pytest.mark.parametrize(
    ("kind", "name", "engine"),
    [("gemma3_text", "eagle3", "vllm"), ("gemma3_text", "eagle3", "gguf"), ("qwen2", "dflash", "sglang")],
)
def test_a_target_that_the_engine_cannot_tap_is_refused(kind, name, engine, tmp_path):
    head = make_head(make_target(kind), name)
    model = save_model(tmp_path / "model", kind)
    assert any(f"will not export to {engine}" in warning and kind in warning for warning in portability_warnings(head))
    with pytest.raises(UserError, match=f"does not expose the layers of {kind} targets"):
        export(head, model, tmp_path, engine)
    export(head, model, tmp_path, engine, check_target=False)


def test_granite_is_tapped_by_vllm_and_llama_cpp():
    (warning,) = portability_warnings(make_head(make_target("granite"), "eagle3"))
    assert "will not export to sglang" in warning


def test_a_target_that_was_not_looked_up_is_exported_with_a_warning(tmp_path, caplog):
    target = make_target("gpt_neo")
    assert any("not known whether vLLM" in warning for warning in portability_warnings(make_head(target, "eagle3")))
    assert not portability_warnings(make_head(target, "eagle"))  # it reads only the final state
    export(make_head(target, "eagle3"), save_model(tmp_path / "model", "gpt_neo"), tmp_path, "vllm")
    assert "not known whether vLLM 0.36.0 exposes the layers of gpt_neo " in caplog.text

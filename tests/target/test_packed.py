"""Targets that are packed from their files: held once, cached, and quantised."""

import copy
import json
import logging
import os
import shutil

import pytest
import torch
from loading import PROMPT, error, forbid_loading, load_target, logits_of
from peft import LoraConfig, get_peft_model
from tiny import make_model, make_tokenizer, reference, save_model, target_of
from transformers import AutoModelForCausalLM

import draftsmith
from draftsmith.kernel import binding
from draftsmith.kernel.binding import Storage
from draftsmith.kernel.quantise import quantise
from draftsmith.target import packed, packed_cache, quantisation
from draftsmith.target.backends.families import LLAMA_FAMILY
from draftsmith.target.runner import StaticRunner
from draftsmith.target.spec import fingerprint

pytestmark = pytest.mark.skipif(binding.library() is None, reason="needs the CPU kernel")


def rounded(model, bits):
    """A float model with the values of the quantised one."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(quantise(module.weight, 8 if name == "lm_head" else bits).float())
    return model


@pytest.mark.parametrize(
    ("kind", "dtype"), list(zip(LLAMA_FAMILY, ["bfloat16", "float16", "float32", "bfloat16"], strict=True))
)
def test_a_model_decodes_exactly_from_its_stored_bits_without_being_loaded(kind, dtype, tmp_path, monkeypatch):
    make_model(kind, tie_word_embeddings=kind == "qwen3").to(getattr(torch, dtype)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with monkeypatch.context() as patch:
        forbid_loading(patch)
        target = load_target(tmp_path)
        decoder = draftsmith.load(tmp_path, lookup=True, nodes=8, device="cpu")
        assert decoder.generate(PROMPT, 20).tokens == reference(model, PROMPT, 20)
    assert target.backend.stack.storages == {Storage[dtype.upper()]}
    assert target.spec.fingerprint == fingerprint(model) == fingerprint(decoder.model)
    assert reference(decoder.model, PROMPT, 20, custom_generate=decoder) == reference(model, PROMPT, 20)
    decoder.model.generation_config.suppress_tokens = reference(model, PROMPT, 1)
    assert decoder.generate(PROMPT, 1).tokens != reference(model, PROMPT, 1)


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "qwen3_5_text"])
def test_the_kernels_other_families_are_packed_from_their_files_too(kind, tmp_path, monkeypatch):
    sizes = {"initializer_range": 0.05, "tie_word_embeddings": True, "hidden_size": 96}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32} if kind == "qwen3_5_text" else {}
    make_model(kind, **sizes).bfloat16().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    forbid_loading(monkeypatch)
    for settings, most in [({}, 1e-5), ({"quantization": "int8"}, 0.05), ({"dtype": "bfloat16"}, 0.05)]:
        target = load_target(tmp_path, **{"dtype": "float32"} | settings)
        assert error(logits_of(target), model) < most
        assert target.spec.fingerprint == fingerprint(model)


def test_a_wide_model_runs_in_the_kernel(tmp_path):
    sizes = {"hidden_size": 2112, "num_hidden_layers": 1, "initializer_range": 0.02}
    target = load_target(save_model(tmp_path, **sizes))
    assert (target.runtime, target.dtype) == ("native (CPU kernel)", torch.float32)
    assert error(logits_of(target), make_model(**sizes)) < 1e-5


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", LLAMA_FAMILY)
def test_a_quantised_target_is_lossless_and_near_its_rounded_weights(kind, bits, tmp_path, monkeypatch):
    model = make_model(kind, initializer_range=0.1)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    forbid_loading(monkeypatch)
    options = {"quantization": f"int{bits}", "device": "cpu"}
    target = load_target(tmp_path, quantization=f"int{bits}")
    assert target.runtime == f"native (CPU kernel, int{bits})"
    assert target.spec.fingerprint == fingerprint(model)
    assert error(logits_of(target), rounded(model, bits)) < 0.03
    assert bits == 8 or error(logits_of(target), model) > 0.06
    assert 0 < target.divergence() < (1e-3 if bits == 8 else 0.05)

    plain = draftsmith.load(tmp_path, **options)
    expected = plain.generate(PROMPT, 40).tokens
    drafted = draftsmith.load(tmp_path, draft_model=tmp_path, lookup=True, nodes=13, **options).generate(PROMPT, 40)
    assert drafted.tokens == expected and drafted.acceptance_length > 1.1
    assert error(logits_of(target), plain.model) < 0.02


def test_a_model_object_is_quantised_in_a_copy():
    model = make_model()
    before = fingerprint(model)
    decoder = draftsmith.load(model, tokenizer=make_tokenizer(), quantization="int4")
    assert decoder.generate(PROMPT, 20).tokens != reference(model, PROMPT, 20)
    assert decoder.model is model and fingerprint(model) == before
    with pytest.raises(draftsmith.UserError, match="Pass the model's name"):
        draftsmith.load(make_model("granite"), tokenizer=make_tokenizer(), quantization="int4")
    with pytest.raises(draftsmith.UserError, match="int8"):
        draftsmith.load(model, tokenizer=make_tokenizer(), quantization="q8")


def test_an_adapter_is_merged_before_quantising(model_dir, tmp_path):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), LoraConfig(r=4, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    logits = logits_of(load_target(model_dir, adapter=str(tmp_path), quantization="int8"))
    assert error(logits, adapted.merge_and_unload()) < 0.1 < error(logits, make_model())


@pytest.mark.parametrize(("kind", "runtime", "name"), [("granite", "auto", "generic"), ("llama", "eager", "native")])
def test_other_runtimes_get_quantised_linear_layers(kind, runtime, name, tmp_path):
    save_model(tmp_path, kind, initializer_range=0.1)
    target = load_target(tmp_path, quantization="int4", runtime=runtime, dtype="float32")
    model = make_model(kind, initializer_range=0.1)
    assert target.runtime == f"{name}, int4"
    assert target.spec.fingerprint == fingerprint(model)
    assert error(logits_of(target), rounded(model, 4)) < 0.04 < error(logits_of(target), model)


def test_a_model_that_torchao_quantised_runs_as_it_is():
    pytest.importorskip("torchao")
    model = make_model()
    linears = [module for name, module in model.named_modules() if name.endswith("_proj")]
    quantisation.swap_for_torchao(model, linears, 8, torch.device("cpu"))
    target = target_of(model)
    assert target.runtime == "native"
    assert error(logits_of(target), model) < 1e-5 < error(logits_of(target), make_model()) < 0.1


@pytest.mark.skipif(not binding.library() or not binding.library().draftsmith_fast_groups(), reason="no fast bytes")
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_data_is_rounded_only_when_precision_is_left_to_us(tmp_path, stored):
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    save_model(tmp_path, **sizes)
    model = make_model(**sizes)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(stored).float()
    model.save_pretrained(tmp_path)
    errors = {}
    for dtype in ("auto", "float32"):
        target = load_target(tmp_path, dtype=dtype)
        runner = StaticRunner(target.data_backend(), (), [len(PROMPT)])
        errors[dtype] = error(runner.prefill([PROMPT], [len(PROMPT)]).logits, model)
        assert error(logits_of(target), model) < 1e-5
    assert errors["float32"] < 1e-5 < errors["auto"] < 0.03


@pytest.fixture
def cached(model_dir, tmp_path, monkeypatch):
    """A copy of the model, and a cache of its own that takes even so small a one."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_cache, "FEWEST_CACHED_PARAMETERS", 0)
    monkeypatch.setattr(packed_cache, "SPARE_DISK_BYTES", 0)
    return shutil.copytree(model_dir, tmp_path / "model")


def entries(model):
    return sorted(model.parent.glob("cache/draftsmith/packed/*/weights.bin"))


def test_a_second_start_reads_only_the_cache(cached, monkeypatch):
    first = [load_target(cached, quantization=choice) for choice in ("none", "int4")]
    assert len(entries(cached)) == 2
    monkeypatch.setattr(packed.WeightPacker, "pack", None)
    for before, choice in zip(first, ("none", "int4"), strict=True):
        again = load_target(cached, quantization=choice)
        assert torch.equal(logits_of(again), logits_of(before))
        assert (again.spec, again.divergence()) == (before.spec, before.divergence())


def test_a_change_that_keeps_size_and_mtime_is_packed_again(cached):
    file = cached / "model.safetensors"
    before = file.stat()
    load_target(cached)
    model = make_model()
    model.model.embed_tokens.weight.data[PROMPT[0]] *= -1
    model.save_pretrained(cached.with_name("changed"))
    shutil.copyfile(cached.with_name("changed") / file.name, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert error(logits_of(load_target(cached)), model) < 1e-5
    assert len(entries(cached)) == 1


def test_weights_are_never_mixed_with_those_of_replaced_files(cached):
    target = load_target(cached)
    save_model(cached, seed=1)
    assert error(logits_of(target), make_model()) < 1e-5
    for read_later in ("model", "frozen"):
        with pytest.raises(draftsmith.UserError, match="have changed since it was opened"):
            getattr(target, read_later)


@pytest.mark.parametrize("damage", ["cut", "layer", "embedding", "cut index", "lost part"])
def test_a_damaged_entry_is_packed_again(damage, cached, caplog):
    load_target(cached)
    (file,) = entries(cached)
    content = file.read_bytes()
    index_file = file.with_name("index.json")
    index = json.loads(index_file.read_text())
    if damage == "cut":
        os.truncate(file, len(content) // 2)
    elif damage == "cut index":
        index_file.write_text("{")
    elif damage == "lost part":
        del index["parts"]["output"]
        index_file.write_text(json.dumps(index))
    else:
        _, (_, width), table = index["parts"]["parameters"]["model.embed_tokens.weight"]
        start = table + PROMPT[0] * width * 4 if damage == "embedding" else len(content) // 2
        file.write_bytes(content[:start] + bytes(64) + content[start + 64 :])
    assert error(logits_of(load_target(cached)), make_model()) < 1e-5
    assert file.read_bytes() == content
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_adapter_is_merged_exactly_and_its_cost_is_told(cached, tmp_path, caplog):
    make_model().bfloat16().save_pretrained(cached)
    base = AutoModelForCausalLM.from_pretrained(cached, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear"))
    adapted.save_pretrained(tmp_path / "adapter")
    target = load_target(cached, adapter=str(tmp_path / "adapter"))
    assert error(logits_of(target), adapted.merge_and_unload()) < 1e-5
    (file,) = entries(cached)
    (sizes,) = [record.args for record in caplog.records if "packed weights take" in record.msg]
    assert sizes == (file.stat().st_size / 1e9, file.parent)
    assert "merged exactly, in float32" in caplog.text


def test_without_room_for_the_cache_the_model_still_loads(cached, monkeypatch, caplog):
    monkeypatch.setattr(packed_cache, "SPARE_DISK_BYTES", 1e18)
    assert error(logits_of(load_target(cached)), make_model()) < 1e-5
    assert "too full" in caplog.text and not entries(cached)


def test_missing_weights_are_not_blamed_on_the_cache(cached, caplog):
    (cached / "model.safetensors").unlink()
    with pytest.raises(draftsmith.UserError, match="Could not load"):
        load_target(cached)
    assert "cannot be written" not in caplog.text


def test_entries_that_are_old_or_orphaned_are_removed(cached):
    moved = shutil.copytree(cached, cached.with_name("gone"))
    load_target(cached, quantization="int8")
    (old,) = entries(cached)
    load_target(moved)
    load_target(cached)
    assert len(entries(cached)) == 3
    shutil.rmtree(moved)
    os.utime(old.parent, (0, 0))
    load_target(cached, quantization="int4")
    assert len(entries(cached)) == 2 and not old.exists()


def test_a_store_is_not_continued_at_another_quantization(model_dir, tmp_path, cli):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}", "data.max_new_tokens=8", "target.device=cpu"]
    assert "KL divergence" in cli("data", *words, "data.rows=2", "target.quantization=int4").err
    assert "int4" in cli("data", *words, "data.rows=4", "target.quantization=none", status=2).err

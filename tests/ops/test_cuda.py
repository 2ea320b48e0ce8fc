"""These need a GPU. Each fails if its feature falls back, which users would see only as a warning."""

import warnings

import pytest
import torch
from tiny import HEADS, make_head, make_model, make_tokenizer, reference

import draftsmith
from draftsmith.engine.params import SamplingParams
from draftsmith.heads import flex
from draftsmith.heads.flex import flex_error
from draftsmith.heads.folder import save_head

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPT = [5, 9, 17, 5, 9, 17, 40, 41, 5, 9, 80, 3]


def load(target, name, folder, runtime):
    save_head(make_head(target, name), folder / "head")
    options = {"lookup": True, "nodes": 12, "tokenizer": make_tokenizer(), "runtime": runtime}
    return draftsmith.load(make_model().cuda(), folder / "head", **options)


@pytest.mark.parametrize("head", ["eagle3", "dspark"])
def test_training_and_decoding(head, model_dir, tmp_path, cli):
    words = [f"target.name={model_dir}", "target.device=cuda", f"head={head}", f"output_dir={tmp_path}"]
    ran = cli("run", *words, "train.max_steps=4", "data.rows=32", "data.max_new_tokens=16", "eval.limit=1")
    decoder = draftsmith.load(model_dir, tmp_path / "head", lookup=True, dtype="float32", device="cuda")
    assert decoder.generate(PROMPT, 30).tokens == reference(decoder.model, PROMPT, 30)
    assert "failed" not in ran.err


@pytest.mark.parametrize(("name", "runtime"), [("eagle3", "compiled"), *((name, "auto") for name in HEADS)])
def test_drafting_and_verifying_are_captured(target, name, runtime, tmp_path):
    decoder = load(target, name, tmp_path, runtime)
    assert decoder.generate(PROMPT, 40).tokens == reference(decoder.model, PROMPT, 40)
    assert decoder._llm.target.runtime == ("native (Triton)" if runtime == "auto" else "native (compiled)")
    prompts = [PROMPT[:length] for length in (3, 7, 12)]
    batch = decoder.generate_batch(prompts, 20)
    assert [output.tokens for output in batch] == [reference(decoder.model, prompt, 20) for prompt in prompts]
    engine = decoder._llm.idle[0].engine
    assert engine.round_graphs.graphs.recorded


def test_a_round_never_waits_for_the_whole_stream(target, tmp_path):
    decoder = load(target, "eagle3", tmp_path, "eager")
    decoder.generate(PROMPT, 40)
    rounds = decoder._llm.generate_rounds(PROMPT, SamplingParams(max_new_tokens=40))
    next(rounds)
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            count = len(list(rounds))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # It waits for an event, which this mode does not report.
    assert count and not any("synchronizing CUDA" in str(wait.message) for wait in waits)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 3e-2)])
def test_flex_attention_and_its_gradients(dtype, tolerance):
    like = torch.empty(0, device="cuda", dtype=dtype, requires_grad=True)
    assert flex_error(flex.compiled_kernel(), like, heads=8, size=64, kv_heads=2) < tolerance

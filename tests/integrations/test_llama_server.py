"""A round trip through a real llama-server, where PATH has one that can load the head."""

import shlex
import shutil
import subprocess

import gguf
import pytest
from replaying import measure, plan_for
from tiny import START, STOP, make_tokenizer
from transformers import AutoModelForCausalLM

import draftsmith
from draftsmith.errors import UserError
from draftsmith.integrations.base import ExportedHead
from draftsmith.integrations.gguf_model import write_draft_model
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource

NEW_TOKENS = 16
DRAFTED = 3


def has_recent_server():
    if shutil.which("llama-server") is None:
        return False
    usage = subprocess.run(["llama-server", "--help"], capture_output=True, text=True, timeout=60).stdout
    return "--no-spec-draft-backend-sampling" in usage


pytestmark = pytest.mark.skipif(not has_recent_server(), reason="no llama-server on PATH that takes our draft flags")


def write_target(model_dir, path):
    """The tiny Llama as a GGUF file, in float32."""
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(make_tokenizer().convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(["a b"])  # llama.cpp wants one, though prompts reach it as ids
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(STOP)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # [heads, half, pair, in] -> [heads, pair, half, in]: llama.cpp rotates neighbouring channels.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_llama_server_accepts_what_our_chain_does(model_dir, trained, tmp_path, cli):
    write_target(model_dir, tmp_path / "target.gguf")
    folder = tmp_path / "export"
    cli("export", f"drafter.head={trained / 'head'}", "export.format=gguf", f"export.path={folder}")
    tokenizer = make_tokenizer()
    prompts = [tokenizer.encode(f"<s>user\nCount to {number}.</s>\n<s>assistant\n") for number in range(16)]

    command = shlex.join(["llama-server", "-m", str(tmp_path / "target.gguf"), "-t", "1"])
    plan = plan_for(
        "llama.cpp", command, drafted=[DRAFTED], concurrency=[1], max_new_tokens=NEW_TOKENS, side_by_side=True
    )
    plan.exports["head"] = ExportedHead(folder / "head.gguf", "eagle3")
    try:
        found = measure(plan, prompts, tokenizer, tmp_path)
    except UserError as error:
        if "unknown model architecture: 'eagle3'" in str(error):
            pytest.skip("this llama-server is too old to load the head")
        raise

    decoder = draftsmith.load(
        model_dir, trained / "head", nodes=DRAFTED + 1, tree="chain", dtype="float32", device="cpu"
    )
    generations = [decoder.generate(prompt, NEW_TOKENS) for prompt in prompts]
    ours = sum(len(one.tokens) - 1 for one in generations) / sum(one.rounds for one in generations)
    assert ours > 1.1  # or else a head that drafts rubbish would pass

    head = found.entries[0]
    assert head.acceptance_length == pytest.approx(ours, rel=0.05)
    assert head.identical_outputs >= 0.9 * head.requests
    assert [entry.name for entry in found.entries] == [
        "head",
        "head, least probability 0.5",
        "n-grams",
        "head and n-grams",
    ]


def test_llama_server_accepts_nearly_all_drafts_of_the_target_as_its_own_small_model(model_dir, tmp_path):
    write_target(model_dir, tmp_path / "target.gguf")
    source = ModelSource.find(TargetConfig(name=str(model_dir)))
    write_draft_model(source, source, tmp_path / "small.gguf")
    prompts = [source.chat.prompt_tokens(f"Count to {number}.") for number in range(8)]
    command = shlex.join(["llama-server", "-m", str(tmp_path / "target.gguf"), "-t", "1"])
    plan = plan_for("llama.cpp", command, drafted=[DRAFTED], concurrency=[1], max_new_tokens=NEW_TOKENS, levers=False)
    plan.exports["head"] = ExportedHead(tmp_path / "small.gguf", plan.integration.draft_model_method)
    (entry,) = measure(plan, prompts, source.tokenizer, tmp_path).entries
    assert entry.acceptance_length > DRAFTED

"""The layouts that published heads come in, each against a reference that shares no code with draftsmith."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import SMALL_DATA
from safetensors.torch import load_file, save_file
from scripted import ByHand, assert_the_kernel_drafts_as_torch_does
from tiny import make_head, make_target, reference
from transformers import AutoConfig, AutoModel
from transformers.cache_utils import DFlashCache
from unrolled import document_of, training_logits

import draftsmith
from draftsmith.export.config import FORMATS
from draftsmith.heads.adapters import adapter_for
from draftsmith.heads.folder import load_head
from draftsmith.train import objective
from draftsmith.train.objective import unroll

WIDTH, VOCABULARY, HEAD_DIM, BLOCK, MASK_TOKEN = 32, 259, 32, 4, 258
TAPS = [1, 2, 3]
KEPT = torch.arange(3, 203)  # the tokens of a reduced vocabulary
LAYER_CONFIG = {
    "hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1,
    "head_dim": HEAD_DIM, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "vocab_size": VOCABULARY,
}  # fmt: skip
EMBEDDING = "embed_tokens.weight"


def random_tensors(shapes):
    rng = torch.Generator().manual_seed(0)
    return {
        f"{name}.weight": (len(shape) == 1) + 0.2 * torch.randn(shape, generator=rng) for name, shape in shapes.items()
    }


def layer_shapes(prefix, width, inputs):
    shapes = {"self_attn.q_proj": (64, inputs), "self_attn.k_proj": (32, inputs), "self_attn.v_proj": (32, inputs)}
    shapes |= {"self_attn.o_proj": (width, 64), "input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes |= {"mlp.gate_proj": (64, width), "mlp.up_proj": (64, width), "mlp.down_proj": (width, 64)}
    return {prefix + name: shape for name, shape in shapes.items()}


def eagle3(width=WIDTH, embedding=False, output=True, **config):
    shapes = layer_shapes("midlayer.", width, 2 * width)
    shapes |= {"fc": (width, 3 * WIDTH), "midlayer.hidden_norm": (width,), "norm": (width,)}
    if embedding:
        shapes["embed_tokens"] = (VOCABULARY, width)
    if output:
        shapes["lm_head"] = (VOCABULARY, width)
    config = LAYER_CONFIG | {"hidden_size": width, "eagle_aux_hidden_state_layer_ids": TAPS} | config
    return config, random_tensors(shapes)


def block(embedding=False, reduced=False, markov=False, **config):
    shapes = {"fc": (WIDTH, 3 * WIDTH), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    for prefix in ("layers.0.", "layers.1."):
        shapes |= layer_shapes(prefix, WIDTH, WIDTH)
        shapes |= {f"{prefix}self_attn.q_norm": (HEAD_DIM,), f"{prefix}self_attn.k_norm": (HEAD_DIM,)}
    if embedding:
        shapes["embed_tokens"] = (VOCABULARY, WIDTH)
    if reduced:
        shapes["lm_head"] = (len(KEPT), WIDTH)
    if markov:
        shapes |= {"markov_head.markov_w1": (VOCABULARY, 8), "markov_head.markov_w2": (len(KEPT), 8)}
    tensors = random_tensors(shapes)
    if reduced:
        tensors["d2t"] = KEPT - torch.arange(len(KEPT))
    nested = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 1, 2]} | config.pop("dflash_config", {})
    return LAYER_CONFIG | {"block_size": BLOCK, "dflash_config": nested} | config, tensors


def publish(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def imported(folder, target):
    head = load_head(folder, target.spec)
    head.attach(target.frozen)
    return head


# The references follow what engines document, with whole sequences and explicit masks.


def norm(x, weight):
    return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def rotate(x, positions):
    angles = positions[:, None] * 1e4 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def layer(tensors, prefix, residual, query_inputs, key_inputs, visible):
    """The queries stand at the last positions of the keys."""

    def weight(name):
        return tensors[f"{prefix}{name}.weight"]

    positions = torch.arange(len(key_inputs))
    queries = (query_inputs @ weight("self_attn.q_proj").T).view(-1, 2, HEAD_DIM).transpose(0, 1)
    keys = key_inputs @ weight("self_attn.k_proj").T
    if f"{prefix}self_attn.q_norm.weight" in tensors:
        queries, keys = norm(queries, weight("self_attn.q_norm")), norm(keys, weight("self_attn.k_norm"))
    scores = rotate(queries, positions[-len(query_inputs) :]) @ rotate(keys, positions).T / HEAD_DIM**0.5
    mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ (key_inputs @ weight("self_attn.v_proj").T)
    state = residual + mixed.transpose(0, 1).flatten(1) @ weight("self_attn.o_proj").T
    x = norm(state, weight("post_attention_layernorm"))
    return state + (F.silu(x @ weight("mlp.gate_proj").T) * (x @ weight("mlp.up_proj").T)) @ weight("mlp.down_proj").T


def eagle3_logits(tensors, frozen, features, tokens, depth, window=None):
    embedding = tensors.get(EMBEDDING, frozen.embedding)
    states = features @ tensors["fc.weight"].T
    for _ in range(depth):
        embedded = norm(embedding[tokens[1 : len(states) + 1]], tensors["midlayer.input_layernorm.weight"])
        x = torch.cat([embedded, norm(states, tensors["midlayer.hidden_norm.weight"])], dim=-1)
        visible = torch.ones(len(x), len(x)).tril().triu(1 - (window or len(x))).bool()
        newest = layer(tensors, "midlayer.", states, x, x, visible)[-1:]
        states = torch.cat([states, newest])
        yield norm(newest[0], tensors["norm.weight"]) @ tensors.get("lm_head.weight", frozen.unembedding).T


def block_logits(tensors, frozen, features, tokens, masks):
    """`masks` has a window and whether it is causal for each layer."""
    anchor = len(features)
    context = norm(features @ tensors["fc.weight"].T, tensors["hidden_norm.weight"])
    state = tensors.get(EMBEDDING, frozen.embedding)[[tokens[anchor], *[MASK_TOKEN] * (BLOCK - 1)]]
    distances = torch.arange(anchor, anchor + BLOCK)[:, None] - torch.arange(anchor + BLOCK)
    for index, (window, causal) in enumerate(masks):
        visible = (distances < (window or torch.inf)) & (distances >= (0 if causal else -torch.inf))
        x = norm(state, tensors[f"layers.{index}.input_layernorm.weight"])
        state = layer(tensors, f"layers.{index}.", state, x, torch.cat([context, x]), visible)
    logits = norm(state, tensors["norm.weight"]) @ tensors.get("lm_head.weight", frozen.unembedding).T
    if "markov_head.markov_w1.weight" not in tensors:
        return logits[1:]
    codes = tensors["markov_head.markov_w1.weight"][tokens[anchor : anchor + BLOCK]]
    return logits + codes @ tensors["markov_head.markov_w2.weight"].T


FULL = (None, False)
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
SLIDING = {"layer_types": ["sliding_attention"], "use_sliding_window": True}
BOTH_SLIDE = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 6}
NO_WINDOW = {"sglang", "gguf", "transformers"}


def of_speculators(checkpoint, **top_level):
    """The same head as that project's trainer saves it."""
    config, tensors = checkpoint
    layer_config = {key: value for key, value in config.items() if key in LAYER_CONFIG | SLIDING | MIXED}
    return {"transformer_layer_config": layer_config, **top_level}, tensors


SPECULATORS_BLOCK = {
    "aux_hidden_state_layer_ids": TAPS, "block_size": BLOCK, "mask_token_id": MASK_TOKEN,
    "sliding_window_non_causal": False, "sample_from_anchor": False,
}  # fmt: skip
#: Each checkpoint, a block head's masks, and the formats that would not run it as it is.
LAYOUTS = {
    "own embedding": (eagle3(embedding=True), None, {"sglang", "transformers"}),
    "shared output": (eagle3(output=False), None, {"transformers"}),
    "narrow": (eagle3(width=16, embedding=True, target_hidden_size=WIDTH), None, {"transformers"}),
    "wide": (eagle3(width=64, embedding=True, target_hidden_size=WIDTH), None, {"transformers"}),
    "mrope": (eagle3(rope_scaling={"type": "mrope", "mrope_section": [4, 6, 6]}), None, {"transformers"}),
    "window": (eagle3(**SLIDING, sliding_window=5), None, NO_WINDOW),
    "window shorter than a draft": (eagle3(**SLIDING, sliding_window=1), None, NO_WINDOW),
    "speculators' default": (
        of_speculators(block(**BOTH_SLIDE), **SPECULATORS_BLOCK),
        [(6, True)] * 2,
        NO_WINDOW - {"gguf"},
    ),
    "speculators, full": (of_speculators(block(), **SPECULATORS_BLOCK), [FULL, FULL], set()),
    "speculators, mixed": (
        of_speculators(block(**MIXED), **SPECULATORS_BLOCK),
        [(6, True), FULL],
        {"speculators", *NO_WINDOW},
    ),
    "block, own embedding": (block(embedding=True), [FULL, FULL], {"sglang", "transformers", "gguf"}),
    "block, reduced": (block(reduced=True, embedding=True), [FULL, FULL], {"sglang", "transformers"}),
    "markov, reduced": (block(reduced=True, markov=True), [FULL, FULL], {"sglang", "transformers"}),
    "sliding": (block(**MIXED), [(6, True), FULL], {"sglang", "speculators", "transformers", "gguf"}),
    "sliding two-way": (block(**MIXED, is_causal=False), [(6, False), FULL], {"sglang"}),
    "use_swa": (block(dflash_config={"use_swa": True, "swa_window_size": 5}), [(5, False), (5, False)], {"sglang"}),
    "causal": (
        block(dflash_config={"causal": True}),
        [(None, True), (None, True)],
        {"sglang", "speculators", "transformers"},
    ),
}
every_layout = pytest.mark.parametrize("name", LAYOUTS)
ROW = 11


def reference_logits(name, target, document):
    """For each depth of the draft that starts at `ROW` and follows the document."""
    (config, tensors), masks, _ = LAYOUTS[name]
    features = document.signals.features[: ROW + 1, TAPS].flatten(1).float()
    if masks:
        return list(block_logits(tensors, target.frozen, features, document.tokens, masks))
    return list(eagle3_logits(tensors, target.frozen, features, document.tokens, 3, config.get("sliding_window")))


@every_layout
def test_training_computes_the_published_head(name, target, tmp_path):
    document = document_of(target, 24)
    ours = training_logits(imported(publish(tmp_path, *LAYOUTS[name][0]), target), [document])
    for depth, expected in enumerate(reference_logits(name, target, document)):
        torch.testing.assert_close(ours[ROW, depth], expected, atol=5e-4, rtol=1e-3)


@every_layout
@torch.no_grad()
def test_every_drafter_computes_the_published_head(name, target, tmp_path):
    document = document_of(target, 24)
    head = load_head(publish(tmp_path, *LAYOUTS[name][0]), target.spec)
    drafter = ByHand(head, target, document)
    tokens = KEPT if "reduced" in name else torch.arange(VOCABULARY)
    for depth, expected in enumerate(reference_logits(name, target, document)[:3]):
        chances = drafter.expand([document.tokens[ROW + depth + 1]], [0], 4) if depth else drafter.begin(ROW, 4)
        best = expected.softmax(0).topk(4)
        assert list(chances) == tokens[best.indices].tolist()
        torch.testing.assert_close(torch.tensor([*chances.values()]), best.values, atol=1e-4, rtol=2e-3)
    assert_the_kernel_drafts_as_torch_does(head, target, document)


@every_layout
def test_it_is_exported_as_it_is_or_refused(name, target, model_dir, tmp_path):
    checkpoint, _, refusing = LAYOUTS[name]
    settings = {"drafter.head": publish(tmp_path / "published", *checkpoint), "export.dtype": "float32"}
    run = draftsmith.Run(tmp_path, model_dir, settings=settings)
    document = document_of(target, 24)
    for engine in FORMATS:
        if engine in refusing:
            with pytest.raises(draftsmith.UserError, match="would not run this head as trained"):
                run.export(engine)
            continue
        folder = run.export(engine).folder
        if engine != "gguf":  # test_gguf.py holds those against llama.cpp
            ours = training_logits(imported(folder, target), [document])
            torch.testing.assert_close(ours[ROW, 1], reference_logits(name, target, document)[1], atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["narrow", "window", "shared output", "markov, reduced", "sliding"])
def test_training_from_it_keeps_its_layout(name, on_store, target, model_dir, tmp_path, cli):
    config, tensors = LAYOUTS[name][0]
    published = publish(tmp_path / "published", config, tensors)
    cli("train", *on_store, f"train.init_from={published}", f"output_dir={tmp_path / 'run'}", "train.max_steps=2")
    head = load_head(tmp_path / "run")
    assert head.options == imported(published, target).options
    assert not torch.equal(head.fc.weight, tensors["fc.weight"])
    if EMBEDDING in tensors:
        assert torch.equal(head.own_embedding, tensors[EMBEDDING])
    decoder = draftsmith.load(target.model, tmp_path / "run", nodes=8, tokenizer=target.chat.tokenizer)
    assert decoder.generate([5, 6, 7], 16).tokens == reference(target.model, [5, 6, 7], 16)


def test_mere_copies_of_the_targets_matrices_are_not_stored(on_store, target, tmp_path, cli):
    config, tensors = block()
    copies = {EMBEDDING: target.frozen.embedding.bfloat16(), "lm_head.weight": target.frozen.unembedding.half()}
    words = [*on_store, f"train.init_from={publish(tmp_path / 'copies', config, tensors | copies)}"]
    for steps in (1, 2):  # the second run resumes
        cli("train", *words, f"output_dir={tmp_path / 'run'}", f"train.max_steps={steps}")
    stored = load_file(tmp_path / "run/head/model.safetensors")
    assert not any(tensor.shape == (VOCABULARY, WIDTH) for tensor in stored.values())
    assert load_head(tmp_path / "run").options == imported(publish(tmp_path / "bare", config, tensors), target).options


def test_one_trained_row_makes_an_embedding_the_heads_own(target, tmp_path):
    config, tensors = block()
    embedding = target.frozen.embedding.clone()
    embedding[MASK_TOKEN] += 0.01
    assert torch.equal(
        imported(publish(tmp_path, config, tensors | {EMBEDDING: embedding}), target).own_embedding, embedding
    )


def test_a_copy_of_gemmas_unscaled_embedding_is_a_copy(tmp_path):
    gemma = make_target("gemma3_text")
    config, tensors = eagle3()
    assert (
        imported(
            publish(tmp_path, config, tensors | {EMBEDDING: gemma.model.model.embed_tokens.weight.detach()}), gemma
        ).own_embedding
        is None
    )


def test_an_eagle_head_reads_its_own_embedding(target, tmp_path):
    shapes = layer_shapes("layers.0.", WIDTH, WIDTH) | {"fc": (WIDTH, 2 * WIDTH), "embed_tokens": (VOCABULARY, WIDTH)}
    del shapes["layers.0.input_layernorm"]
    tensors = random_tensors(shapes)
    document = document_of(target, 24)
    final = document.signals.features[: ROW + 1, 4].float()
    x = torch.cat([tensors[EMBEDDING][document.tokens[1 : ROW + 2]], final], dim=-1) @ tensors["fc.weight"].T
    state = layer(tensors, "layers.0.", x, x, x, torch.ones(ROW + 1, ROW + 1).tril().bool())[-1]
    ours = training_logits(imported(publish(tmp_path, LAYER_CONFIG, tensors), target), [document])
    torch.testing.assert_close(ours[ROW, 0], state @ target.frozen.unembedding.T, atol=5e-4, rtol=1e-3)


@torch.no_grad()
def test_sliding_layers_are_those_of_transformers(target, tmp_path):
    sizes = {key: value for key, value in LAYER_CONFIG.items() if key != "rope_theta"}
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    own = {"num_hidden_layers": 2, "target_layer_ids": [0, 1, 2], "block_size": BLOCK, "mask_token_id": MASK_TOKEN}
    config = AutoConfig.for_model("muse_glimmer_assistant", **sizes, **no_tokens, **own, **MIXED, initializer_range=0.2)
    assistant = AutoModel.from_config(config).eval()
    for parameter in assistant.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    assistant.save_pretrained(tmp_path)

    document = document_of(target, 24)
    embedded = target.frozen.embedding[[document.tokens[ROW + 1], *[MASK_TOKEN] * (BLOCK - 1)]]
    features = document.signals.features[: ROW + 1, TAPS].flatten(1).float()
    cache = DFlashCache(config=config)
    cache.set_previous_accepted_tokens(ROW + 1)
    states = assistant(embedded[None], features[None], cache=cache).last_hidden_state[0, 1:]
    ours = training_logits(imported(tmp_path, target), [document])
    for depth, state in enumerate(states):
        torch.testing.assert_close(ours[ROW, depth], state @ target.frozen.unembedding.T, atol=5e-4, rtol=1e-3)


def nested_ids(ids):
    return eagle3(eagle_aux_hidden_state_layer_ids=None, eagle_config={"eagle_aux_hidden_state_layer_ids": ids})


@pytest.mark.parametrize(
    ("checkpoint", "family", "taps"),
    [
        (nested_ids([0, 1, 2]), "llama", (1, 2, 3)),
        (nested_ids([1, 2, 3]), "llama", (2, 3, 5)),
        (nested_ids([2, 3, 4]), "llama", (2, 3, 5)),  # no layer is left as number 4, so these are entered
        (nested_ids([1, 2, 3]), "deepseek_v3", (2, 3, 5)),
        (nested_ids([0, 2, 3]), "deepseek_v3", (0, 2, 3)),
        (eagle3(eagle_aux_hidden_state_layer_ids=[1, 2, 4]), "llama", (1, 2, 5)),
        (block(dflash_config={"target_layer_ids": [0, 1, 3]}), "llama", (1, 2, 5)),
    ],
)
def test_layer_ids_are_read_as_engines_read_them(checkpoint, family, taps, target, tmp_path):
    assert load_head(publish(tmp_path, *checkpoint), replace(target.spec, model_type=family)).taps == taps


def test_layer_ids_beyond_the_target_are_refused(target, tmp_path):
    with pytest.raises(draftsmith.UserError, match=r"reads the layers \[1, 2, 5\], and llama has 4"):
        load_head(publish(tmp_path, *eagle3(eagle_aux_hidden_state_layer_ids=[1, 2, 5])), target.spec)


@torch.no_grad()
def states_with_last_before_norm(model, tokens):
    outputs = []
    last_layer = list(model.get_decoder().get_submodule("h" if model.config.model_type == "gpt2" else "layers"))[-1]
    with last_layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([*states[:-1], *outputs]).transpose(0, 1)  # [positions, layer id, width]


@pytest.mark.parametrize(
    ("family", "runtime"),
    [("llama", "auto"), ("llama", "eager"), ("llama", "generic"), ("qwen3_5_text", "auto"), ("gpt2", "auto")],
)
def test_a_head_gets_the_last_layer_before_the_norm(family, runtime, tmp_path):
    target = make_target(family, runtime)
    config, tensors = eagle3(eagle_aux_hidden_state_layer_ids=[1, 2, 4])
    prompt = list(range(40, 52))
    output = reference(target.model, prompt, 2)
    features = states_with_last_before_norm(target.model, prompt)[:, [1, 2, 4]].flatten(1)

    # The head's output matrix is made to draft the target's next token from this state, and from hardly any other.
    tensors["lm_head.weight"] = torch.eye(WIDTH)
    (state,) = eagle3_logits(tensors, target.frozen, features, prompt + output, depth=1)
    others = torch.randn(VOCABULARY, WIDTH)
    tensors["lm_head.weight"] = others - (others @ state)[:, None] * state / state.square().sum()
    tensors["lm_head.weight"][output[1]] = 0.2 * state / state.norm()
    options = {"nodes": 2, "tokenizer": target.chat.tokenizer, "runtime": runtime}
    decoder = draftsmith.load(target.model, publish(tmp_path, config, tensors), **options)
    assert decoder.generate(prompt, 3).sources[1] == "head"


@pytest.mark.parametrize("features", ["stored", "online"])
def test_a_head_on_the_last_layer_trains_and_exports(features, target, model_dir, tmp_path, cli, monkeypatch):
    batches = []
    monkeypatch.setattr(objective, "unroll", lambda head, batch: batches.append(batch) or unroll(head, batch))
    published = publish(tmp_path / "published", *eagle3(eagle_aux_hidden_state_layer_ids=[1, 2, 4]))
    run = [f"target.name={model_dir}", f"output_dir={tmp_path / 'run'}"]
    cli("train", *run, *SMALL_DATA, f"data.features={features}", f"train.init_from={published}", "train.max_steps=1")
    last_layer, final = batches[0].features[:, -1].float(), batches[0].final.float()
    torch.testing.assert_close(target.model.model.norm(last_layer), final, atol=0.05, rtol=0.02)
    assert not torch.allclose(last_layer, final, atol=0.5)

    cli("export", *run, "export.format=vllm")
    config = json.loads((tmp_path / "run/export/vllm/config.json").read_text())
    assert config["eagle_aux_hidden_state_layer_ids"] == [1, 2, 4]
    assert "head.taps" in cli("export", *run, "export.format=sglang", status=2).err


@pytest.mark.parametrize(
    ("family", "taps", "obstacle"),
    [
        ("llama", [2], "skips fc"),
        ("llama", [1, 2, 3], None),
        ("deepseek_v3", [1, 2, 3], "a layer early"),
        ("deepseek_v3", [2, 3], None),
    ],
)
def test_taps_that_sglang_misreads_are_an_obstacle(family, taps, obstacle, target):
    head = make_head(target, "eagle3", taps=taps)
    head.target = replace(head.target, model_type=family)
    assert [obstacle in found for found in adapter_for(head).obstacles("sglang")] == [True] * bool(obstacle)
    assert adapter_for(head).obstacles("vllm") == []


def test_speculators_output_folder_stands_for_its_best_checkpoint(target, tmp_path):
    options = {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}
    checkpoint = eagle3(embedding=True, **SLIDING, sliding_window=2048)
    config, tensors = of_speculators(checkpoint, eagle_aux_hidden_state_layer_ids=TAPS, **options)
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    for epoch in (0, 1):
        publish(tmp_path / str(epoch), config, tensors | {"input_norm.weight": torch.full((3 * WIDTH,), epoch + 1.0)})
        torch.save({}, tmp_path / f"{epoch}/optimizer_state_dict.pt")
    with pytest.raises(draftsmith.UserError, match="one of the checkpoints in it: 0, 1"):
        load_head(tmp_path, target.spec)
    (tmp_path / "checkpoint_best").symlink_to("0")
    assert load_head(tmp_path, target.spec).input_norm.weight[0] == 1
    decoder = draftsmith.load(target.model, tmp_path, nodes=4, tokenizer=target.chat.tokenizer)
    assert decoder.generate([5, 6, 7], 8).tokens == reference(target.model, [5, 6, 7], 8)


@pytest.mark.parametrize("file", ["model{}.safetensors", "pytorch_model{}.bin"])
def test_eagles_checkpoints_need_only_their_config(file, target, tmp_path):
    config, tensors = eagle3()
    (folder := tmp_path / "state_0").mkdir()
    save = save_file if file.endswith("safetensors") else torch.save
    save(tensors, folder / file.format(""))
    save({"weight": target.frozen.unembedding.clone()}, folder / file.format("_1"))  # accelerate's second model
    for given in (tmp_path, folder):
        with pytest.raises(draftsmith.UserError, match=r"state_0 lack their config"):
            load_head(given, target.spec)
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(load_head(folder, target.spec).fc.weight, tensors["fc.weight"])


def test_unfinished_outputs_name_the_command_that_finishes_them(target, tmp_path):
    (tmp_path / "run-step9").mkdir()
    torch.save({"draft_state_dict": eagle3()[1]}, tmp_path / "run-step9/training_state.pt")
    with pytest.raises(draftsmith.UserError, match="specforge export"):
        load_head(tmp_path, target.spec)
    with pytest.raises(draftsmith.UserError, match="speculators stitch-mtp"):
        load_head(publish(tmp_path, {"speculators_model_type": "mtp"}, {}), target.spec)


def test_a_confidence_head_may_read_the_state_alone(target, tmp_path):
    config, tensors = with_tensors(block(reduced=True, markov=True), **{"confidence_head.proj": (1, WIDTH)})
    head = imported(publish(tmp_path, config, tensors | {"confidence_head.proj.bias": torch.ones(1)}), target)
    state = torch.randn(3, WIDTH + 8)
    torch.testing.assert_close(head.confidence(state), state[:, :WIDTH] @ tensors["confidence_head.proj.weight"][0] + 1)


def with_tensors(checkpoint, **shapes):
    config, tensors = checkpoint
    return config, tensors | random_tensors(shapes)


@pytest.mark.parametrize(
    ("checkpoint", "what"),
    [
        (eagle3(eagle_config={"use_aux_hidden_state": False}), "use_aux_hidden_state=false"),
        (eagle3(rope_scaling={"type": "spiral"}), "spiral rotary scaling"),
        (eagle3(**SLIDING), "sliding attention with no sliding_window"),
        (block(dflash_config={"projector_type": "dspark"}), "sample_from_anchor=True"),
        (with_tensors(eagle3(), gate=(4, 4)), "a layout with gate.weight"),
        (with_tensors(block(), fc=(16, 3 * WIDTH)), "a width of 16"),
        (block(rope_is_neox_style=False), "rope_is_neox_style=False"),
        (block(**MIXED | {"sliding_window": 2}), "a sliding window of 2"),
    ],
)
def test_an_unsupported_layout_is_not_called_damaged(checkpoint, what, target, tmp_path):
    with pytest.raises(draftsmith.UserError, match=f"uses {what}.*which draftsmith does not run"):
        load_head(publish(tmp_path, *checkpoint), target.spec)


def test_a_quantised_head_is_refused(target, tmp_path):
    with pytest.raises(draftsmith.UserError, match="has quantised weights"):
        load_head(publish(tmp_path, *eagle3(quantization_config={"quant_method": "fp8"})), target.spec)


def test_a_new_head_cannot_have_an_imported_layout(on_store, tmp_path, cli):
    said = cli("train", *on_store, f"output_dir={tmp_path}", "head.own_embedding=true", status=2)
    assert "head.own_embedding describes an imported head" in said.err

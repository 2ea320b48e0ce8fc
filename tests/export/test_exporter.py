import json
import pickle
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import HEADS, make_head, reference
from transformers import AutoModel, AutoModelForCausalLM
from transformers.generation import candidate_generator
from unrolled import document_of, training_logits

import draftsmith
from draftsmith.export import exporter
from draftsmith.export.config import FORMATS, ExportConfig
from draftsmith.heads.adapters import ADAPTERS
from draftsmith.heads.adapters.decoder import DecoderAdapter
from draftsmith.heads.folder import load_head, save_head, weights_digest
from draftsmith.integrations.target import ExportTarget
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource

PAIRS = [(engine, adapter.method) for adapter in ADAPTERS for engine in adapter.engines if adapter.method in HEADS]
PAIRS += [("vllm", "eagle3-deep"), ("vllm", "medusa-separate"), ("speculators", "eagle3.1")]


@pytest.fixture
def export(target, model_dir, tmp_path, cli):
    def call(name, engine, *more, status=0, **options):
        save_head(head := make_head(target, name, **options), tmp_path / "head")
        said = cli(
            "export",
            f"target.name={model_dir}",
            f"output_dir={tmp_path}",
            f"export.format={engine}",
            *more,
            status=status,
        )
        return head, tmp_path / "export" / engine, said

    return call


@pytest.mark.parametrize(("engine", "name"), PAIRS)
def test_exports_compute_what_their_source_does(engine, name, export, target):
    head, folder, said = export(name, engine)
    assert str(folder) in said.out.split("Serve it with")[1] and "## Recipe" in (folder / "README.md").read_text()
    if engine == "gguf":  # test_gguf_export.py holds the rest of the file against llama.cpp
        reader = gguf.GGUFReader(folder / "head.gguf")
        architecture = reader.fields["general.architecture"].contents()
        assert reader.fields[f"{architecture}.target_layers"].contents() == list(head.taps)
        return
    imported, documents = load_head(folder, target.spec), [document_of(target, 16)]
    imported.attach(target.frozen)
    torch.testing.assert_close(
        training_logits(imported, documents), training_logits(head, documents), atol=2e-4, rtol=1e-3
    )


@pytest.mark.parametrize("engine", ["vllm", "gguf"])
def test_half_precision_halves_the_file(engine, export):
    sizes = [
        max(f.stat().st_size for f in export("eagle3", engine, f"export.dtype={dtype}")[1].iterdir())
        for dtype in ("float32", "bfloat16")
    ]
    assert sizes[1] < 0.6 * sizes[0]


def test_the_eagle3_layout_is_the_one_that_engines_read(export):
    head, folder, said = export("eagle3", "vllm")
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    assert config["eagle_aux_hidden_state_layer_ids"] == [1, 2, 3]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 1, 2]
    assert (config["rope_theta"], config["draft_vocab_size"], config["tie_word_embeddings"]) == (1e6, 200, False)
    assert torch.equal(tensors["d2t"] + torch.arange(200), head.vocabulary)
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], head.vocabulary) and "midlayer.hidden_norm.weight" in tensors
    assert json.loads(shlex.split(said.out.splitlines()[-1])[-1])["method"] == "eagle3"


@pytest.mark.parametrize(
    ("name", "engine", "options", "reason"),
    [
        ("eagle3", "gguf", {"norm_output": True}, "head.norm_output"),
        ("eagle3", "sglang", {"norm_before_residual": True}, "head.norm_before_residual"),
        ("eagle3", "vllm", {"taps": [1, 2, 4]}, "head.taps"),
        ("eagle3", "gguf", {"num_layers": 2}, "head.num_layers"),
        ("eagle", "vllm", {"bias": True}, "head.bias"),
        ("hydra", "vllm", {}, "takes only"),
    ],
)
def test_what_an_engine_would_run_differently_is_refused(name, engine, options, reason, export):
    _, folder, said = export(name, engine, status=2, **options)
    assert reason in said.err and not folder.exists()


def test_train_warns_of_it_first(on_store, tmp_path, cli):
    said = cli("train", *on_store, f"output_dir={tmp_path}", "head.norm_output=true", "train.max_steps=1").err
    assert said.index("will not export to gguf: it ignores head.norm_output") < said.index("Training")


def test_a_faulty_export_is_discarded(export, monkeypatch):
    def without_input_scale(adapter):
        return {name: tensor for name, tensor in adapter.head.state_dict().items() if "." in name}

    monkeypatch.setattr(DecoderAdapter, "weights", without_input_scale)
    _, folder, said = export("eagle3", "vllm", status=2)
    assert "does not compute what its source does" in said.err and not folder.exists()


def test_an_empty_output_dir_takes_the_files_itself(trained, tmp_path, cli):
    for engine in ("vllm", "vllm", "gguf"):
        cli("export", f"drafter.head={trained / 'head'}", f"output_dir={tmp_path}", f"export.format={engine}")
    assert (tmp_path / "model.safetensors").exists() and (tmp_path / "export/gguf/head.gguf").exists()


def test_an_export_never_replaces_other_files(export, tmp_path):
    assert "not an earlier export" in export("eagle3", "vllm", f"export.path={tmp_path / 'head'}", status=2)[2].err


def test_transformers_drafts_the_same_tokens(on_store, model_dir, tmp_path, cli, monkeypatch):
    cli("train", *on_store, "head=dflash", f"output_dir={tmp_path}", "train.max_steps=30")
    cli("export", f"output_dir={tmp_path}", "export.format=transformers")
    decoder = draftsmith.load(model_dir, tmp_path / "head", nodes=5, tree="chain", dtype="float32", device="cpu")
    assistant, theirs = AutoModel.from_pretrained(tmp_path / "export/transformers"), {}
    kind = next(kind for name, kind in vars(candidate_generator).items() if name.startswith("DFlash"))

    def recorded(self, input_ids, *arguments, real=kind.get_candidates, **options):
        candidates = real(self, input_ids, *arguments, **options)
        theirs[input_ids.shape[1]] = candidates[0][0, input_ids.shape[1] :].tolist()
        return candidates

    monkeypatch.setattr(kind, "get_candidates", recorded)
    agreements = []
    for seed in range(20):
        prompt = torch.randint(256, (9,), generator=torch.Generator().manual_seed(seed)).tolist()
        output, length = decoder.generate(prompt, 16), len(prompt) + 1
        theirs.clear()
        assert (
            reference(decoder.model, prompt, 16, assistant_model=assistant, speculation_type="dflash") == output.tokens
        )
        for one in output.passes[1:]:
            agreements += [a == b for a, b in zip(one.tree.tokens[1:], theirs.get(length, [None]), strict=False)]
            length += len(one.tokens)
    assert len(agreements) > 500 and sum(agreements) >= 0.95 * len(agreements)


def test_original_checkpoints_are_imported_strictly(export, target, tmp_path):
    _, folder, _ = export("eagle", "vllm")
    tensors = load_file(folder / "model.safetensors") | {
        "embed_tokens.weight": target.frozen.embedding,
        "fc.bias": torch.ones(32),
    }
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert load_head(folder, target.spec).fc.bias.sum() == 32
    torch.save(
        {"extra": torch.ones(1)} | {k: v for k, v in tensors.items() if "up_proj" not in k},
        folder / "pytorch_model.bin",
    )
    with pytest.raises(draftsmith.UserError, match=r"extra is left over; layers.0.mlp.up_proj.weight is missing"):
        load_head(folder, target.spec)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(SimpleNamespace(), protocol=2))
    with pytest.raises(draftsmith.UserError, match="more than plain tensors"):
        load_head(folder, target.spec)


def test_an_original_medusa_head_decodes_and_warm_starts(on_store, target, tmp_path, cli):
    shapes = {"0.linear.weight": (32, 32), "0.linear.bias": (32,), "1.weight": (259, 32)}
    tensors = {f"{k}.{name}": torch.randn(shape) for k in range(3) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "medusa_lm_head.safetensors")
    (tmp_path / "config.json").write_text('{"medusa_num_heads": 3, "medusa_num_layers": 1}')
    head, state = load_head(tmp_path, target.spec), torch.randn(1, 32)
    block = state + torch.nn.functional.silu(state @ tensors["2.0.linear.weight"].T + tensors["2.0.linear.bias"])
    torch.testing.assert_close(head.logits(head.step((state,), None, 2, None)[0], 2), block @ tensors["2.1.weight"].T)
    cli("train", *on_store, f"train.init_from={tmp_path}", f"output_dir={tmp_path / 'out'}", "train.max_steps=1")
    assert load_head(tmp_path / "out").depth == 3


def stub_hub(monkeypatch, exists_as_private=None):
    """In place of the hub's client. Returns the uploads that it gets."""
    uploads = []
    repository = SimpleNamespace(private=exists_as_private)

    def create_repo(name, private, exist_ok):
        if repository.private is None:
            repository.private = private
        return SimpleNamespace(repo_id=name)

    def upload_folder(repo_id, folder_path, allow_patterns):
        uploads.append((repo_id, repository.private, folder_path, set(allow_patterns)))

    api = SimpleNamespace(create_repo=create_repo, repo_info=lambda name: repository, upload_folder=upload_folder)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    return uploads


def test_the_hub_is_used_only_when_asked(export, target, monkeypatch):
    uploads = stub_hub(monkeypatch)
    export("eagle3", "vllm")
    _, folder, _ = export("eagle3", "vllm", "export.push_to=someone/head")
    assert uploads == [("someone/head", True, folder, exporter.OWN_FILES)]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **options: folder)
    assert load_head("someone/head", target.spec).taps == (1, 2, 3)


def test_a_private_export_never_goes_to_a_public_repository(export, monkeypatch):
    uploads = stub_hub(monkeypatch, exists_as_private=False)
    _, folder, said = export("eagle3", "vllm", "export.push_to=someone/head", status=2)
    assert "someone/head is public" in said.err and not uploads and (folder / "model.safetensors").exists()
    export("eagle3", "vllm", "export.push_to=someone/head", "export.private=false")
    assert len(uploads) == 1


@pytest.mark.parametrize("engine", FORMATS)
def test_no_exported_file_holds_a_local_path(engine, export, model_dir, tmp_path):
    _, folder, _ = export("dflash", engine)
    for file in folder.iterdir():
        assert str(model_dir.parent).encode() not in file.read_bytes()
        assert str(tmp_path).encode() not in file.read_bytes()


def test_a_hub_head_with_a_learned_mask_vector_is_refused(export, target, tmp_path, monkeypatch):
    _, published, _ = export("dflash", "vllm")
    (published / "mask_embedding.pt").touch()
    (downloaded := tmp_path / "downloaded").mkdir()

    def download(name, allow_patterns):
        for pattern in allow_patterns:
            for file in published.glob(pattern):
                shutil.copy(file, downloaded)
        return downloaded

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(draftsmith.UserError, match="learned mask vector"):
        load_head("someone/head", target.spec)


@pytest.mark.parametrize(
    ("name", "engine", "options"), [("dflash", "speculators", {}), ("medusa", "vllm", {"output": "target"})]
)
def test_the_targets_matrices_are_exported_without_loading_its_layers(
    name, engine, options, export, target, monkeypatch
):
    monkeypatch.setattr(ModelSource, "load_model", lambda source: pytest.fail("The whole model was loaded."))
    _, folder, _ = export(name, engine, "target.dtype=float32", **options)
    tensors = load_file(folder / "model.safetensors")
    assert torch.equal(tensors["lm_head.weight"], target.frozen.unembedding)
    if engine == "speculators":
        assert torch.equal(tensors["embed_tokens.weight"], target.frozen.embedding)


def released_results():
    return json.loads((Path(__file__).parents[1] / "released/finished/results.json").read_text())


def export_directly(head, model, folder, training=None, results=None):
    """The printed command and the card."""
    save_head(head, folder / "head", training)
    if results:
        results["environment"]["head"] = weights_digest(folder / "head")
        (folder / "results.json").write_text(json.dumps(results))
    command = exporter.export(
        head, folder / "head", ExportTarget.of(head.target, TargetConfig(model)), ExportConfig("vllm"), folder / "vllm"
    ).command
    return command, (folder / "vllm/README.md").read_text()


def test_exporting_leaves_the_head_as_it_was(target, model_dir, tmp_path):
    head = make_head(target, "eagle")
    export_directly(head, str(model_dir), tmp_path)
    assert head.frozen is target.frozen and head.target_output.weight is target.frozen.unembedding


def test_the_command_holds_anywhere_and_the_card_has_no_local_path(target, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(model_dir.parent)
    training = {"data": {"folder": str(tmp_path)}, "recipe": {"init_from": str(tmp_path / "earlier")}}
    command, card = export_directly(make_head(target, "eagle3"), model_dir.name, tmp_path, training)
    assert shlex.split(command)[2] == str(model_dir)
    assert "vllm serve path/to/tiny " in card and '"init_from": "earlier"' in card
    assert "base_model" not in card and str(model_dir.parent) not in card and str(tmp_path) not in card

    command, card = export_directly(make_head(target, "eagle3"), "someone/my_model", tmp_path)
    assert "base_model: someone/my_model" in card and "head for someone/my_model" in card
    assert "vllm serve someone/my_model " in command and "vllm serve someone/my_model " in card


def test_a_folders_name_stays_text_in_the_card(target, tmp_path):
    (model := tmp_path / "<b>m<i> [x](y)\n```\x1b").mkdir()
    _, card = export_directly(make_head(target, "eagle3"), str(model), tmp_path)
    assert r"head for \<b\>m\<i\> \[x\](y) \`\`\`" in card and "\x1b" not in card
    assert [line for line in card.splitlines() if line.startswith("`")] == [
        *["```"] * 2,
        *["````"] * 2,
        "```json",
        "```",
    ]


@pytest.mark.parametrize(
    ("kind", "said", "unsaid"), [("chain", "with chains", "tree"), ("dynamic", "tree", "with chains")]
)
def test_the_card_says_how_its_figures_were_drafted(kind, said, unsaid, target, tmp_path):
    results = released_results()
    results["config"]["tree"]["kind"] = kind
    results["results"][0] |= {"name": "head, 4 nodes", "acceptance_length": 1.5, "speedup": 1.25, "prompts": 9}
    results["chain"] = [
        {"drafted": drafted, "depth": drafted, "acceptance_length": length, "acceptance_length_interval": None}
        for drafted, length in [(2, 1.3), (3, 1.4)]
    ]
    _, card = export_directly(make_head(target, "eagle3"), "someone/model", tmp_path, results=results)
    assert "| head, 4 nodes | 1.50 | 1.25x | 9 |" in card
    assert "chains of 2 drafted tokens as it is served: 1.30" in card and "1.40" not in card
    assert said in card and unsaid not in card


@pytest.mark.parametrize("cause", ["Wrong output", "training data"])
def test_the_card_leaves_out_figures_that_do_not_hold(cause, target, tmp_path):
    results = released_results()
    if cause == "Wrong output":
        results["results"][0]["differences"] = [{"question": 1, "turn": 1, "position": 3, "logit_gap": 0.9}]
    else:
        results["warnings"] = ["2 of 3 evaluation prompts occur in the head's training data. Its figures are too good"]
    _, card = export_directly(make_head(target, "eagle3"), "someone/model", tmp_path, results=results)
    assert cause in card and "Speed-up" not in card


@pytest.mark.parametrize(
    ("name", "engine", "options"),
    [("eagle3", "gguf", {}), ("dflash", "speculators", {}), ("medusa", "vllm", {"output": "target"})],
)
def test_a_loaded_model_exports_with_its_own_tokenizer_and_matrices(name, engine, options, target, tmp_path):
    save_head(make_head(target, name, **options), tmp_path / "head")
    exported = draftsmith.Run(tmp_path, target.model, tokenizer=target.chat.tokenizer).export(engine)
    assert "SAVED_MODEL stands for" in exported.command
    if engine == "gguf":
        assert gguf.GGUFReader(exported.folder / "head.gguf").fields["tokenizer.ggml.tokens"].contents()[-1] == "<pad>"
    else:
        assert torch.equal(
            load_file(exported.folder / "model.safetensors")["lm_head.weight"], target.frozen.unembedding
        )


def test_a_loaded_models_files_are_named_only_with_a_warning(target, model_dir, tmp_path):
    save_head(make_head(target, "eagle3"), tmp_path / "head")
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    model.lm_head.weight.data *= 2
    assert f"{model_dir} may hold other weights" in draftsmith.Run(tmp_path, model).export("vllm").command
    command = draftsmith.Run(tmp_path, model, settings={"export.merge_adapter": True}).export("vllm").command
    served = AutoModelForCausalLM.from_pretrained(shlex.split(command)[2])
    assert "#" not in command and torch.equal(served.lm_head.weight, model.lm_head.weight)

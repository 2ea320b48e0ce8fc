"""Prompts with images get transformers' answers, in every family and runtime."""

import copy
import functools
import io

import numpy as np
import PIL.Image
import pytest
import torch
from pictures import FAMILIES, VisionModel, asking, data_url, encoded, picture
from scripted import Oracle, decode, greedy, make_engine
from standin import standin_gpu
from tiny import VOCABULARY, make_head, make_tokenizer

import draftsmith
from draftsmith.heads.adapters import adapter_for
from draftsmith.integrations.vllm import Vllm
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.lookup import LookupDrafter
from draftsmith.spec.proposer import Proposer
from draftsmith.target.config import TargetConfig
from draftsmith.target.runner import StaticRunner
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target
from draftsmith.target.vision.image import read_image

TWO_PICTURES = asking("Is ", picture(1), " like ", picture(2, (16, 48)), "?")
RUNTIMES = [
    *((kind, "auto") for kind in FAMILIES),
    *((kind, "generic") for kind in ("gemma3", "qwen3_vl", "qwen3_5")),
    ("qwen3_5", "eager"),
]


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return functools.cache(lambda kind: VisionModel(tmp_path_factory.mktemp(kind), kind))


def load(model, runtime="auto", **settings):
    config = TargetConfig(str(model.folder), dtype="float32", device="cpu", runtime=runtime, **settings)
    return Target.load(ModelSource.find(config))


@pytest.mark.parametrize(("kind", "runtime"), RUNTIMES)
def test_trees_and_batches_give_the_answers_of_generate(vision, kind, runtime, caplog):
    model = vision(kind)
    target = load(model, runtime)
    assert "failed its check" not in caplog.text
    prompt = target.chat.prompt_tokens(TWO_PICTURES)
    inputs = model.inputs(TWO_PICTURES)
    assert prompt == inputs["input_ids"][0].tolist()

    # Passes of 7 rows end inside the images.
    logits = StaticRunner(target.backend, (), [len(prompt)], prefill_rows=7).prefill([prompt], [len(prompt)]).logits
    with torch.no_grad():
        torch.testing.assert_close(logits, model.model(**inputs).logits[0], atol=2e-3, rtol=1e-3)

    expected = model.answer(TWO_PICTURES)
    tree = TreeConfig(8, depth=3)
    proposer = Proposer([Oracle(prompt + expected, rank=1)], tree, chains=not target.backend.verifies_trees)
    drafted = decode(target, proposer, greedy(prompt, 12))
    assert drafted.tokens == expected
    assert len(drafted.passes) < 8 or not target.backend.verifies_trees

    # One text with different images, which join while others decode. The last finds the first in the prefix cache.
    questions = [asking(picture(seed), "What is it?") for seed in (3, 4)] + [asking("What is it?")]
    questions.append(questions[0])
    engine = make_engine(target, prefill_rows=5)
    sequences = [greedy(target.chat.prompt_tokens(question), 12) for question in questions]
    for sequence in sequences:
        engine.add(sequence)
        engine.step()
    list(engine.run([]))
    answers = [model.answer(question) for question in questions[:3]]
    assert answers[0] != answers[1]
    assert [one.tokens[one.prompt_length :] for one in sequences] == [*answers, answers[0]]
    assert sequences[1].cached_tokens < 20
    assert sequences[3].cached_tokens > 20 or target.backend.state_shape or not target.backend.verifies_trees


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_the_triton_runtime_reads_images(vision, kind):
    pytest.importorskip("triton")
    model = vision(kind)
    target = Target.load(ModelSource.from_model(model.model, model.processor, TargetConfig(runtime="eager")))
    from draftsmith.target.backends.native_triton import TritonBackend

    backend = TritonBackend(model.model)
    backend.vision_tower = target.backend.vision_tower
    question = asking(picture(), "?")
    prompt = target.chat.prompt_tokens(question)
    runners = [StaticRunner(one, (), [len(prompt)], nodes=3) for one in (backend, target.backend)]
    torch.testing.assert_close(*(one.prefill([prompt]).logits for one in runners), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        *(one.verify([[1, 2, 3]], [-1, 0, 0], [0]).logits for one in runners), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_rounds_in_a_gpus_graphs_go_on_from_an_image(vision, kind, monkeypatch):
    model = vision(kind)
    questions = [TWO_PICTURES, asking(picture(), "?")]
    expected = [model.answer(question, 6) for question in questions]
    monkeypatch.setattr("draftsmith.target.target.why_not_triton", lambda _: "its interpreter is slow")
    with standin_gpu(monkeypatch) as gpu:
        decoder = draftsmith.load(
            copy.deepcopy(model.model).to("cuda"), tokenizer=model.processor, lookup=True, nodes=3
        )
        with gpu.counting() as counts:
            assert [answer.tokens for answer in decoder.generate_batch(questions, 6)] == expected
    assert counts["replays"]


@pytest.mark.parametrize("runtime", ["auto", "generic"])
def test_features_hold_the_deepstack_as_in_vllm(vision, runtime):
    """transformers records a layer's output before the image's features are added, and vLLM after."""
    model = vision("qwen3_vl")
    seen = []
    layers = model.model.get_decoder().layers
    hooks = [layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])) for layer in layers]
    with torch.no_grad():
        model.model(**model.inputs(TWO_PICTURES))
    for hook in hooks:
        hook.remove()
    target = load(model, runtime)
    features = target.prefill(target.chat.prompt_tokens(TWO_PICTURES), layers=(0, 1, 2, 3)).features
    torch.testing.assert_close(features, torch.stack(seen, dim=1), atol=2e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def decoder(vision):
    return draftsmith.load(vision("qwen2_vl").folder, lookup=True, nodes=4, dtype="float32", device="cpu")


def test_an_image_may_come_in_any_usual_form(vision, decoder, tmp_path, monkeypatch):
    image = picture()
    image.save(tmp_path / "a.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    words = {"type": "text", "text": "What?"}
    parts = [
        {"type": "image", "image": image},
        {"type": "image", "image": encoded(image)},
        {"type": "image", "path": "a.png"},
        {"type": "image", "image": tmp_path / "a.png"},
        {"type": "image", "image": "~/a.png"},
        {"type": "image_url", "image_url": {"url": data_url(image), "detail": "auto"}},
        {"type": "input_image", "image_url": data_url(image)},
        {"type": "image", "source": {"type": "base64", "data": data_url(image).partition(",")[2]}},
    ]
    messages = [{"content": [part, words]} for part in parts] + [{"content": "What?", "images": ["a.png"]}]
    answers = decoder.generate_batch([[{"role": "user", **message}] for message in messages], 12)
    assert [answer.tokens for answer in answers] == [vision("qwen2_vl").answer(asking(image, "What?"))] * 9


def test_what_is_transparent_becomes_white():
    clear = picture().convert("RGBA")
    clear.putalpha(0)
    assert read_image(clear, None).decode().getcolors() == [(40 * 24, (255, 255, 255))]


def test_grey_in_16_bits_keeps_its_shades():
    grey = PIL.Image.fromarray(np.array([[0, 4 * 257, 100 * 257, 255 * 257]], np.uint16))
    for form in (grey, encoded(grey)):
        assert np.array(read_image(form, None).decode())[0, :, 0].tolist() == [0, 4, 100, 255]


def test_a_picture_that_pillow_has_not_read_yet_is_refused_with_the_cause(decoder):
    with PIL.Image.open(io.BytesIO(encoded(picture()))) as closed:
        pass
    cut = PIL.Image.open(io.BytesIO(encoded(picture())[:-40]))
    huge = PIL.Image.open(io.BytesIO(encoded(PIL.Image.new("1", (8000, 8000)))[:100]))
    for form, words in [(closed, "cannot be read"), (cut, "truncated"), (huge, "over 50,000,000 pixels")]:
        with pytest.raises(draftsmith.UserError, match=words):
            decoder.generate(asking(form, "?"))


def test_a_photo_is_turned_upright(decoder):
    exif = picture().getexif()
    exif[274] = 6  # Its orientation: turned by a quarter.
    turned = encoded(picture().rotate(90, expand=True), exif=exif)
    assert decoder.generate(asking(turned, "?"), 6).tokens == decoder.generate(asking(picture(), "?"), 6).tokens


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (asking("?", b"no picture"), "is broken, or of an unknown format"),
        (asking("?", encoded(picture())[:-40]), "is broken"),
        (asking("?", encoded(picture(), "TIFF")), "unknown format"),
        (asking("?", encoded(picture(), "GIF", save_all=True, append_images=[picture(1)])), "reads no video"),
        (asking("?", picture(size=(900, 2))), "refused by the model's processor"),
        (asking("<|image_pad|>", picture()), "once for each image"),
        ([{"role": "user", "content": [{"type": "image", "path": "gone.png"}]}], "'gone.png' is no file in"),
        ([{"role": "user", "content": [{"type": "image"}]}], "is missing"),
        ([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}], "holds 'video'"),
        ([{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}], "holds 'input_audio'"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_refused(decoder, prompt, words):
    with pytest.raises(draftsmith.UserError, match=words):
        decoder.generate(prompt)


def test_processor_arguments_are_used_and_checked(vision):
    def tokens(**arguments):
        settings = TargetConfig(str(vision("idefics3").folder), processor_args=arguments)
        return ModelSource.find(settings).chat.prompt_tokens(asking(picture()))

    qwen = TargetConfig(
        str(vision("qwen2_vl").folder), processor_args={"size": {"shortest_edge": 64, "longest_edge": 256}}
    )
    assert ModelSource.find(qwen).chat.prompt_tokens(asking(picture())).count(VOCABULARY) == 2
    assert (tokens().count(VOCABULARY), tokens(do_image_splitting=False).count(VOCABULARY)) == (45, 9)
    with pytest.raises(draftsmith.UserError, match="Did you mean do_image_splitting"):
        tokens(image_splitting=False)


@pytest.mark.parametrize(("kind", "runtime"), [("qwen2_5_vl", "auto"), ("qwen2_5_vl", "eager")])
def test_a_quantised_model_keeps_its_tower_and_its_fingerprint(vision, kind, runtime):
    exact, rounded = load(vision(kind), "generic"), load(vision(kind), runtime, quantization="int8")
    assert rounded.spec.fingerprint == exact.spec.fingerprint
    image = read_image(picture(), None)
    assert torch.equal(*(target.backend.vision_tower.embed(image) for target in (exact, rounded)))


def test_vllm_is_not_promised_a_head_for_smolvlm(vision):
    """Its decoder is a Llama, but vLLM's class around that exposes no layers."""
    head = make_head(load(vision("idefics3")), "eagle3")
    assert Vllm().exposes_layers(adapter_for(head)) is False


def test_another_family_is_refused_by_name(target):
    decoder = draftsmith.load(target.model, tokenizer=make_tokenizer())
    with pytest.raises(draftsmith.UserError, match="only text with llama models"):
        decoder.generate(asking(picture(), "?"))


def test_images_that_go_past_our_prompt_are_refused(vision):
    model = vision("idefics3")
    decoder = draftsmith.load(model.model, tokenizer=model.processor)
    assert decoder.generate(TWO_PICTURES, 12).tokens == model.answer(TWO_PICTURES)
    with pytest.raises(draftsmith.UserError, match="does not support"):
        model.model.generate(**model.inputs(TWO_PICTURES), max_new_tokens=2, custom_generate=decoder)


def test_a_round_in_one_graph_keeps_the_positions_that_follow_an_image(vision, rerun_graphs):
    model = vision("qwen3_vl")
    target = load(model, "eager")
    engine = make_engine(target, Proposer([LookupDrafter(target.device)], TreeConfig(4), captures=True))
    engine.use_round_graphs(at_once=False)
    sequence = greedy(target.chat.prompt_tokens(TWO_PICTURES), 12)
    list(engine.run([sequence]))
    assert sequence.position_offset and engine.round_graphs.graphs.recorded
    assert sequence.tokens[sequence.prompt_length :] == model.answer(TWO_PICTURES)

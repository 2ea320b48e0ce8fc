"""Images in data files, stores, `generate`, `eval` and the server."""

import json
import shutil
import socket
import struct
import zlib

import datasets
import pytest
import torch
from conftest import PINNED
from pictures import VisionModel, asking, data_url, encoded, picture
from serving import serving
from tiny import write_rows

import draftsmith
from draftsmith.data.config import Source
from draftsmith.data.features import open_features
from draftsmith.data.readers import records
from draftsmith.data.readers.formats import Dropped, to_conversation
from draftsmith.data.sources import read_conversations
from draftsmith.data.store import Store
from draftsmith.files import read_lines
from draftsmith.target.messages import IMAGE_MARK
from draftsmith.target.vision.spans import images_in

SHORT = ["data.max_new_tokens=8", "data.max_length=96", "data.temperature=0", *PINNED]
PNG = encoded(picture())
WORDS = {"type": "text", "text": "What?"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Of all families, this needs the most: 3-D positions, a recurrent state, and a tower that is loaded apart."""
    return VisionModel(tmp_path_factory.mktemp("models") / "qwen", "qwen3_5")


def write_pictures(folder, seeds):
    (folder / "pictures").mkdir(parents=True)
    for seed in seeds:
        picture(seed).save(folder / f"pictures/{seed}.png")
    return write_rows(folder / "rows.jsonl", [{"prompt": "What?", "image": f"pictures/{seed}.png"} for seed in seeds])


def user(*content, **fields):
    return {"role": "user", "content": list(content), **fields}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "image": "a.png"},
        {"prompt": "What?", "images": '["a.png"]'},
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": "a.png"},
        {"messages": [user({"type": "image"}, WORDS)], "images": [{"bytes": PNG, "path": "gone.png"}]},
        {"messages": [user({"type": "image", "image": "a.png"}, WORDS)]},
        {"messages": [user(WORDS, images=[data_url(PNG).partition(",")[2]])]},
        {"body": {"messages": [user({"type": "image_url", "image_url": {"url": data_url(PNG)}}, WORDS)]}},
        {"contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": data_url(PNG)[22:]}}, WORDS]}]},
    ],
    ids=range(8),
)
def test_each_layout_gives_the_same_conversation(row, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (message,) = to_conversation("here", row, {}, tmp_path).messages
    assert message["content"] == f"{IMAGE_MARK}What?"
    assert [image.data for image in message["images"]] == [PNG]


def test_images_without_a_place_are_not_lost_in_silence():
    row = {"prompt": "<image> or <image>?", "images": [PNG]}
    assert isinstance(to_conversation("here", row, {}), Dropped)
    assert "image" in to_conversation("here", {"q": "What?", "image": PNG}, {"prompt": "q"}).left_out
    assert to_conversation("here", {"q": "?", "scan": PNG}, {"prompt": "q", "images": "scan"}).messages[0]["images"]


def test_a_parquet_file_has_its_images_inside(tmp_path):
    large = picture().resize((700, 700)).effect_spread(300)
    datasets.Dataset.from_dict({"question": ["What?"], "image": [large]}).to_parquet(tmp_path / "a.parquet")
    (row,) = read_conversations(Source(str(tmp_path / "a.parquet")))
    assert row.messages[0]["images"][0].decode().tobytes() == large.tobytes()


def test_large_images_fit_in_a_line_and_shuffling_holds_few(tmp_path, monkeypatch):
    rows = [{"prompt": str(number), "image": data_url(PNG + bytes(2**20))} for number in range(5)]
    source = Source(str(write_rows(tmp_path / "a.jsonl", rows)))
    order = [row.messages[0]["content"] for row in read_conversations(source, seed=0)]
    assert sorted(order) == [f"{IMAGE_MARK}{number}" for number in range(5)] != order
    monkeypatch.setattr(records, "PASS_CHARACTERS", 3 * 2**20)
    assert [row.messages[0]["content"] for row in read_conversations(source, seed=0)] == order


@pytest.mark.parametrize("features", ["stored", "online"])
def test_a_store_has_the_answers_and_features_of_each_image(model, features, cli, tmp_path):
    rows = write_pictures(tmp_path / "set", range(3))
    words = [f"target.name={model.folder}", f"output_dir={tmp_path / 'run'}", f"data.features={features}", *SHORT]
    cli("data", f"data.path={rows}", *words)
    store = Store(tmp_path / "run/data")
    source = open_features(store, (), lambda: draftsmith.load(model.folder, dtype="float32")._target)
    seeds = {encoded(picture(seed)): seed for seed in range(3)}
    for document in source.fetch(store.entries):
        (image,) = images_in(document.tokens)
        question = asking(picture(seeds.pop(image.data)), "What?")
        assert document.tokens[-8:] == model.answer(question, 8)
        with torch.no_grad():
            final = model.model(**model.inputs(question), output_hidden_states=True).hidden_states[-1][0]
        torch.testing.assert_close(document.signals.features[: len(final), -1].float(), final, atol=0.02, rtol=0.01)
    assert not seeds

    shutil.move(tmp_path / "set", tmp_path / "moved")
    again = ["data", f"data.path={tmp_path / 'moved/rows.jsonl'}", *words]
    cli(*again)
    assert "target.processor_args was" in cli(*again, "target.processor_args.do_normalize=false", status=2).err
    picture(9).save(tmp_path / "moved/pictures/1.png")
    assert "'pictures/1.png' has changed" in cli(*again, status=2).err


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_a_store_gives_its_prompts_back_with_their_images(kind, cli, tmp_path):
    folder = VisionModel(tmp_path / "model", kind).folder
    rows = write_rows(
        tmp_path / "a.jsonl", [{"prompt": "<image>or<image>?", "images": [data_url(PNG), data_url(picture(1))]}]
    )
    words = [f"target.name={folder}", "target.processor_args.do_convert_rgb=true", *SHORT, "data.max_length=512"]
    cli("data", f"data.path={rows}", f"output_dir={tmp_path / 'run'}", *words)
    given, stored = (next(read_conversations(Source(str(path)))) for path in (rows, tmp_path / "run/data"))
    assert stored.as_bytes() == given.as_bytes()


def test_a_broken_image_names_its_row(model, model_dir, cli, tmp_path):
    rows = write_pictures(tmp_path, range(3))
    (tmp_path / "pictures/1.png").write_bytes(PNG[:-60])
    words = [f"target.name={model.folder}", f"output_dir={tmp_path / 'run'}", *SHORT]
    named = "rows.jsonl, line 2: The image 'pictures/1.png' is broken"
    assert named in " ".join(cli("data", f"data.path={rows}", *words, status=2).err.split())
    assert named in " ".join(cli("eval", f"eval.path={rows}", "drafter.lookup=true", *words, status=2).err.split())
    cli("data", f"data.path={rows}", "data.on_error=skip", *words)
    assert Store(tmp_path / "run/data").counts()["rows_dropped"] == {"broken": 1}

    # A model for text leaves out rows with images, whatever is wrong with those.
    write_rows(tmp_path / "text.jsonl", [{"prompt": "Hi"}, *read_lines(rows)])
    cli(
        "data",
        f"data.path={tmp_path / 'text.jsonl'}",
        f"target.name={model_dir}",
        f"output_dir={tmp_path / 'b'}",
        *SHORT,
    )
    assert Store(tmp_path / "b/data").counts()["rows_dropped"] == {"'images', which is not text": 3}


def test_a_head_learns_from_pictures_and_is_evaluated_on_others(model, cli, tmp_path):
    words = [f"output_dir={tmp_path / 'run'}", "tree.nodes=4"]
    settings = dict(word.split("=") for word in PINNED) | {"data.max_new_tokens": 8, "train.max_steps": 2}
    run = draftsmith.Run(tmp_path / "run", model.folder, settings=settings | {"train.batch_tokens": 128})
    run.make_data([{"prompt": "What?", "image": image} for image in (picture(0), picture(1), encoded(picture(3)))])
    run.train()

    # The same words are new with another picture.
    rows = write_pictures(tmp_path / "set", [3, 4])
    assert "Left out 1 of 2" in cli("eval", f"eval.path={rows}", "eval.max_new_tokens=8", *words).err
    (turn,) = read_lines(tmp_path / "run/rounds.jsonl")
    expected = model.answer(asking(picture(4), "What?"), 8)
    assert [answer["tokens"] for answer in turn["answers"].values()] == [expected] * len(turn["answers"])
    assert any("transformers" in label for label in turn["answers"])

    images = f"generate.images=[{tmp_path / 'set/pictures/4.png'}]"
    printed = cli("generate", "prompt=What?", images, "generate.max_new_tokens=8", *words).out
    assert printed.strip() == model.processor.tokenizer.decode(expected, skip_special_tokens=True).strip()


def claiming(width, height):
    """A PNG whose header has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_the_server_reads_data_urls_and_nothing_else(model, tmp_path):
    words = [
        f"target.name={model.folder}",
        "drafter.lookup=true",
        "serve.max_images=2",
        f"serve.record={tmp_path / 'log'}",
    ]
    with serving(*words) as served, socket.create_server(("127.0.0.1", 0)) as listener:

        def post(*urls, text="What?", **fields):
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            body = {"messages": [user(*parts, WORDS | {"text": text}, **fields)], "temperature": 0, "max_tokens": 8}
            return served.http.post("/v1/chat/completions", content=json.dumps(body | {"cache_salt": "one"}))

        for seed in (1, 2):
            expected = model.answer(asking(picture(seed), "What?"), 8)
            content = post(data_url(picture(seed))).json()["choices"][0]["message"]["content"]
            assert content == model.processor.tokenizer.decode(expected, skip_special_tokens=True)
        assert post(data_url(PNG + bytes(2**20)), text="<|image_pad|>").status_code == 200

        (tmp_path / "a.png").write_bytes(PNG)
        outside = [
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.png",
            str(tmp_path / "a.png"),
            (tmp_path / "a.png").as_uri(),
        ]
        refusals = [
            *((post(url), 400, "is not a data: URL") for url in outside),
            *((post(images=[url]), 400, "is not a data: URL") for url in outside),
            (post(*[data_url(PNG)] * 3), 400, "serve.max_images is 2"),
            (post(data_url(claiming(9000, 9000))), 400, "pixels"),
            (post(data_url(claiming(90_000, 90_000))), 400, "pixels"),
            (post(data_url(PNG + bytes(21 * 2**20))), 400, "20 MiB"),
            (post(*[data_url(bytes(13 * 2**20))] * 2), 413, "of images"),
            (post(data_url(PNG), text=data_url(bytes(2**20))), 413, "of text"),
            (post(data_url(PNG[:-60])), 400, "is broken"),
            (post(data_url(PNG), role="system"), 400, "a user's images"),
        ]
        for reply, status, reason in refusals:
            assert reply.status_code == status and reason in reply.json()["error"]["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    recording = Store(tmp_path / "log")
    assert images_in(recording.read(recording.entries[0]).tokens)[0].data == encoded(picture(1))

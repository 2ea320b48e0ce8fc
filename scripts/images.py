"""SmolVLM on drawn pictures.

`equality` compares greedy answers in float32 with those of transformers' `generate`, alone and in a batch.
`speed` trains one head on pictures and one on text, for the same time, and evaluates both on other pictures.
"""

import argparse
import random
import sys
from pathlib import Path

import torch
from common import draftsmith, print_table
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from draftsmith import load
from draftsmith.eval.results import Results
from draftsmith.files import write_lines

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 512
COLOURS = ["red", "green", "blue", "orange", "purple", "brown", "black", "pink", "gray", "teal"]
BACKGROUNDS = ["white", "lightyellow", "lightblue", "lavender", "beige"]
WORDS = "apples trains north winter garden sales coffee river market tickets books harbour music school rain".split()  # noqa: SIM905
QUESTIONS = [
    "Describe this image in detail.",
    "Can you describe this image?",
    "What does this picture show? Explain it step by step.",
    "Write a long description of the image for someone who cannot see it.",
    "Describe the colours and the layout of this image.",
    "Give a detailed summary of the picture.",
    "List everything that you can see, and say where it is.",
    "Explain what this image could be used for.",
    "Write a short story about this picture.",
    "Analyze the image, and describe each of its elements.",
    "Write a paragraph about this image.",
    "Tell me all that you notice here.",
]


def draw_shapes(pen: ImageDraw.ImageDraw, rng: random.Random) -> None:
    for _ in range(rng.randint(1, 4)):
        circle = (rng.randint(90, SIDE - 90), rng.randint(90, SIDE - 90), rng.randint(40, 90))
        pen.regular_polygon(circle, rng.choice([3, 4, 5, 6, 100]), fill=rng.choice(COLOURS))


def draw_chart(pen: ImageDraw.ImageDraw, rng: random.Random) -> None:
    title, *labels = rng.sample(WORDS, rng.randint(4, 6))
    pen.text((SIDE / 2, 30), title.title(), "black", ImageFont.load_default(32), anchor="mm")
    font, width = ImageFont.load_default(20), (SIDE - 40) / len(labels)
    for index, label in enumerate(labels):
        value, middle = rng.randint(10, 90), 20 + (index + 0.5) * width
        pen.rectangle((middle - width / 3, 460 - 4 * value, middle + width / 3, 460), rng.choice(COLOURS))
        pen.text((middle, 445 - 4 * value), str(value), "black", font, anchor="mm")
        pen.text((middle, 480), label, "black", font, anchor="mm")


def draw_sign(pen: ImageDraw.ImageDraw, rng: random.Random) -> None:
    pen.rounded_rectangle((40, 100, SIDE - 40, SIDE - 100), 30, rng.choice(COLOURS))
    text = "\n".join([*map(str.upper, rng.sample(WORDS, 2)), str(rng.randint(1, 999))])
    pen.text((SIDE / 2, SIDE / 2), text, "white", ImageFont.load_default(56), anchor="mm", align="center")


def draw(name: str) -> Image.Image:
    """Shapes, a bar chart or a sign. The name is its seed."""
    rng = random.Random(name)
    picture = Image.new("RGB", (SIDE, SIDE), rng.choice(BACKGROUNDS))
    rng.choice([draw_shapes, draw_chart, draw_sign])(ImageDraw.Draw(picture), rng)
    return picture


def write_rows(folder: Path, name: str, pictures: int, questions_each: int) -> Path:
    (folder / name).mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(pictures):
        path = f"{name}/{number}.png"
        draw(path).save(folder / path)
        rows += [
            {"prompt": QUESTIONS[(number + turn) % len(QUESTIONS)], "image": path} for turn in range(questions_each)
        ]
    write_lines(folder / f"{name}.jsonl", rows)
    return folder / f"{name}.jsonl"


def equality(options: argparse.Namespace) -> None:
    arguments = {"do_image_splitting": options.split}
    processor = AutoProcessor.from_pretrained(MODEL, **arguments)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    prompts, expected = [], []
    for number in range(options.held_out):
        parts = [{"type": "image", "image": draw(f"held_out/{number}.png")}, {"type": "text", "text": QUESTIONS[0]}]
        prompts.append([{"role": "user", "content": parts}])
        inputs = processor.apply_chat_template(
            prompts[-1], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
        expected.append(output[0, inputs["input_ids"].shape[1] :].tolist())

    decoder = load(MODEL, options.head, lookup=True, nodes=8, dtype="float32", processor_args=arguments)
    answers = {"Alone": [decoder.generate(prompt, options.tokens) for prompt in prompts]}
    decoder.reset()
    answers["In one batch"] = decoder.generate_batch(prompts, options.tokens)
    equal = {
        way: sum(one.tokens == its for one, its in zip(some, expected, strict=True)) for way, some in answers.items()
    }
    print(f"{len(set(map(tuple, expected)))} different answers, with {sum(map(len, expected))} tokens in all.")
    print_table(["Decoded", "Equal to generate"], [[way, f"{count} of {len(prompts)}"] for way, count in equal.items()])
    sys.exit(min(equal.values()) < len(prompts))


def speed(options: argparse.Namespace) -> None:
    training = write_rows(options.out, "training", options.pictures, len(QUESTIONS))
    held_out = write_rows(options.out, "held_out", options.held_out, 1)
    target = [f"target.name={MODEL}", f"target.processor_args.do_image_splitting={options.split}"]
    evaluation = [f"eval.path={held_out}", f"eval.max_new_tokens={options.tokens}", "eval.baselines=[]"]
    rows = []
    for name, data in {"pictures": [f"data.path={training}"], "text": []}.items():
        folder = options.out / name
        words = [*target, *data, f"output_dir={folder}", f"budget={options.budget}", *options.settings]
        draftsmith("run", *words, *evaluation, "eval.drafters=[head,head+lookup]")
        for entry in Results.read(folder).results:
            rows.append([name, entry.drafter, entry.acceptance_length, entry.tokens_per_second, entry.speedup])
    print_table(["Trained on", "Drafters", "Acceptance length", "Tokens/s", "Speedup"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["equality", "speed"])
    parser.add_argument("settings", nargs="*", help="for both runs of speed")
    parser.add_argument("--budget", default="15m", help="for each head")
    parser.add_argument("--pictures", type=int, default=200, help="to train on, each with every question")
    parser.add_argument("--held-out", type=int, default=24, help="pictures, each with one question")
    parser.add_argument("--tokens", type=int, default=128, help="the most in a held-out answer")
    parser.add_argument(
        "--split", action="store_true", help="split each picture into 17 tiles, as SmolVLM's default is"
    )
    parser.add_argument("--head", help="for equality to draft with, beside lookup")
    parser.add_argument("--out", type=Path, default=Path("runs/images"))
    options = parser.parse_intermixed_args()
    {"equality": equality, "speed": speed}[options.part](options)

"""Constrained decoding: whether answers are valid and equal to plain decoding's, and how fast JSON is extracted.

`validity` decodes 200 answers under 20 schemas. `train` adapts the head to the extraction task, and `speed` times it.
"""

import argparse
import json
import random
from pathlib import Path

import jsonschema
from common import SMALL, print_table

import draftsmith


def record(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def listing(items: dict, most: int) -> dict:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


TEXT, WORD = {"type": "string"}, {"type": "string", "maxLength": 20}
COUNT, FLAG = {"type": "integer", "minimum": 0, "maximum": 999}, {"type": "boolean"}
SCHEMAS = [
    {"type": "object"},
    {"enum": ["positive", "negative", "neutral"]},
    record(name=TEXT, age=COUNT),
    record(ok=FLAG, reason=WORD),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 100}),
    record(step={"type": "integer", "multipleOf": 5, "minimum": -50, "maximum": 50}),
    record(day={"type": "string", "format": "date"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(note={"type": ["string", "null"], "maxLength": 30}),
    record(word={"type": "string", "minLength": 8, "maxLength": 12}),
    record(version={"const": 2}, kind={"enum": ["bug", "bug report", "request"]}),
    record(größe={"enum": ["klein", "groß", "特大"]}, **{'a "b"': FLAG}),
    record(person=record(name=WORD, home=record(city=WORD))),
    record(tags=listing(WORD, 3)),
    listing(record(x=COUNT, y=COUNT), 2),
    {"type": "array", "prefixItems": [WORD, COUNT, FLAG], "items": False, "minItems": 3},
    record(title=WORD, pages=COUNT, sold=FLAG) | {"required": ["pages"]},
    {"anyOf": [record(error=WORD), record(result=COUNT)]},
    {"type": "object", "additionalProperties": COUNT, "maxProperties": 2},
    {
        "$ref": "#/$defs/node",
        "$defs": {"node": record(id=COUNT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})},
    },
]
TOPICS = ("a cat", "a trip to Rome", "an old book", "a broken lamp", "a football match")

ORDER = record(
    customer_name=TEXT,
    order_number={"type": "integer"},
    product=TEXT,
    quantity={"type": "integer"},
    city=TEXT,
    request={"enum": ["refund", "replacement", "status"]},
    urgent=FLAG,
)
FIRST_NAMES = "Anna Boris Chen Dalia Emeka Farid Greta Hiro Ines Jonas Kavya Liam Marta Noor Oscar Priya Rosa Sven"
SYLLABLES = "ba ber cor dal en fi gar hol im jan ko lund mar ne or pet ra sen to vic wen zo"
KINDS = "steel wooden folding wireless ceramic leather portable electric glass cotton blue heavy"
THINGS = "lamps kettles chairs speakers mugs belts heaters drills vases towels tents shelves clocks bicycles"
CITIES = "Lisbon Oslo Denver Nairobi Osaka Leeds Lyon Austin Krakow Perth Quito Turin Ghent Pune Calgary Bremen"
WISHES = ("I want my money back.", "Please send new ones.", "Where is the parcel now?")
LETTERS = (
    "Hello, this is {name} from {city}. I bought {count} {product} with order {number}. {wish}{hurry}",
    "About order {number}: the {count} {product} were meant for my flat in {city}. {wish}{hurry} Regards, {name}",
    "{wish} My name is {name}, and my order number is {number}. It was for {count} {product}, to {city}.{hurry}",
    "Dear shop, {count} {product} were to reach {city} last week (order {number}).{hurry} {wish} Yours, {name}",
)


def extraction_prompt(seed: int) -> str:
    """A made-up letter. Its surname and number are random, so they can only be copied."""
    rng = random.Random(seed)
    first, kind, thing, city = (rng.choice(words.split()) for words in (FIRST_NAMES, KINDS, THINGS, CITIES))
    letter = rng.choice(LETTERS).format(
        name=f"{first} {''.join(rng.sample(SYLLABLES.split(), rng.randint(2, 3))).title()}",
        city=city,
        count=rng.randint(2, 40),
        product=f"{kind} {thing}",
        number=rng.randint(10_000, 999_999),
        wish=rng.choice(WISHES),
        hurry=rng.choice(["", " It is urgent."]),
    )
    return f"{letter}\n\nExtract {', '.join(ORDER['properties'])} as JSON."


def check_validity(options: argparse.Namespace) -> None:
    plain = draftsmith.load(options.model, dtype="float32")
    drafting = draftsmith.load(options.model, options.head, lookup=True, nodes=8, dtype="float32")
    prompts = [f"Describe {topic} in JSON." for topic in TOPICS]
    answers = finished = valid = equal = 0
    for seed, schema in enumerate(SCHEMAS):
        for temperature in (0, 0.8):
            arguments = {"max_new_tokens": 48, "temperature": temperature, "seed": seed, "json_schema": schema}
            expected = plain.generate_batch(prompts, **arguments)
            for one, other in zip(drafting.generate_batch(prompts, **arguments), expected, strict=True):
                answers += 1
                equal += one.tokens == other.tokens
                if one.tokens[-1] == plain.tokenizer.eos_token_id:
                    finished += 1
                    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
                    valid += checker.is_valid(json.loads(one.text))
    print_table(["Answers", "Equal to plain decoding's", "Finished", "Valid"], [[answers, equal, finished, valid]])


def train(options: argparse.Namespace) -> None:
    settings = {
        "data.json_schema": ORDER,
        "train.init_from": options.head,
        "train.max_steps": options.steps,
    }
    run = draftsmith.Run(options.out / "adapted", options.model, settings=settings | {"data.rows": options.rows})
    run.make_data(map(extraction_prompt, range(options.rows)))
    run.train()


def time_extraction(options: argparse.Namespace) -> None:
    """Each mix is first tuned, on letters that were held out of training."""
    prompts = [extraction_prompt(options.first_seed + number) for number in range(options.prompts)]
    settings = {"drafter.model": None, "target.dtype": "float32", "data.store": options.out / "adapted/data"}
    settings |= {"eval.json_schema": ORDER, "eval.baselines": []}
    rows = []
    for name in options.drafters:
        head = {"lookup": None, "general": options.head, "adapted": options.out / "adapted/head"}[name]
        run = draftsmith.Run(options.out / f"eval-{name}", options.model, settings=settings | {"drafter.head": head})
        run.tune()
        (entry,) = run.evaluate(prompts).results
        speedup = "{:.2f}x ({:.2f}-{:.2f})".format(entry.speedup, *entry.speedup_interval)
        rows.append([name, entry.acceptance_length, speedup, entry.end_to_end_speedup, entry.identical_outputs])
    print_table(["Drafter", "Acceptance length", "Speed-up of decoding", "With the prompt", "Identical"], rows)


STAGES = {"validity": check_validity, "train": train, "speed": time_extraction}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=Path, help="a general one. For `train` alone, it may be another model's")
    parser.add_argument("stages", nargs="*", default=list(STAGES))
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rows", type=int, default=200, help="letters to train on")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--prompts", type=int, default=24, help="other letters, to time")
    parser.add_argument("--first-seed", type=int, default=1_000_000, help="of those")
    parser.add_argument("--drafters", nargs="+", default=["lookup", "general", "adapted"])
    parser.add_argument("--out", type=Path, default=Path("runs/structured"))
    options = parser.parse_args()
    for stage in options.stages:
        STAGES[stage](options)

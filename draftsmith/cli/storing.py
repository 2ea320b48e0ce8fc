"""The data stage: decide how much data to make, and whether an existing store will do."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from draftsmith.cli.workspace import Workspace
from draftsmith.data.build import Builder, Goal, bytes_per_token, check_disk, store_key, stored_layers
from draftsmith.data.sources import check_sources
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.files import differences
from draftsmith.terminal import log
from draftsmith.train.sizing import sized_training

LEAST_ROWS = 64
EPOCHS = 3  # how often `train.max_steps` is to go over the data


def goal_for(space: Workspace, training_follows: bool) -> Goal:
    config, checkpoint, data = space.config, space.checkpoint, space.data
    rows, seconds = data.rows, config.seconds and config.seconds * data.share
    if config.train.max_steps and rows is None:
        batch = sized_training(config.train, space.device, checkpoint.spec).batch_tokens
        rows = max(
            LEAST_ROWS,
            math.ceil(config.train.max_steps * int(batch or 0) / EPOCHS / (0.75 * int(data.max_new_tokens or 0))),
        )
    finite = rows is not None or any(source.path for source in data.sources)
    if config.budget is None and finite and not training_follows:
        seconds = None
    return Goal(rows, seconds)


def _check_fit(store: Store, key: dict[str, Any], adopted: bool) -> None:
    if adopted:
        # Only the target must fit, and features in another precision serve training just as well.
        key = store.key | {"target": key["target"] | {"dtype": store.key["target"]["dtype"]}}
    if changes := differences(store.key, key):
        raise UserError(
            f"{store.folder} was made from {store.spec.name} with other settings: {'; '.join(changes)}. "
            "Choose another output_dir or data.store, or delete that folder."
        )


def _fill(space: Workspace, key: dict[str, Any], goal: Goal, taps: tuple[int, ...]) -> Store:
    spec, folder, data = space.checkpoint.spec, space.store_folder, space.data
    available = check_sources(data.sources)
    goal = replace(
        goal,
        expected_rows=available,
        rows=goal.rows if goal.rows and (not available or goal.rows < available) else None,
    )
    store = space.existing_store()
    layers = store.layers if store else stored_layers(spec, data, taps)
    if (rows := goal.rows or available) and not goal.seconds:
        rows_left = rows - (len(store.rows_done) if store else 0)
        needed = (
            rows_left
            * min(int(data.max_new_tokens or 0), int(data.max_length or 0))
            * bytes_per_token(spec, layers, data.top_k)
        )
        log.info("The data will take about %.1f GB.", needed / 1e9)
        check_disk(folder, needed)
    target = space.target
    space.wait_for_all()
    if space.rank == 0:
        if store:
            store.mark(None)
        else:
            Store.create(folder, target.spec, target.frozen, key, layers)
    space.wait_for_all()
    store = store or Store(folder)
    space.wait_for_all()
    Builder(target, data, space.config.seed, layers).fill(store, goal, space.rank, space.world)
    space.wait_for_all()
    store = Store(folder)
    if available and (unread := available - len(store.rows_done)) > 0:
        log.info("%d of the %d rows were not reached within budget, data.rows or train.max_steps.", unread, available)
    return store


def _wants_more(store: Store, goal: Goal, asked_rows: int | None, training_follows: bool) -> bool:
    finished, rows = store.manifest["finished"], len(store.rows_done)
    if not finished or finished["rows_read"] != rows:
        return True
    if training_follows:
        return (asked_rows or 0) > finished["rows_asked"]
    return rows < (goal.rows or math.inf) and store.seconds < 0.95 * (goal.seconds or math.inf)


def prepare_store(space: Workspace, taps: tuple[int, ...], training_follows: bool) -> Store:
    config, goal, store = space.config, goal_for(space, training_follows), space.existing_store()
    key = store_key(space.checkpoint, space.data, config.seed)
    grows = not store or _wants_more(store, goal, config.data.rows, training_follows)
    if store and store.entries:
        # Training takes a finished store with its own data settings, unless the user gave some.
        _check_fit(store, key, adopted=training_follows and not grows and not config.data.describes_content)
    space.wait_for_all()
    if grows:
        with space.locked(space.store_folder) if space.store_folder != config.folder else nullcontext():
            if store and not store.entries and space.rank == 0:
                store.discard()
            space.wait_for_all()
            store = _fill(space, key, goal, taps)
            asked = {"rows_asked": max(goal.rows or 0, len(store.rows_done)), "budget": config.seconds}
            space.wait_for_all()
            store.manifest["finished"] = store.counts() | asked
            if space.rank == 0 and store.entries:
                store.mark(store.manifest["finished"])
    assert store is not None
    counts = store.counts()
    dropped = ", ".join(f"{count} {reason}" for reason, count in counts["rows_dropped"].items())
    tally = f"{counts['rows_read']} rows read, {counts['rows_kept']} kept, {len(store.dropped)} dropped" + (
        f" ({dropped})" if dropped else ""
    )
    if not store.entries:
        raise UserError(
            f"No row can be trained on: {tally}. Check the rows with data.preview=true, or raise data.max_length."
        )
    log.info(
        "Data: %s; %s tokens, %s supervised, in %s.",
        tally,
        f"{counts['tokens']:,}",
        f"{counts['supervised_tokens']:,}",
        store.folder,
    )
    return store

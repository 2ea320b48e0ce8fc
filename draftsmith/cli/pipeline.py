"""The `run` command: data, train, tune and eval in one go."""

from draftsmith.cli.config import Request
from draftsmith.cli.decoding import eval_stage, open_drafts, tune_stage
from draftsmith.cli.training import open_workspace, show_preview, train_stage
from draftsmith.decode.engine import DrafterWeights
from draftsmith.errors import UserError
from draftsmith.eval.contenders import check_lineup
from draftsmith.eval.questions import read_questions


def run(request: Request) -> int:
    config, head_folder = request.config, request.config.folder / "head"
    space = open_workspace(config)
    if config.data.preview:
        show_preview(space)
        return 0
    if config.drafter.head or config.tree.rule == "rejection":
        raise UserError(
            "run evaluates the head that it trains. Use eval for another, or train.init_from to go on from one."
        )
    # What evaluation will need is checked now, so that a mistake does not wait for the end of training.
    questions = read_questions(config.eval, space.checkpoint.chat, space.checkpoint.spec)
    check_lineup(config.eval, ["head", *open_drafts(space).names])
    with space.locked(config.folder):
        train_stage(request, space)
        if space.rank:
            return 0
        config.drafter.head = str(head_folder)
        team = DrafterWeights(space.target, open_drafts(space))
        tune_stage(space, team)
        status = eval_stage(config, team, questions, head_folder)
    print(f"Head: {head_folder}")
    return status

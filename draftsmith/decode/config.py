"""The `drafter.*` and `tree.*` settings."""

from dataclasses import dataclass

from draftsmith.errors import UserError, require_at_least, require_choice

MAX_NODES = 1024


@dataclass
class DrafterConfig:
    head: str | None = None
    model: str | None = None
    lookup: bool = True


def check_nodes(key: str, nodes: object) -> None:
    if nodes != "auto" and not (isinstance(nodes, int) and 1 <= nodes <= MAX_NODES):
        raise UserError(f"{key} must be auto or a whole number from 1 to {MAX_NODES}, not {nodes!r}.")


@dataclass
class TreeConfig:
    nodes: int | str = "auto"
    kind: str = "dynamic"
    depth: int | None = None
    paths: list[list[int]] | None = None
    rule: str = "exact"

    def __post_init__(self) -> None:
        check_nodes("tree.nodes", self.nodes)
        require_choice("tree.kind", self.kind, ["dynamic", "chain", "fixed"])
        require_choice("tree.rule", self.rule, ["exact", "rejection", "typical"])
        require_at_least(1, {"tree.depth": self.depth})
        for path in self.paths or []:
            if not path or min(path) < 0 or (len(path) > 1 and path[:-1] not in (self.paths or [])):
                raise UserError(f"tree.paths: {path} must be ranks from 0, and its parent must be listed too.")

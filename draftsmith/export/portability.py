"""Which engines run a head as it was trained. They ignore what they do not know without a word."""

from draftsmith.export.engines import ENGINES
from draftsmith.export.engines.families import Families
from draftsmith.heads.adapters import ADAPTERS, adapter_for
from draftsmith.heads.base import Head


def served_methods(engine: str) -> list[str]:
    """The kinds of head that `engine` has code for."""
    return [adapter.method for adapter in ADAPTERS if engine in adapter.engines]


def method_of(head: Head) -> str | None:
    """What engines call the algorithm that the head computes. None if they do not have it."""
    adapter = adapter_for(head)
    if adapter is None or adapter.departure():
        return None
    return adapter.method


def obstacles(head: Head, engine: str) -> list[str]:
    """Why `engine` would not draft the tokens that draftsmith does."""
    adapter = adapter_for(head)
    if adapter is None or engine not in adapter.engines:
        return [f"it serves only head={', '.join(served_methods(engine))}"]
    if departure := adapter.departure():
        return [f"{type(head).__name__} {departure}, and it runs its own code for head={adapter.method}"]
    return adapter.obstacles(engine) + ENGINES[engine].obstacles(head)


def _families(head: Head, engine: str) -> Families | None:
    """None if the target's family does not matter, as every engine has any model's final state."""
    adapter = adapter_for(head)
    if adapter is None or not adapter.reads_inner_layers:
        return None
    return ENGINES[engine].families(adapter)


def target_obstacle(head: Head, engine: str) -> str | None:
    """Why `engine` is known not to start with this kind of head on this target."""
    families = _families(head, engine)
    family = head.target.model_type
    if families and family in families.untapped:
        return f"{families.read_from} does not expose the layers of {family} targets to this kind of head"
    return None


def target_doubt(head: Head, engine: str) -> str | None:
    """A warning, if it is not known whether `engine` starts with this kind of head on this target."""
    families = _families(head, engine)
    family = head.target.model_type
    if families and family not in families.tapped | families.untapped:
        return (
            f"It is not known whether {families.read_from} exposes the layers of {family} targets to a head. "
            "Try an export of a short run there first."
        )
    return None


def portability_warnings(head: Head) -> list[str]:
    """What stands between this head and the engines that serve its kind."""
    adapter = adapter_for(head)
    unserved = f"No serving engine runs a {type(head).__name__} head"
    if adapter is None:
        return [f"{unserved}. It decodes in draftsmith only."]
    if departure := adapter.departure():
        return [f"{unserved}, as it {departure}. It decodes in draftsmith only."]
    warnings = []
    for engine in adapter.engines:
        found = obstacles(head, engine)
        if problem := target_obstacle(head, engine):
            found.append(problem)
        if found:
            warnings.append(f"This head will not export to {engine}: {'; '.join(found)}.")
        elif (doubt := target_doubt(head, engine)) and doubt not in warnings:  # two formats are for vLLM
            warnings.append(doubt)
    return warnings

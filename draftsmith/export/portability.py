"""Which engines run a head as it was trained. They ignore what they do not know without a word."""

from draftsmith.export.engines import ENGINES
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


def portability_warnings(head: Head) -> list[str]:
    """What stands between this head and the engines that serve its kind."""
    adapter = adapter_for(head)
    unserved = f"No serving engine runs a {type(head).__name__} head"
    if adapter is None:
        return [f"{unserved}. It decodes in draftsmith only."]
    if departure := adapter.departure():
        return [f"{unserved}, as it {departure}. It decodes in draftsmith only."]
    by_engine = {engine: obstacles(head, engine) for engine in adapter.engines}
    return [
        f"This head will not export to {engine}: {'; '.join(found)}." for engine, found in by_engine.items() if found
    ]

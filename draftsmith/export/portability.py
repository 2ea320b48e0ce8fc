"""Which engines run a head as it was trained. They silently ignore options that they do not know."""

from draftsmith.errors import UserError
from draftsmith.heads.adapters import ADAPTERS, adapter_for
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.integrations import INTEGRATIONS
from draftsmith.integrations.base import Integration
from draftsmith.terminal import log


def portability_warnings(head: Head) -> list[str]:
    """What stands between this head and the engines that serve its kind."""
    adapter = adapter_for(head)
    departure = adapter and adapter.departure()
    if adapter is None or departure:
        cause = f", as it {departure}" if departure else ""
        return [f"No serving engine runs a {type(head).__name__} head{cause}. It decodes in draftsmith only."]
    warnings = []
    for name in adapter.engines:
        integration = INTEGRATIONS[name]
        if found := _obstacles(adapter, integration) + _target_obstacles(adapter, integration):
            warnings.append(f"This head will not export to {name}: {'; '.join(found)}.")
        elif doubt := _target_doubt(adapter, integration):
            warnings.append(doubt)
    return list(dict.fromkeys(warnings))  # vLLM has two formats


def portable_adapter(head: Head, integration: Integration, dtype: str, check_target: bool) -> Adapter[Head]:
    """The head's adapter. Refuses an export that would not start, or would draft other tokens than draftsmith."""
    name = integration.format
    if dtype not in ("auto", *integration.dtypes):
        raise UserError(f"export.dtype={dtype} is not for {name}. Choose auto, {', '.join(integration.dtypes)}.")
    adapter = adapter_for(head)
    if found := _obstacles(adapter, integration):
        raise UserError(f"{name} would not run this head as trained: {'; '.join(found)}. {_way_out(adapter)}")
    assert adapter
    for problem in _target_obstacles(adapter, integration):
        if check_target:
            raise UserError(
                f"The export would not start: {problem}. {_way_out(adapter)} "
                "If your version of the engine can, add export.check_target=false."
            )
        log.warning("The export may not start: %s.", problem)
    if doubt := _target_doubt(adapter, integration):
        log.warning(doubt)
    return adapter


def _obstacles(adapter: Adapter[Head] | None, integration: Integration) -> list[str]:
    """Why the engine would not draft the tokens that draftsmith does."""
    if adapter is None or integration.format not in adapter.engines:
        methods = [other.method for other in ADAPTERS if integration.format in other.engines]
        return [f"that format takes only head={', '.join(methods)}"]
    if departure := adapter.departure():
        return [f"{type(adapter.head).__name__} {departure}, and it runs its own code for head={adapter.method}"]
    return adapter.obstacles(integration.format) + integration.obstacles(adapter.head)


def _target_obstacles(adapter: Adapter[Head], integration: Integration) -> list[str]:
    """Why the engine is known not to start with this kind of head on this target."""
    family = adapter.head.target.outer_type or adapter.head.target.model_type
    if adapter.reads_inner_layers and integration.exposes_layers(adapter) is False:
        return [f"{integration.checked_version} does not expose the layers of {family} targets to this kind of head"]
    return []


def _target_doubt(adapter: Adapter[Head], integration: Integration) -> str | None:
    family = adapter.head.target.model_type
    if adapter.reads_inner_layers and integration.exposes_layers(adapter) is None:
        return (
            f"It is not known whether {integration.checked_version} exposes the layers of {family} targets to a head. "
            "Try an export of a short run there first."
        )
    return None


def _way_out(adapter: Adapter[Head] | None) -> str:
    others = [
        name
        for name, other in INTEGRATIONS.items()
        if adapter and not _obstacles(adapter, other) and not _target_obstacles(adapter, other)
    ]
    way = f"Export to {' or '.join(others)}" if others else "Decode with draftsmith"
    return f"{way}, or train a head that fits."

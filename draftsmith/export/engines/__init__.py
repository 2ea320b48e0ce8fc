"""What differs from one serving engine to the next: the container that it reads, and the command that starts it."""

from draftsmith.export.engines.base import Engine
from draftsmith.export.engines.gguf import LlamaCpp
from draftsmith.export.engines.sglang import SGLang
from draftsmith.export.engines.speculators import Speculators
from draftsmith.export.engines.transformers import Transformers
from draftsmith.export.engines.vllm import Vllm

#: By the value of `export.format`.
ENGINES: dict[str, Engine] = {
    engine.name: engine for engine in (Vllm(), SGLang(), Speculators(), LlamaCpp(), Transformers())
}

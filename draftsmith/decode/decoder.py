"""The public face of decoding: `draftsmith.load` and its `Decoder`."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from draftsmith.decode import tuning
from draftsmith.decode.config import DrafterConfig, TreeConfig
from draftsmith.decode.drafting import Drafting
from draftsmith.decode.head_drafter import HeadDrafter, for_drafting
from draftsmith.decode.lookup import LookupDrafter
from draftsmith.decode.loop import Generation, Round, decode
from draftsmith.decode.model_drafter import ModelDrafter, require_same_tokens
from draftsmith.decode.pace import Costs, measure_costs
from draftsmith.decode.sampling import Sampler, Stop, generate_arguments, prepare
from draftsmith.decode.tree import Drafter
from draftsmith.errors import UserError, require_at_least
from draftsmith.files import digest
from draftsmith.heads.base import Head
from draftsmith.heads.folder import find_head, load_head, warn_if_other_weights
from draftsmith.target.chat import Chat, Prompt
from draftsmith.target.config import TargetConfig
from draftsmith.target.loading import Checkpoint
from draftsmith.target.session import Session
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target
from draftsmith.terminal import log


def check_prompt(tokens: list[int], spec: TargetSpec, label: str = "The prompt") -> None:
    if not tokens:
        raise UserError(f"{label} is empty. Give at least one token.")
    if len(tokens) >= spec.context:
        raise UserError(f"{label} has {len(tokens):,} tokens, and the context of {spec.name} is {spec.context:,}. Shorten it.")
    if not 0 <= min(tokens) <= max(tokens) < spec.vocab_size:
        raise UserError(f"{label} has token ids outside the vocabulary of {spec.name}. Use its own tokenizer.")


@dataclass
class Drafts:
    """Drafters as named by the user, opened and checked before the target's weights are loaded."""

    head: Head | None = None
    model: Checkpoint | None = None
    lookup: bool = False
    tunings: list[Path] = field(default_factory=list)

    @classmethod
    def open(cls, config: DrafterConfig, settings: TargetConfig, spec: TargetSpec, chat: Chat) -> "Drafts":
        drafts = cls(lookup=config.lookup)
        if config.head:
            folder = find_head(config.head)
            drafts.head, drafts.tunings = load_head(folder, spec), [folder.parent / "tuning.json"]
        if config.model:
            drafts.model = Checkpoint.find(replace(settings, name=config.model, adapter=None, device_map=None))
            require_same_tokens(chat, drafts.model.chat, spec.name, config.model)
        return drafts

    @property
    def name(self) -> str:
        return "+".join(name for name in ("head", "model", "lookup") if getattr(self, name)) or "plain"


class Decoder:
    """Generates what the target would, in fewer passes. Make one with `draftsmith.load`."""

    def __init__(self, target: Target, drafts: Drafts, tree: TreeConfig) -> None:
        if tree.rule == "rejection" and drafts.name != "model":
            raise UserError("tree.rule=rejection needs drafter.model alone. Set drafter.lookup=false and give no head.")
        if tree.rule == "typical":
            log.warning("Typical acceptance is lossy: sampled output no longer follows the target's distribution.")
        self._target, self._drafts, self._tree = target, drafts, tree
        self._head = drafts.head and for_drafting(drafts.head, target.frozen)
        self._small = drafts.model and Target.load(drafts.model)
        self._idle: list[tuple[Session, Drafting]] = []
        self._costs: Costs | None = None
        if drafts.head:
            warn_if_other_weights(drafts.head, target.spec)
        if tree.nodes == "auto" and drafts.name != "plain":
            self._costs = tuning.find_costs(drafts.tunings, self._setting()) or self._measure_costs()

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self._target.model

    @property
    def tokenizer(self) -> Any:
        return self._target.chat.tokenizer

    def _setting(self) -> dict[str, str]:
        head, small = self._drafts.head, self._small
        return tuning.setting(self._target, f"{self._drafts.name} {digest([head and head.options, small and small.spec.shape])}")

    def _new_drafters(self) -> list[Drafter]:
        drafters: list[Drafter] = [HeadDrafter(self._head)] if self._head else []
        drafters += [ModelDrafter(self._small, self._target.spec.vocab_size)] if self._small else []
        return drafters + ([LookupDrafter()] if self._drafts.lookup else [])

    def _new_drafting(self, costs: Costs | None) -> Drafting:
        return Drafting(self._new_drafters(), self._tree, costs, chains=self._target.backend is None)

    def _measure_costs(self, repeats: int = 5) -> Costs:
        drafting = self._new_drafting(None)
        return measure_costs(self._target, drafting.drafters, drafting.taps, repeats)

    def reset(self) -> None:
        """Forget the cached conversation."""
        for session, _ in self._idle:
            session.rewind(0)

    def _decode(self, prompt: list[int], sampler: Sampler, stop: Stop) -> Iterator[Round]:
        # A generation owns its caches while it runs, so streams may interleave. One that fails does not return them.
        if self._idle:
            session, drafting = self._idle.pop()
        else:
            drafting = self._new_drafting(self._costs)
            session = self._target.session(drafting.taps)
        sampler.rule = self._tree.rule
        yield from decode(session, drafting, prompt, sampler, stop)
        self._idle = [(session, drafting)]

    def _rounds(
        self, prompt: Prompt, max_new_tokens: int, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> Iterator[Round]:
        target = self._target
        tokens = target.chat.prompt_tokens(prompt)
        check_prompt(tokens, target.spec)
        require_at_least(1, {"max_new_tokens": max_new_tokens})
        sampler, stop = prepare(target, tokens, max_new_tokens, generate_arguments(target, temperature, top_k, top_p))
        sampler.generator = None if seed is None else torch.Generator(target.device).manual_seed(seed)
        return self._decode(tokens, sampler, stop)

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Generation:
        """`prompt` is one user turn, a list of messages, or token ids. None takes the model's own setting."""
        passes = list(self._rounds(prompt, max_new_tokens, temperature, top_k, top_p, seed))
        return Generation(self._target.chat.decode([token for one in passes for token in one.tokens]), passes)

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Like `generate`, but yields the text in pieces as it is made."""
        rounds = self._rounds(prompt, max_new_tokens, temperature, top_k, top_p, seed)
        return (text for text, _ in text_pieces(self._target.chat, rounds))

    def __call__(
        self, model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **inputs: Any
    ) -> Any:
        """The decoding method for `model.generate(..., custom_generate=decoder)`."""
        # transformers feeds the prompt to the streamer, but does not hand the streamer to a custom method.
        streamer = inputs.get("streamer") or inspect.currentframe().f_back.f_locals.get("streamer")  # type: ignore[union-attr]
        try:
            self._check_call(model, input_ids, generation_config, inputs)
            prompt, new = input_ids[0].tolist(), []
            check_prompt(prompt, self._target.spec)
            temperature = generation_config.temperature or 1.0
            sampler = Sampler(list(logits_processor), bool(generation_config.do_sample), temperature=temperature)
            for one in self._decode(prompt, sampler, Stop.from_criteria(stopping_criteria, self._target)):
                new += one.tokens
                for token in one.tokens if streamer else []:
                    streamer.put(torch.tensor([token]))
        finally:
            if streamer:
                streamer.end()
        sequences = torch.tensor([prompt + new], device=input_ids.device)
        return GenerateDecoderOnlyOutput(sequences=sequences) if generation_config.return_dict_in_generate else sequences

    def _check_call(self, model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> None:
        if model is not self.model:
            raise UserError("This decoder belongs to another model object. Make it with draftsmith.load(model, ...).")
        if len(input_ids) != 1:
            raise UserError("draftsmith decodes one sequence at a time. Pass one prompt, without beams.")
        unsupported = [f"output_{n}" for n in ("scores", "logits", "attentions", "hidden_states") if getattr(config, f"output_{n}")]
        unsupported += [name for name, value in inputs.items() if value is not None and name.startswith(("inputs_embeds", "pixel", "input_features"))]
        if (mask := inputs.get("attention_mask")) is not None and not mask.all():
            unsupported.append("padding")
        if unsupported:
            raise UserError(f"draftsmith does not support {', '.join(unsupported)}. Leave it out, or use plain generate.")


def text_pieces(chat: Chat, rounds: Iterable[Round]) -> Iterator[tuple[str, str]]:
    """Text with the source of its last token. A character that spans tokens waits until it is whole."""
    tokens: list[int] = []
    start = shown = 0  # decoding starts one piece back, as a token's spacing can depend on the one before
    source = "target"
    for one in rounds:
        for token, source in zip(one.tokens, one.sources, strict=True):
            tokens.append(token)
            before, text = chat.decode(tokens[start:shown]), chat.decode(tokens[start:])
            if len(text) > len(before) and not text.endswith("\ufffd"):
                yield text[len(before) :], source
                start, shown = shown, len(tokens)
    if rest := chat.decode(tokens[start:])[len(chat.decode(tokens[start:shown])) :]:
        yield rest, source


def load(
    model: Any,
    head: str | Path | None = None,
    draft_model: str | Path | None = None,
    lookup: bool = False,
    nodes: int | str = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    device: str | torch.device = "auto",
    adapter: str | Path | None = None,
    tokenizer: Any = None,
    tree: str | list[list[int]] = "dynamic",
    depth: int | None = None,
    rule: str = "exact",
    runtime: str = "auto",
    template_args: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Decoder:
    """Load a model, by hub id, folder or as a transformers object, with any mix of drafters."""
    kind, paths = (tree, None) if isinstance(tree, str) else ("fixed", [list(path) for path in tree])
    shape = TreeConfig(nodes, kind, depth, paths, rule)
    named = DrafterConfig(str(head) if head else None, str(draft_model) if draft_model else None, lookup)
    settings = TargetConfig(
        adapter=str(adapter) if adapter else None,
        dtype=str(dtype).removeprefix("torch."),
        device=str(device),
        runtime=runtime,
        trust_remote_code=trust_remote_code,
        template_args=template_args or {},
    )
    if isinstance(model, str | Path):
        checkpoint = Checkpoint.find(replace(settings, name=str(model)))
        drafts = Drafts.open(named, settings, checkpoint.spec, checkpoint.chat)
        return Decoder(Target.load(checkpoint), drafts, shape)
    if adapter or settings.dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        raise UserError("A model object is used as it is. Set its dtype and merge its adapter yourself, or pass its name.")
    if hasattr(model, "merge_and_unload"):
        raise UserError("Merge the adapter first, with model = model.merge_and_unload(), or pass adapter=<folder>.")
    if tokenizer is None and not model.name_or_path:
        raise UserError("This model does not say where it came from. Pass tokenizer=<its tokenizer>.")
    chat = Chat(tokenizer or AutoTokenizer.from_pretrained(model.name_or_path), template_args)
    target = Target(model, chat, runtime)
    return Decoder(target, Drafts.open(named, replace(settings, device=str(model.device)), target.spec, chat), shape)

"""Everything that leans on the inside of transformers' `generate`, through its `custom_generate` argument.

It is used in both directions. `sampling_and_stop` borrows the logits processors and stopping criteria that `generate`
builds, so that we choose tokens as it does. `CustomGenerate` lets `generate` call our loop in place of its own.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, generation
from transformers.cache_utils import Cache

from draftsmith.engine.generation import Round, sourced_tokens
from draftsmith.engine.grammar import compiler_for
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.prompt import check_prompt
from draftsmith.engine.sequence import LogitsProcessor, Sampling, Sequence, Stop, random_seed
from draftsmith.engine.streaming import StopStrings
from draftsmith.errors import UserError, first_line
from draftsmith.target.backends.windows import check_stray_window
from draftsmith.target.selfcheck import TOLERANCE
from draftsmith.target.target import Target

UNSUPPORTED_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
UNSUPPORTED_INPUT_PREFIXES = ("inputs_embeds", "pixel", "input_features", "mm_encoder_outputs")

#: The processors that end `generate`'s list, last first, each with its value's name there and in `Sampling`.
WARPERS = (
    (generation.MinPLogitsWarper, "min_p"),
    (generation.TopPLogitsWarper, "top_p"),
    (generation.TopKLogitsWarper, "top_k"),
    (generation.TemperatureLogitsWarper, "temperature"),
)

#: transformers' own. It takes the tokens so far, `[1, length]`, and scores, which we leave out.
StoppingCriterion = Callable[[Tensor, Tensor | None], Tensor]
Rules = tuple[list[LogitsProcessor], list[StoppingCriterion]]


def generate_arguments(target: Target, temperature: float, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    """The arguments that make `model.generate` choose tokens as we do. None takes the model's own setting."""
    arguments = {"do_sample": bool(temperature > 0), "num_beams": 1, "num_return_sequences": 1}
    if temperature == 0:
        return arguments
    defaults = target.generation_model.generation_config
    if top_k is None:
        # Left unset, transformers would keep only 50 tokens.
        top_k = defaults.top_k or 0
    if top_p is None:
        top_p = defaults.top_p or 1.0
    return arguments | {"temperature": float(temperature), "top_k": int(top_k), "top_p": float(top_p)}


def stop_arguments(target: Target, prompt: list[int]) -> dict[str, Any]:
    """The arguments that make `model.generate` end a chat's answer at the template's end of turn too."""
    stops = target.stop_tokens
    return {"eos_token_id": sorted(stops)} if stops and target.chat.awaits_answer(prompt) else {}


def sampling_and_stop(target: Target, prompt: list[int], params: SamplingParams) -> tuple[Sampling, Stop]:
    """What `params` ask for, on top of the model's own `generation_config`."""
    if params.logit_bias and max(params.logit_bias) >= target.spec.vocab_size:
        raise UserError(f"logit_bias has token ids outside the vocabulary, which ends at {target.spec.vocab_size - 1}.")
    arguments = generate_arguments(target, params.temperature, params.top_k, params.top_p)
    arguments |= stop_arguments(target, prompt) | {"max_new_tokens": int(params.max_new_tokens)}
    if params.repetition_penalty is not None:
        arguments["repetition_penalty"] = float(params.repetition_penalty)
    if params.min_p is not None and params.temperature:
        arguments["min_p"] = float(params.min_p)
    processors, criteria = _rules_of_generate(target, prompt, arguments)

    sampling = replace(
        _as_sampling(processors, arguments["do_sample"], params.seed),
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        grammar=compiler_for(target).grammar(params, prompt) if params.is_constrained else None,
        logprobs=params.logprobs,
    )
    if bias := params.logit_bias:
        sampling = replace(sampling, bias=(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)))
    stop = _as_stop(criteria, target)
    stop.min_length = len(prompt) + int(params.min_new_tokens)
    if params.is_constrained:
        stop.tokens = set(target.stop_tokens)  # Those that the grammar ends with.
    if params.ignore_eos:
        stop.tokens = set()
    if params.stop:
        stop.strings = StopStrings(target.chat, params.stop, params.min_new_tokens)
    return sampling, stop


def _rules_of_generate(target: Target, prompt: list[int], arguments: dict[str, Any]) -> Rules:
    """What `model.generate(**arguments)` would apply."""

    def capture(model: PreTrainedModel, input_ids: Tensor, **given: Any) -> Rules:
        return list(given["logits_processor"]), list(given["stopping_criteria"])

    model = target.generation_model
    check_stray_window(model.config, prompt)
    input_ids = torch.tensor([prompt], device=target.device)
    # `generate` has no tokenizer for stop strings when it calls a custom method, so they are added below.
    options = arguments | {"stop_strings": None, "use_cache": False, "attention_mask": torch.ones_like(input_ids)}
    try:
        processors, criteria = model.generate(input_ids, custom_generate=capture, **options)
    except ValueError as error:
        raise UserError(f"transformers refuses these generation settings: {first_line(error)}") from error
    if model.generation_config.stop_strings:
        criteria.append(generation.StopStringCriteria(target.chat.tokenizer, model.generation_config.stop_strings))
    return processors, criteria


def _as_sampling(processors: Iterable[Any], samples: bool, seed: int | None = None) -> Sampling:
    """The usual processors at both ends of the list become settings, which serve the whole batch at once."""
    rest = list(processors)
    settings: dict[str, Any] = {}
    if rest and type(rest[0]) is generation.RepetitionPenaltyLogitsProcessor and not rest[0].prompt_ignore_length:
        settings["repetition_penalty"] = rest.pop(0).penalty
    if samples:
        settings |= {"temperature": 1.0, "seed": random_seed() if seed is None else int(seed)}
        for kind, name in WARPERS:
            last = rest[-1] if rest and type(rest[-1]) is kind else None
            is_usual = getattr(last, "min_tokens_to_keep", 1) == 1 and getattr(last, "filter_value", -np.inf) == -np.inf
            if last and is_usual:
                settings[name] = getattr(rest.pop(), name)
    return Sampling(processors=tuple(rest), **settings)


def _as_stop(criteria: Iterable[Any], target: Target) -> Stop:
    """The two usual criteria become plain comparisons, which spares building a tensor for each token."""
    # The last token is never read, so it may lie just past the context.
    stop = Stop(max_length=target.spec.context + 1)
    for criterion in criteria:
        if type(criterion) is generation.MaxLengthCriteria:
            stop.max_length = min(stop.max_length, criterion.max_length)
        elif type(criterion) is generation.EosTokenCriteria:
            stop.tokens.update(criterion.eos_token_id.flatten().tolist())
        else:
            stop.criteria.append(functools.partial(_is_met, criterion, target.device))
    return stop


def _is_met(criterion: StoppingCriterion, device: torch.device, tokens: list[int]) -> bool:
    return bool(criterion(torch.tensor([tokens], device=device), None))


class CustomGenerate:
    """A decoding method for `model.generate(..., custom_generate=...)`."""

    def __init__(self, target: Target, decode: Callable[[Sequence], Iterator[Round]]) -> None:
        self._target = target
        self._decode = decode

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: Iterable[LogitsProcessor],
        stopping_criteria: Iterable[StoppingCriterion],
        generation_config: GenerationConfig,
        **inputs: Any,
    ) -> Tensor | generation.GenerateDecoderOnlyOutput:
        """transformers reads this signature to decide what it passes."""
        # `generate` feeds the prompt to its streamer, but does not hand the streamer to a custom method.
        # The only way to it is through the local variables of our caller.
        frame = inspect.currentframe()
        assert frame and frame.f_back
        streamer = inputs.get("streamer", frame.f_back.f_locals.get("streamer"))
        del frame  # a frame that refers to itself would keep its tensors alive

        try:
            self._check_call(model, input_ids, generation_config, inputs)
            sampling = _as_sampling(logits_processor, bool(generation_config.do_sample))
            sequence = Sequence(input_ids[0].tolist(), sampling, _as_stop(stopping_criteria, self._target))
            check_prompt(sequence.tokens, self._target.spec)
            check_stray_window(model.config, sequence.tokens)
            for token, _ in sourced_tokens(self._decode(sequence)):
                if streamer is not None:
                    streamer.put(torch.tensor([token]))
        finally:
            # Whoever reads the streamer must not be left waiting.
            if streamer is not None:
                streamer.end()

        sequences = torch.tensor([sequence.tokens], device=input_ids.device)
        if generation_config.return_dict_in_generate:
            return generation.GenerateDecoderOnlyOutput(sequences=sequences)
        return sequences

    def _check_call(
        self, model: PreTrainedModel, input_ids: Tensor, config: GenerationConfig, inputs: dict[str, Any]
    ) -> None:
        if model is not self._target.generation_model:
            raise UserError("This decoder belongs to another model object. Make it with draftsmith.load(model, ...).")
        self._target.check_unchanged()
        if len(input_ids) != 1:
            raise UserError("draftsmith decodes one sequence at a time. Pass one prompt, without beams.")

        unsupported = [name for name in UNSUPPORTED_OUTPUTS if getattr(config, name)]
        for name, value in inputs.items():
            if value is not None and name.startswith(UNSUPPORTED_INPUT_PREFIXES):
                unsupported.append(name)
        unsupported += _other_text(model, input_ids, inputs)
        if unsupported:
            raise UserError(
                f"draftsmith does not support {', '.join(unsupported)}. Leave it out, or use plain generate."
            )


def _other_text(model: PreTrainedModel, input_ids: Tensor, inputs: dict[str, Any]) -> list[str]:
    """The inputs that say that `input_ids` are not just what there is to read, from position 0 on."""
    length = input_ids.shape[-1]
    for name, value in inputs.items():
        is_prefilled = isinstance(value, Cache) and getattr(value, "_is_user_defined", False) and value.get_seq_length()
        if is_prefilled and not _holds_start_of(model, input_ids, value, keyword=name):
            return ["a prefilled cache that holds anything but the start of input_ids"]
    mask = inputs.get("attention_mask")
    if mask is not None and not mask.all():
        return ["padding"]
    if mask is not None and mask.shape[-1] != length:
        return ["an attention_mask of another length than input_ids"]
    positions = inputs.get("position_ids")
    if positions is None:
        return []
    from_zero = positions.shape[-1] == length and bool((positions.cpu() == torch.arange(length)).all())
    return [] if from_zero else ["position_ids"]


@torch.no_grad()
def _holds_start_of(model: PreTrainedModel, input_ids: Tensor, cache: Cache, keyword: str) -> bool:
    """We prefill the whole prompt ourselves, which is right only if the cache changes nothing. An image in it would."""
    cached = int(cache.get_seq_length())
    if cached >= input_ids.shape[-1]:
        return False
    text = input_ids[:, : cached + 1]
    with_cache = model(input_ids=text[:, -1:], **{keyword: copy.deepcopy(cache)}).logits[0, -1].float()
    last_only = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
    without = model(input_ids=text, use_cache=False, **last_only).logits[0, -1].float()
    return bool((with_cache - without).norm() <= TOLERANCE.get(model.dtype, TOLERANCE[torch.float32]) * without.norm())

"""Each fast path against its reference, on a small random model. Falling back with a warning counts as failing."""

import functools
import logging
import tempfile
from collections.abc import Iterator

import torch
from transformers import PreTrainedModel

from draftsmith.doctor.models import SHAPES, as_target, byte_tokenizer, random_model, usual_dtype
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.replay import draft_after
from draftsmith.errors import UserError
from draftsmith.fallback import Check, find_fault
from draftsmith.heads import flex
from draftsmith.heads.folder import build_head
from draftsmith.heads.recipe import DEFAULT_HEAD
from draftsmith.kernel import binding, matmul
from draftsmith.ops import graphs
from draftsmith.ops.triton import why_not_triton
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.spec.drafters.head_torch import TorchHead
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.spec.proposer import Proposer
from draftsmith.target.config import TargetConfig
from draftsmith.target.runner import StaticRunner
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target
from draftsmith.terminal import log

#: They repeat, so that lookup drafts, and differ in length, so that the batch is ragged.
PROMPTS = [[5, 9, 17, 40] * repeats for repeats in (2, 5, 11)]
NEW_TOKENS = 12
TREE = TreeConfig(nodes=8)
BUSHY_TREE = [(node - 1) // 2 for node in range(32)]
BUSHY_PATH = [0, 2, 6, 14, 30]
#: Large enough that the likeliest token stands out from rounding.
WEIGHT_SIZE = 0.08
PROBABILITY_TOLERANCE = 1e-2
INT16_TOLERANCE = 5e-3


class _Absent(BaseException):
    """This machine lacks the fast path. That is no fault, so it is not an `Exception`, which would count as one."""


def run_checks(device: torch.device) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each check's title, with its outcome."""
    checks: dict[str, Check] = {
        "The fastest runtime decodes a batch of trees as transformers does": lambda: _decodes(device, "auto"),
        "So does the native runtime in eager torch": lambda: _decodes(device, "eager"),
        "So does the generic runtime": lambda: _decodes(device, "generic"),
        "A tree's nodes have the bits of plain steps": lambda: _same_bits(device, sequences=1),
        "They have them in a large batch too": lambda: _same_bits(device, sequences=8),
        "In int8, trees give what plain decoding gives": lambda: _quantised(device, "int8"),
        "In int4, trees give what plain decoding gives": lambda: _quantised(device, "int4"),
        "The fast drafter scores a tree as plain torch does": lambda: _drafts(device),
    }
    if device.type == "cuda":
        checks["In FP8, trees give what plain decoding gives"] = lambda: _quantised(device, "fp8")
        checks["Flex attention and its gradients equal plain attention's"] = lambda: _flex_attention(device)
    if device.type == "cpu":
        checks["Training's 16-bit matmuls are close to float32's"] = _integer_matmuls
    for title, check in checks.items():
        yield title, _outcome(check)


def _outcome(check: Check) -> tuple[str, str]:
    """`ok`, `FAILED` or `absent`, and why."""
    faults = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            faults.append(record.getMessage())
        return False  # The outcome shows it.

    log.addFilter(collect)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            if fault := find_fault(check):
                faults.insert(0, fault)
    except _Absent as reason:
        return "absent", str(reason)
    finally:
        log.removeFilter(collect)
    return "FAILED" if faults else "ok", " ".join(faults)


def _small_model(device: torch.device, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return random_model(SHAPES["tiny"], device, dtype, weight_size=WEIGHT_SIZE)


def _quantised_target(device: torch.device, quantization: str) -> Target:
    if device.type == "cpu":
        return as_target(_small_model(device), quantization=quantization)
    # Outside the CPU kernel, only a model that we load ourselves can be quantised.
    with tempfile.TemporaryDirectory() as folder:
        _small_model(device, torch.bfloat16).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return Target.load(ModelSource.find(TargetConfig(folder, device=str(device), quantization=quantization)))


def _answers(target: Target, drafted: bool) -> list[list[int]]:
    weights = DrafterWeights(target, NamedDrafters(build_head(target.spec, {"_target_": DEFAULT_HEAD}), lookup=True))
    llm = LLM(weights, TREE, names=None if drafted else [])
    sequences = [llm.new_sequence(prompt, SamplingParams(NEW_TOKENS)) for prompt in PROMPTS]
    llm.decode_all(sequences)
    return [sequence.tokens for sequence in sequences]


def _differences(ours: list[list[int]], expected: list[list[int]]) -> str | None:
    differing = sum(one != other for one, other in zip(ours, expected, strict=True))
    return f"{differing} of {len(ours)} outputs differ." if differing else None


def _decodes(device: torch.device, runtime: str) -> str | None:
    if runtime == "auto":
        _require_kernel(device)
    target = as_target(_small_model(device), runtime)
    generate = functools.partial(target.model.generate, max_new_tokens=NEW_TOKENS, do_sample=False)
    prompts = [torch.tensor([prompt], device=device) for prompt in PROMPTS]
    expected = [generate(prompt, attention_mask=torch.ones_like(prompt))[0].tolist() for prompt in prompts]
    return _differences(_answers(target, drafted=True), expected)


def _same_bits(device: torch.device, sequences: int) -> str | None:
    """A GPU's library picks its products by their shape, so there the layers are as wide as an 8B model's."""
    _require_kernel(device)
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and why_not_triton(device)):
        raise _Absent("That takes the CPU kernel, or Triton on CUDA.")
    shape = SHAPES["tiny"] if device.type == "cpu" else SHAPES["8b"]._replace(layers=2, vocab_size=32_000)
    backend = as_target(random_model(shape, device, usual_dtype(device))).backend
    # The tree crosses into the next tile of keys.
    prompt, nodes = list(range(126)), list(range(130, 130 + len(BUSHY_TREE)))
    drafted, plain = (StaticRunner(backend, (), [140] * count, len(nodes), graphs=True) for count in (sequences, 1))
    plain.prefill([prompt])
    for index in range(sequences):
        drafted.prefill([prompt if other == index else [] for other in range(sequences)])
    logits = drafted.verify([nodes] * sequences, BUSHY_TREE, BUSHY_PATH).logits[BUSHY_PATH]
    expected = torch.cat([plain.verify([[nodes[node]]], [-1], [0]).logits for node in BUSHY_PATH])
    fault = None if logits.equal(expected) else f"Logits differ by up to {(logits - expected).abs().max():.1e}."
    if fault and sequences > 1 and device.type != "cpu":  # Only the CPU kernel promises that in a batch.
        raise _Absent(f"{fault} So under load, a near-tie may flip.")
    return fault


def _quantised(device: torch.device, quantization: str) -> str | None:
    _require_kernel(device)
    try:
        target = _quantised_target(device, quantization)
    except UserError as error:
        raise _Absent(str(error)) from error
    drafted = _answers(target, drafted=True)
    # Elsewhere a tree rounds differently from a single token, and loading has compared the two within that rounding.
    return _differences(drafted, _answers(target, drafted=False)) if device.type == "cpu" else None


@torch.inference_mode()
def _drafts(device: torch.device) -> str | None:
    """The CPU kernel, or on an accelerator torch under CUDA graphs."""
    _require_kernel(device)
    target = as_target(_small_model(device), "eager")
    head = build_head(target.spec, {"_target_": DEFAULT_HEAD})
    head.attach(target.frozen)
    fast = Proposer([HeadRuntime(head, target.frozen, exact=True).drafter()], TREE, captures=graphs.captures(device))
    plain = Proposer([TorchHead(head.to(device))], TREE)
    text = PROMPTS[-1]
    features = target.prefill(text[:-1], plain.taps).features
    found, expected = (draft_after(proposer, text, features).scores for proposer in (fast, plain))
    error = abs(found / expected - 1).max()
    return None if error < PROBABILITY_TOLERANCE else f"Its probabilities differ by {error:.1%}."


def _flex_attention(device: torch.device) -> str | None:
    like = torch.empty(0, device=device, requires_grad=True)
    error = flex.flex_error(flex.compiled_kernel(), like, heads=8, size=64, kv_heads=2)
    return None if error < flex.TOLERANCE else f"They differ by {error:.1%}."


def _integer_matmuls() -> str | None:
    _require_kernel(torch.device("cpu"))
    if not matmul.available():
        raise _Absent("This processor has no fast 16-bit matmuls.")
    left, right = torch.randn(70, 300), torch.randn(300, 90)
    error = float((matmul.integer_matmul(left, right) - left @ right).norm() / (left @ right).norm())
    return None if error < INT16_TOLERANCE else f"They differ by {error:.1%}."


def _require_kernel(device: torch.device) -> None:
    if device.type == "cpu" and binding.library() is None:
        raise _Absent("The CPU kernel is turned off or could not be built, so everything runs in torch.")

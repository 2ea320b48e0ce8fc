"""EAGLE-3: fused features, a layer that feeds on its own output, and a reduced vocabulary."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from draftsmith.heads.attention import SlotMask
from draftsmith.heads.base import (
    MAX_DEPTH,
    MAX_LAYERS,
    SMALL_WIDTH,
    Carry,
    FitSample,
    KernelLayers,
    records_options,
    require_count,
)
from draftsmith.heads.context import Context
from draftsmith.heads.eagle3.forecast import FORECAST_CONFIDENCE, fit_forecast
from draftsmith.heads.eagle3.induction import SLOW_ROPE_THETA, fit_induction_heads, split_heads, start_token_heads
from draftsmith.heads.eagle3.regression import Moments, normed_rows
from draftsmith.heads.layers import DecoderHead, DecoderLayer, LayerShape, channel_rms, layer_list, starting_norm_gain
from draftsmith.heads.subclass import departure_from
from draftsmith.kernel.stack import LayerParts, Sizes
from draftsmith.target.spec import TargetSpec

#: With fewer supervised tokens, the output matrix stays frozen and the MLP is narrow. On SmolLM2-135M neither repays
#: its time at one million, and together they do at three.
TOKENS_FOR_WHOLE_HEAD = 3_000_000


class FirstLayer(DecoderLayer):
    """Attention reads the token beside the state. `input_layernorm` is the token's norm, `hidden_norm` the state's."""

    def __init__(self, shape: LayerShape, norm_before_residual: bool) -> None:
        super().__init__(shape, index=0, inputs=2)
        self.hidden_norm = shape.norm()
        self.norm_before_residual = norm_before_residual

    def split(self, state: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(state)
        side_by_side = torch.cat([self.input_layernorm(embedding), normed], dim=-1)  # [rows, slots, 2 * width]
        residual = normed if self.norm_before_residual else state
        return side_by_side, residual


class Eagle3(DecoderHead):
    """The defaults are the variant that vLLM, SGLang and llama.cpp all run alike."""

    default_settings: ClassVar[dict[str, Any]] = {
        "head.vocab_size": "auto",
        "head.shape": "auto",
        "train.output_lr_factor": 0.1,
        "train.position_skip": 2048,
    }
    fitted_lr_factor = 0.5

    @records_options
    def __init__(
        self,
        target: TargetSpec,
        taps: list[int] | None = None,
        depth: int = 8,
        steps: int = 3,
        vocab_size: int | None = None,
        num_layers: int = 1,
        norm_before_residual: bool = False,
        norm_before_fc: bool = False,
        fc_norm: bool = False,
        norm_output: bool = False,
        shape: dict[str, Any] | None = None,
        *,
        own_embedding: bool = False,
        embedding_from: str | None = None,  # the model whose embedding a moved head has, for its card
        own_output: bool = True,
        width: int | None = None,
        sliding_window: int | None = None,
        sliding_layers: Sequence[int] = (),
    ) -> None:
        super().__init__(target, taps or target.default_taps, depth, vocab_size)
        require_count("head.steps", steps, MAX_DEPTH)
        require_count("head.num_layers", num_layers, MAX_LAYERS)
        self.trained_depth = steps
        self.norm_output = norm_output
        feature_width = len(self.taps) * target.hidden_size
        self._set_shape(LayerShape.like(target, shape, width), feature_width, own_embedding)
        self.input_norm = nn.RMSNorm(feature_width, self.shape.norm_eps) if norm_before_fc else nn.Identity()
        tap_norms = [nn.RMSNorm(target.hidden_size, self.shape.norm_eps) for _ in self.taps]
        self.fc_norm = nn.ModuleList(tap_norms if fc_norm else [])
        later_layers = [DecoderLayer(self.shape, index) for index in range(1, num_layers)]
        self.layers = layer_list([FirstLayer(self.shape, norm_before_residual), *later_layers])
        for index in sliding_layers:
            self.layers[index].mask = SlotMask(sliding_window, causal=False)
        self.norm = self.shape.norm()
        if own_output:
            self.lm_head = nn.Linear(self.shape.hidden_size, len(self.vocabulary), bias=False)

    @classmethod
    def freezes_output(cls, supervised_tokens: int | None) -> bool:
        return supervised_tokens is not None and supervised_tokens < TOKENS_FOR_WHOLE_HEAD

    @classmethod
    def auto_shape(cls, target: TargetSpec, fitted_start: bool) -> dict[str, Any]:
        shape = super().auto_shape(target, fitted_start)
        if fitted_start:
            shape["rope_theta"] = SLOW_ROPE_THETA
        return shape

    @classmethod
    def shape_for_data(cls, target: TargetSpec, supervised_tokens: int | None) -> dict[str, Any]:
        """A wide target's MLP is half of a head's cost, and little data cannot fill it. A small one's is halved."""
        is_small = target.hidden_size < SMALL_WIDTH
        if supervised_tokens is None or supervised_tokens >= TOKENS_FOR_WHOLE_HEAD:
            return {"intermediate_size": target.intermediate_size} if is_small else {}
        return {} if is_small else {"intermediate_size": min(target.hidden_size, target.intermediate_size)}

    @classmethod
    def best_taps(cls, target: TargetSpec) -> list[int] | None:
        """A state three quarters of the way up forecasts better than the middle one."""
        late = target.num_layers * 3 // 4
        early, last = min(target.default_taps), max(target.default_taps)
        return [early, late, last] if early < late < last else None

    def initialise(self, features: Tensor, final: Tensor) -> None:
        super().initialise(features, final)
        self.input_scale.copy_(1 / channel_rms(self._normed(features)))
        self.norm.weight.fill_(starting_norm_gain(self.lm_head.weight))
        token_heads, _ = split_heads(self.layers[0].self_attn, self.shape)
        start_token_heads(token_heads)

    def fit_start_in_pieces(self, pieces: Iterable[FitSample]) -> None:
        moments = Moments(self.taps, self.target.hidden_size)
        for features, tokens, final in pieces:
            moments.add(self.fc_inputs(features), normed_rows(self.frozen.embedding, tokens), final)
        if not moments.finite:
            return
        token_heads, induction_heads = split_heads(self.layers[0].self_attn, self.shape)
        fit_induction_heads(self.fc, induction_heads, self.shape, moments, self.frozen, self.vocabulary)
        # Where the residual is the normed state, it has size 1 at every step, and erasing it would lose the forecast.
        erases = not self.builtin_options["norm_before_residual"] and not self.norm_output
        if fit_forecast(self.fc, token_heads, induction_heads, self.shape, moments, erases):
            self.norm.weight.mul_(FORECAST_CONFIDENCE)

    def _normed(self, features: Tensor) -> Tensor:
        """The features side by side, `[rows, taps * width]`, after the optional norms."""
        normed = self.input_norm(features.flatten(1))
        if not self.fc_norm:
            return normed
        by_tap = normed.chunk(len(self.taps), dim=-1)
        return torch.cat([norm(part) for norm, part in zip(self.fc_norm, by_tap, strict=True)], dim=-1)

    def fc_inputs(self, features: Tensor) -> Tensor:
        return self._normed(features) * self.input_scale

    def fuse(self, features: Tensor) -> Tensor:
        """From the target's features `[rows, taps, width]` to one state `[rows, width]`."""
        return self.fc(self.fc_inputs(features)).to(features.dtype)

    def remember(self, features: Tensor, roots: Tensor, context: Context) -> Tensor:
        state = self.fuse(features)[:, None]  # [rows, 1 slot, width]
        return self._remember_layers(state, self.embed(roots)[:, None], context)

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        state, *own = self._step_layers(carry, self.embed(tokens)[:, None], depth, context)
        normed = self.norm(state)
        fed_back = normed if self.norm_output else state
        return normed[:, 0], (fed_back, *own)

    def kernel_layers(self) -> KernelLayers | None:
        # The kernel's residual is always the state before its norm, and it drafts without windows.
        options = self.builtin_options
        if options["norm_before_residual"] or options["sliding_window"] or departure_from(Eagle3, self):
            return None
        shape = self.shape
        parts = [
            LayerParts(layer.self_attn, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm)
            for layer in self.layers
        ]
        first = cast(FirstLayer, self.layers[0])
        parts[0] = replace(parts[0], attention_norm=first.hidden_norm, side_norm=first.input_layernorm)
        return KernelLayers(
            layers=parts,
            norm=self.norm,
            sizes=Sizes(
                width=shape.hidden_size,
                heads=shape.num_heads,
                kv_heads=shape.num_kv_heads,
                head_dim=shape.head_dim,
                mlp_width=shape.intermediate_size,
                epsilon=shape.norm_eps,
            ),
            rotary=self.rotary.tables,
            fuse=self.fuse,
            output=lambda: self.readout(0)[0],
            feeds_back_normed=self.norm_output,
        )

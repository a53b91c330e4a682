"""Choosing the next token on the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..errors import suggest
from .aws_options import refuse_unsupported

Setting = float | Sequence[float] | Tensor

# What would change the choice of a token, with the value that does not.
_UNSUPPORTED = {
    "sampling_dp_degree": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "num_beams": 1,
}


class OnDeviceSamplingConfig:
    """The keywords of a whole generation config may be given. Lengths and special tokens are for `generate`."""

    def __init__(
        self,
        do_sample: bool = False,
        top_k: int = 1,
        top_p: float = 1.0,
        temperature: float = 1.0,
        dynamic: bool = False,
        deterministic: bool = False,
        global_topk: int = 256,
        **others: Any,
    ) -> None:
        self.do_sample, self.top_k, self.top_p, self.temperature = do_sample, top_k, top_p, temperature
        self.dynamic, self.deterministic, self.global_topk = dynamic, deterministic, global_topk
        of_aws = "on_device_sampling_config", "top_k_kernel_enabled"
        known = {*vars(self), *vars(GenerationConfig()), *_UNSUPPORTED, *of_aws}
        for name in others:
            if name not in known:
                raise TypeError(f"OnDeviceSamplingConfig has no option {name!r}. {suggest(name, known)}")
        refuse_unsupported(others, _UNSUPPORTED)
        validate_sampling_params(default_params(self, 1), self)


def is_greedy(config: OnDeviceSamplingConfig) -> bool:
    return not (config.dynamic or config.do_sample)


def default_params(config: OnDeviceSamplingConfig, batch_size: int) -> Tensor:
    return prepare_sampling_params(batch_size, config.top_k, config.top_p, config.temperature)


def prepare_sampling_params(
    batch_size: int, top_k: Setting = (1,), top_p: Setting = (1.0,), temperature: Setting = (1.0,)
) -> Tensor:
    """A row of top-k, top-p and temperature for each request. Each is given once, or for every row."""
    columns = [torch.as_tensor(x, dtype=torch.float32).flatten() for x in (top_k, top_p, temperature)]
    if any(len(column) not in (1, batch_size) for column in columns):
        raise ValueError(
            f"top_k, top_p and temperature have {[len(column) for column in columns]} values. "
            f"Give each one value, or {batch_size}."
        )
    return torch.stack([column.expand(batch_size) for column in columns], 1)


def validate_sampling_params(params: Tensor, config: OnDeviceSamplingConfig) -> None:
    if params.dim() != 2 or params.shape[1] != 3:
        raise ValueError(f"sampling_params has shape {list(params.shape)}. Use prepare_sampling_params().")
    most = config.global_topk or math.inf
    for top_k, top_p, temperature in params.tolist():
        if not (-1 <= top_k <= most and top_k % 1 == 0):
            raise ValueError(f"top_k is {top_k:g}. Give a whole number from -1 to global_topk ({most}).")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p is {top_p:g}. Give a number above 0 and at most 1.")
        if not temperature >= 0:
            raise ValueError(f"temperature is {temperature:g}. Give 0 or more.")


def sample(logits: Tensor, params: Tensor, draws: Tensor, config: OnDeviceSamplingConfig) -> Tensor:
    """Tokens for logits of [row, position, vocabulary], by a uniform draw for each. A top-k below 1 is all."""
    best, tokens = logits.topk(min(config.global_topk or logits.shape[-1], logits.shape[-1]))
    top_k, top_p, temperature = params[:, None].split(1, -1)
    place = torch.arange(best.shape[-1], dtype=torch.float32)
    scaled = (best - best[..., :1]) / temperature.clamp(min=1e-10)
    chances = torch.where((place < top_k) | (top_k < 1), scaled, -math.inf).softmax(-1)
    # With a top-p of 1 nothing is dropped, even where rounding takes the sum past 1.
    is_kept = (chances.cumsum(-1) <= top_p) | (top_p >= 1) | (place == 0)
    running = torch.where(is_kept, chances, 0).cumsum(-1)
    chosen = (running < draws[..., None] * running[..., -1:]).sum(-1, keepdim=True)
    return tokens.gather(-1, chosen).squeeze(-1)

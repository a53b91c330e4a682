"""Turns requests of any length and order into calls of a model's fixed graphs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..reports.recording import profile
from ..serving import NxDModel
from .bucket_sets import (
    CONTEXT_ENCODING_MODEL_TAG,
    SPECULATION_MODEL_TAG,
    TOKEN_GENERATION_MODEL_TAG,
    BucketSet,
    bucket_sets,
    cache_shape,
)
from .config import NeuronConfig
from .host import HostModel
from .sampling import is_greedy, validate_sampling_params

# "logits", "tokens" or both, each by row and position.
Results = dict[str, Tensor]


class TimedCall(NamedTuple):
    tag: str
    latency_s: float


class Dispatcher:
    """Chooses a bucket for each call, pads the request to it, and returns the results of the real rows."""

    def __init__(self, graphs: NxDModel | HostModel, config: NeuronConfig, vocab_size: int) -> None:
        self.graphs, self._config, self._vocab_size = graphs, config, vocab_size
        self._bucket_sets, self._slots = bucket_sets(config), cache_shape(config)[0]
        self._timings: list[list[TimedCall]] = []

    def prefill(self, prompts: Sequence[Tensor], slots: Tensor, params: Tensor | None) -> Results:
        """Start each slot anew with its prompt. The results are those of the last token."""
        bucket_set = self._bucket_sets[CONTEXT_ENCODING_MODEL_TAG]
        prompts = [prompt[: self.prompt_length(len(prompt))] for prompt in prompts]
        self._check(torch.cat(prompts), len(prompts), slots, params)
        parts = []
        for rows in torch.arange(len(prompts)).split(bucket_set.batch_size):
            bucket = bucket_set.bucket_for(max(len(prompts[row]) for row in rows))
            inputs = bucket_set.blank_inputs(bucket, self._config)
            # Idle rows repeat a request, and so write what it writes.
            filled = rows[torch.arange(bucket_set.batch_size) % len(rows)]
            for place, row in enumerate(filled):
                inputs["input_ids"][place, : len(prompts[row])] = prompts[row]
                inputs["position_ids"][place] = torch.arange(bucket).clamp(max=len(prompts[row]) - 1)
            inputs["seq_ids"][:] = slots[filled]
            places = torch.arange(len(rows))
            parts.append(
                self._call(bucket_set, bucket, inputs, places, None if params is None else params[rows])
            )
        return _joined(parts, 0)

    def decode(self, tokens: Tensor, positions: Tensor, slots: Tensor, params: Tensor | None) -> Results:
        """Add tokens to each slot. The results are those of every one."""
        self._check(tokens, len(tokens), slots, params)
        self.check_room(int(positions.max()) + 1)
        bucket_set = self._bucket_sets[TOKEN_GENERATION_MODEL_TAG]
        if tokens.shape[1] > 1:
            bucket_set = self._bucket_sets.get(SPECULATION_MODEL_TAG, bucket_set)
        parts = []
        for columns in torch.arange(tokens.shape[1]).split(bucket_set.new_tokens or 1):
            bucket = bucket_set.bucket_for(int(positions[:, columns].max()) + 1)
            inputs = bucket_set.blank_inputs(bucket, self._config)
            inputs["input_ids"][slots, : len(columns)] = tokens[:, columns].int()
            inputs["position_ids"][slots, : len(columns)] = positions[:, columns].int()
            results = self._call(bucket_set, bucket, inputs, slots, params)
            parts.append({name: x[:, : len(columns)] for name, x in results.items()})
        return _joined(parts, 1)

    def prompt_length(self, length: int) -> int:
        """How many tokens of a prompt are taken."""
        largest = self._bucket_sets[CONTEXT_ENCODING_MODEL_TAG].buckets[-1]
        if not length:
            raise ValueError("A prompt has no tokens. Give each row at least one that is not masked.")
        if length > largest and not self._config.allow_input_truncation:
            raise ValueError(
                f"The prompt has {length} tokens, and the largest context bucket is {largest}. Compile with "
                f"seq_len, max_context_length and any context_encoding_buckets reaching {length}, or set "
                "allow_input_truncation=True."
            )
        return min(length, largest)

    @property
    def room(self) -> int:
        """The longest sequence."""
        return self._bucket_sets[TOKEN_GENERATION_MODEL_TAG].buckets[-1]

    def check_room(self, length: int, remedy: str = "Start a new prompt") -> None:
        if length > self.room:
            raise ValueError(
                f"The KV cache would be full: the sequence reaches {length} tokens, and it holds {self.room}. "
                f"{remedy}, or compile with seq_len={length} and any token_generation_buckets reaching that."
            )

    @contextmanager
    def timed(self) -> Iterator[list[TimedCall]]:
        """The calls that are made inside the block, with their predicted latencies."""
        if isinstance(self.graphs, HostModel):
            raise RuntimeError(
                "After to_cpu() nothing runs on the chip, so there is no time. Call load(path)."
            )
        self._timings.append([])
        try:
            yield self._timings[-1]
        finally:
            self._timings.pop()

    def _check(self, tokens: Tensor, rows: int, slots: Tensor, params: Tensor | None) -> None:
        if rows > self._slots:
            raise ValueError(
                f"There are {rows} sequences, and the cache has {self._slots} slots. "
                f"Compile with batch_size={rows}, or send fewer at a time."
            )
        if slots.shape != (rows,) or len({*slots.tolist()} & {*range(self._slots)}) != rows:
            raise ValueError(
                f"seq_ids is {slots.tolist()}. Give each of the {rows} rows its own slot from 0 to "
                f"{self._slots - 1}, or compile with a larger max_batch_size."
            )
        unknown = tokens[(tokens < 0) | (tokens >= self._vocab_size)]
        if len(unknown):
            raise ValueError(
                f"Token {int(unknown[0])} is outside the vocabulary of {self._vocab_size}. "
                "Use the model's own tokenizer."
            )
        if params is not None and (sampling := self._config.on_device_sampling_config):
            validate_sampling_params(params, sampling)
            if len(params) != rows:
                raise ValueError(f"sampling_params has {len(params)} rows. Give one for each of the {rows}.")
            if is_greedy(sampling) and ((params[:, 0] != 1) & (params[:, 2] != 0)).any():
                raise ValueError(
                    "Sampling is asked for, and the model was compiled to take the best token. Ask for "
                    "do_sample=False or top_k=1, or compile with OnDeviceSamplingConfig(do_sample=True)."
                )

    def _call(
        self,
        bucket_set: BucketSet,
        bucket: int,
        inputs: dict[str, Tensor],
        rows: Tensor,
        params: Tensor | None,
    ) -> Results:
        if (sampling := self._config.on_device_sampling_config) and not is_greedy(sampling):
            if params is not None:
                inputs["sampling_params"][rows] = params.float()
            if not sampling.deterministic:
                inputs["draws"].uniform_()
        with profile() if self._timings else nullcontext() as recorded:
            results = self.graphs(**inputs, model_name=bucket_set.key(bucket))
        if recorded:
            for calls in self._timings:
                calls.append(TimedCall(bucket_set.tag, recorded.summary()["latency_s"]))
        return {name: x[rows] for name, x in results.items()}


def _joined(parts: Sequence[Results], axis: int) -> Results:
    return {name: torch.cat([part[name] for part in parts], axis) for name in parts[0]}

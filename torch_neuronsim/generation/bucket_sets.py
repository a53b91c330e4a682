"""The graphs of a model: a set of buckets each for prefill, for decode and for verifying draft tokens."""

import math
from typing import NamedTuple

import torch

from ..runtime.buckets import choose_bucket
from .config import NeuronConfig
from .sampling import default_params, is_greedy

CONTEXT_ENCODING_MODEL_TAG = "context_encoding_model"
TOKEN_GENERATION_MODEL_TAG = "token_generation_model"
SPECULATION_MODEL_TAG = "speculation_model"

_SHORTEST_BUCKET = 128


class BucketSet(NamedTuple):
    """The graphs of one phase. In prefill a bucket is the prompt's length, and otherwise the length of cache read.

    `new_tokens` is how many a row takes after prefill.
    """

    tag: str
    batch_size: int
    buckets: list[int]
    new_tokens: int | None = None

    def bucket_for(self, length: int) -> int:
        bucket = choose_bucket(length, self.buckets)
        assert bucket is not None, "Requests are checked against the largest bucket."
        return bucket

    def key(self, bucket: int) -> str:
        return f"{self.tag}_{bucket}"

    def blank_inputs(self, bucket: int, config: NeuronConfig) -> dict[str, torch.Tensor]:
        """The decoder's arguments, for rows that are all idle."""
        shape = self.batch_size, self.new_tokens or bucket
        inputs = {
            "input_ids": torch.zeros(shape, dtype=torch.int32),
            "position_ids": torch.full(shape, cache_shape(config)[1] - 1, dtype=torch.int32),
            "seq_ids": torch.arange(self.batch_size, dtype=torch.int32),
        }
        if self.new_tokens:
            inputs["key_positions"] = torch.arange(bucket, dtype=torch.int32)
        if (sampling := config.on_device_sampling_config) and not is_greedy(sampling):
            inputs["sampling_params"] = default_params(sampling, self.batch_size)
            inputs["draws"] = torch.full((self.batch_size, self.new_tokens or 1), 0.5)
        return inputs


def cache_shape(config: NeuronConfig) -> tuple[int, int]:
    """Slots, and positions in each. Where a row or a draft token may be idle, a spare position takes its writes."""
    slots = max(config.batch_size, config.max_batch_size, config.ctx_batch_size, config.tkg_batch_size)
    return slots, config.max_length + (slots > 1 or config.speculation_length > 1)


def generate_buckets(min_length: int, max_length: int) -> list[int]:
    powers = range(int(math.log2(min_length)), round(math.log2(max_length)))
    return [*(2**n for n in powers), max_length]


def bucket_sets(config: NeuronConfig) -> dict[str, BucketSet]:
    def buckets(given: list[int] | None, longest: int) -> list[int]:
        return (
            (given or generate_buckets(_SHORTEST_BUCKET, longest)) if config.enable_bucketing else [longest]
        )

    slots = cache_shape(config)[0]
    prefill = buckets(config.context_encoding_buckets, config.max_context_length)
    decode = buckets(config.token_generation_buckets, config.max_length)
    found = [
        BucketSet(CONTEXT_ENCODING_MODEL_TAG, config.ctx_batch_size, prefill),
        BucketSet(TOKEN_GENERATION_MODEL_TAG, slots, decode, 1),
    ]
    if config.speculation_length > 1:
        found.append(BucketSet(SPECULATION_MODEL_TAG, slots, decode, config.speculation_length))
    return {bucket_set.tag: bucket_set for bucket_set in found}

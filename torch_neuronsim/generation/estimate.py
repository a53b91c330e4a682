"""Serving figures from a config alone."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PretrainedConfig

from ..aot.capture import capture
from ..aot.executable import Executable, joint_dry_runs
from ..frontend.estimate.depth import Traced, at_full_depth
from ..frontend.estimate.layers import Layer, copy_without
from ..frontend.estimate.replica import Replicator
from ..frontend.estimate.survey import Seam
from ..garbage import collected_seldom
from ..machine.targets import PARTITIONS
from ..parallel import NxDParallelState
from ..reports.profile import Profile
from ..reports.recording import profile_of
from ..runtime import events
from .aws_options import refuse_unsupported
from .bucket_sets import bucket_sets
from .config import DecoderInferenceConfig, NeuronConfig, for_transformers, load_pretrained_config
from .decoder import Decoder

_LIMITS = {
    "batch_size": (65_536, "sequences in a batch"),
    "prompt_length": (1 << 24, "tokens in a prompt"),
    "new_tokens": (131_072, "new tokens"),
}


@collected_seldom()
def estimate_generation(
    config: Any,
    *,
    batch_size: int = 1,
    prompt_length: int = 128,
    new_tokens: int = 128,
    tp_degree: int = 1,
    dtype: torch.dtype | None = None,
    options: Mapping[str, Any] | None = None,
    **neuron_options: Any,
) -> Profile:
    """The profile of one rank over a whole request, in which every decode step is taken to be the median one.

    `config` is a config of transformers, `options` are the compiler's, and the rest are `NeuronConfig`'s.
    The dtype is by default the config's, or else bfloat16.
    """
    if min(prompt_length, new_tokens) < 1:
        raise ValueError(f"The prompt has {prompt_length} tokens, and {new_tokens} are new. Give 1 or more.")
    _refuse_absurd(batch_size=batch_size, prompt_length=prompt_length, new_tokens=new_tokens)
    chip = {name: x for name in ("target", "logical_nc_config") if (x := neuron_options.pop(name, None))}
    if twice := chip.keys() & (options or {}).keys():
        raise ValueError(f"{min(twice)} is given both as a keyword and in options. Give it once.")
    serving = NeuronConfig(
        batch_size=batch_size,
        seq_len=prompt_length + new_tokens,
        max_context_length=prompt_length,
        enable_bucketing=True,
        context_encoding_buckets=[prompt_length],
        token_generation_buckets=[prompt_length + max(1, new_tokens // 2)],
        tp_degree=tp_degree,
        torch_dtype=dtype,
        # A norm takes as long for one tile of rows as for a part of one, so only longer prompts are split.
        **{"on_device_sampling_config": {}, "sequence_parallel_enabled": prompt_length > PARTITIONS}
        | neuron_options,
    )
    refuse_unsupported(vars(serving))
    described = DecoderInferenceConfig(serving, load_config=load_pretrained_config(hf_config=config))
    (prefill, decode), cache_bytes = _dry_runs(
        for_transformers(described), serving, {**(options or {}), **chip}
    )
    first_s, next_s = (profile_of(log).summary()["latency_s"] for log in (prefill, decode))
    figures = {
        "time_to_first_token_s": first_s,
        "time_per_output_token_s": next_s,
        "throughput_tokens_per_s": batch_size * new_tokens / (first_s + (new_tokens - 1) * next_s),
        "kv_cache_bytes": cache_bytes,
    }
    return profile_of([*prefill, *decode * (new_tokens - 1), events.Annotation(figures)])


def _refuse_absurd(**given: int) -> None:
    for name, (most, unit) in _LIMITS.items():
        if given[name] > most:
            raise ValueError(
                f"An estimate of generation takes at most {most:,} {unit}, and not {given[name]:,}. Give fewer."
            )


def _dry_runs(
    model: PretrainedConfig, serving: NeuronConfig, options: Mapping[str, Any]
) -> tuple[list[list[events.Event]], int]:
    """The logs of prefill and of a decode step, and the bytes of a rank's cache."""
    pose = functools.partial(NxDParallelState, serving.tp_degree, 0, serving.tp_degree)
    with pose():
        whole = Decoder(model, serving)
    layers = [Layer(whole.layers, "layers.", (key,)) for key, _ in whole.layers.named_children()]

    def trace_without(omitted: set[int]) -> Traced:
        replicator = Replicator(torch.Tensor.detach)
        decoder, kept = copy_without(whole, replicator, layers, dict.fromkeys(omitted))
        prefill, decode, *_ = bucket_sets(serving).values()
        with pose():
            graphs = [
                capture(decoder, (), each.blank_inputs(each.buckets[0], serving))
                for each in (prefill, decode)
            ]
        return Traced(list(joint_dry_runs([(Executable(graph, options), {}) for graph in graphs])), kept)

    # The decoder's layers differ in their windows alone.
    kinds = [None, *((window,) for window in whole.windows), None]
    seams = [Seam(before, None, after) for before, after in itertools.pairwise(kinds)]
    logs = at_full_depth(layers, seams, trace_without, options) or trace_without(set()).logs
    return logs, sum(x.nbytes for x in whole.layers.buffers())

"""The measured language models, from their published configs."""

import functools
import re

from transformers import LlamaConfig

from torch_neuronsim.generation import estimate_generation

LLAMA_3_8B = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
LLAMA_3_70B = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
)

# The config, the prompt's length as the chip saw it, the tokens made, and the cores of a rank.
REQUESTS = {
    "trn1-llama-2-7b-tp32-b1-in128": (LlamaConfig(), 128, 8064, 1),
    "trn1-llama-3-70b-tp32-b1-in128": (LLAMA_3_70B, 128, 1024, 1),
    "inf2-llama-2-7b-tp24-b1-in128": (LlamaConfig(), 128, 3968, 1),
    "trn2-llama-3.3-70b-tp64-b1-in10000": (LLAMA_3_70B, 12288, 1500, 2),
}


@functools.cache
def summary(request):
    config, prompt_length, new_tokens, cores = REQUESTS[request]
    return estimate_generation(
        config,
        prompt_length=prompt_length,
        new_tokens=new_tokens,
        tp_degree=int(re.search(r"-tp(\d+)", request)[1]),
        options={"target": request.partition("-")[0], "logical_nc_config": cores, "fallback": "error"},
    ).summary()


def seconds(row_id):
    request, _, phase = row_id.rpartition("-")
    return summary(request)["time_to_first_token_s" if phase == "prefill" else "time_per_output_token_s"]

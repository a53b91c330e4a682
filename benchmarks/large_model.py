"""The cost of estimating an 8B Llama at 2,048 tokens, beside that of exporting and decomposing it.

Each is measured in a process of its own, with an empty cache.
"""

import sys

import torch
import transformers
from cost import in_new_process, print_cost

import torch_neuronsim

CONFIG = transformers.LlamaConfig(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_key_value_heads=8, vocab_size=128256
)


def estimate(model, ids):
    print(
        torch_neuronsim.estimate(model, (ids,), {"use_cache": False}, options={"target": "trn1"}),
        file=sys.stderr,
    )


def export(model, ids):
    torch.export.export(model, (ids,), {"use_cache": False}).run_decompositions()


def measure(work):
    with torch.device("meta"):
        model, ids = (
            transformers.LlamaForCausalLM(CONFIG).bfloat16().eval(),
            torch.zeros(1, 2048, dtype=torch.long),
        )
    print_cost(work, model, ids)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure({"estimate": estimate, "export": export}[sys.argv[1]])
    else:
        (ours, memory), (theirs, _) = in_new_process("estimate"), in_new_process("export")
        print(
            f"estimate / export: {ours:.1f} s / {theirs:.1f} s = {ours / theirs:.2f}; peak memory {memory / 1e9:.2f} GB"
        )

"""The cost of estimating generation with a 70B Llama over 32 ranks, beside that of an 8B one.

Each is measured in a process of its own, with an empty cache, and without the time of its imports.
"""

import sys

from accuracy.llm_rows import LLAMA_3_8B, LLAMA_3_70B
from cost import in_new_process, print_cost

from torch_neuronsim.generation import estimate_generation

CONFIGS = {"8B": LLAMA_3_8B, "70B": LLAMA_3_70B}


def estimate(config):
    estimate_generation(config, tp_degree=32, new_tokens=1024, options={"target": "trn1"}).summary()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_cost(estimate, CONFIGS[sys.argv[1]])
    else:
        (small, _), (large, memory) = map(in_new_process, CONFIGS)
        print(
            f"70B / 8B: {large:.1f} s / {small:.1f} s = {large / small:.2f}; peak memory {memory / 1e9:.2f} GB"
        )

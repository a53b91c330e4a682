"""What estimates cost: beside importing the model's code, and at ten times the layers and the length.

Each is the CPU time of a whole process with an empty cache. Name folders with a config.json to measure those alone.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
BERT = {"model_type": "bert", "architectures": ["BertModel"]}


@functools.cache
def cost(*arguments):
    """CPU seconds, and peak gigabytes."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NEURONSIM_CACHE_DIR": empty}
        process = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {arguments}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def imports(config):
    name = config["architectures"][0]
    return cost("-c", f"import torch; from transformers import {name}")


def estimate(config, *flags):
    return _estimate(json.dumps(config), *flags)


@functools.cache
def _estimate(config, *flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config)
        return cost("-m", "torch_neuronsim", "estimate", folder, *flags)


def row(name, ours, base):
    print(
        f"| {name} | {ours[0]:.1f} / {base[0]:.1f} s = {ours[0] / base[0]:.2f} | {ours[1]:.2f} GB |",
        flush=True,
    )


def deeper(name, config, *flags):
    few, many = (estimate(config | {"num_hidden_layers": n}, *flags) for n in (8, 80))
    row(f"{name}, 80 layers / 8", many, few)


def main():
    row("Llama 7B / imports", estimate(LLAMA), imports(LLAMA))
    row("Llama 70B / imports", estimate(LLAMA_70B), imports(LLAMA))
    row("The same, generating on 32 ranks", estimate(LLAMA_70B, "--generate", "--tp", "32"), imports(LLAMA))
    deeper("Llama 70B", LLAMA_70B)
    deeper("BERT in training", BERT, "--train")
    row("Llama 7B, 1,280 tokens / 128", estimate(LLAMA, "--seq", "1280"), estimate(LLAMA))
    row("`examples/train_70b.py` / imports", cost(str(ROOT / "examples/train_70b.py")), imports(LLAMA))


if __name__ == "__main__":
    print("| Estimate | CPU time | Peak memory |\n|---|---|---|")
    for folder in sys.argv[1:]:
        config = json.loads(Path(folder, "config.json").read_text())
        row(f"{Path(folder).name} / imports", estimate(config), imports(config))
    if not sys.argv[1:]:
        main()

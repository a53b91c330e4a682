"""How fast the simulator is: a warm run against eager, and a cold first call against Inductor's.

Each cold call is made in a process of its own, with empty caches. Usage: speed.py [MODEL ...]
"""

import os
import subprocess
import sys
import tempfile
import time

import torch
import transformers

import torch_neuronsim


def _tokens(batch):
    return {
        "input_ids": torch.randint(1000, 2000, (batch, 128)),
        "attention_mask": torch.ones(batch, 128).long(),
    }


MODELS = {
    "distilbert": lambda: (
        transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()),
        _tokens(2),
    ),
    "bert-base": lambda: (transformers.BertModel(transformers.BertConfig()), _tokens(1)),
    "resnet-50": lambda: (
        transformers.ResNetForImageClassification(transformers.ResNetConfig()),
        {"pixel_values": torch.randn(1, 3, 224, 224)},
    ),
}


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def first_call(name, backend):
    model, inputs = MODELS[name]()
    return seconds(lambda: torch.compile(model.eval(), backend=backend, fullgraph=True)(**inputs))


def cold(name, backend):
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NEURONSIM_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
        command = [sys.executable, __file__, "--first-call", name, backend]
        return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def warm(name):
    """The best of seven runs of each, taken by turns. Ours includes the profile's summary."""
    model, inputs = MODELS[name]()
    compiled = torch.compile(model.eval(), backend="neuronsim", fullgraph=True, options={"fallback": "error"})

    def simulate():
        with torch_neuronsim.profile() as profile:
            compiled(**inputs)
        profile.summary()

    simulate()
    ours, eager = zip(*((seconds(simulate), seconds(lambda: model(**inputs))) for _ in range(7)), strict=True)
    return min(ours), min(eager)


def main(names):
    print(f"{'model':12} {'warm / eager':>26} {'cold / Inductor':>26}")
    for name in names:
        pairs = warm(name), (cold(name, "neuronsim"), cold(name, "inductor"))
        print(f"{name:12}", *(f"{f'{a:.2f} s / {b:.2f} s = {a / b:.2f}':>26}" for a, b in pairs))


if __name__ == "__main__":
    with torch.no_grad():
        if sys.argv[1:2] == ["--first-call"]:
            print(first_call(*sys.argv[2:]))
        else:
            main(sys.argv[1:] or MODELS)

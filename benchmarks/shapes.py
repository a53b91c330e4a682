"""What a new shape costs, what the disk cache saves, and whether memory stays flat over many shapes.

Each measurement has a process of its own and starts from an empty cache. Times are CPU seconds on one
thread, so a busy machine disturbs them little. Usage: shapes.py [length] [cache] [memory]
"""

import importlib
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter

import torch
import transformers

import torch_neuronsim
from torch_neuronsim.frontend.dynamo import backend
from torch_neuronsim.runtime.regions import RegionRunner
from torch_neuronsim.simulator.execute.core import Core

LENGTHS = (96, 57, 128, 200)
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64}


def bert(dynamic, **sizes):
    """A function that runs BERT at a batch and a length, and returns the seconds taken."""
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    compiled = torch.compile(model, backend="neuronsim", dynamic=dynamic, options={"fallback": "error"})

    def seconds(batch, length):
        ids = torch.randint(1000, 2000, (batch, length))
        start = time.process_time()
        compiled(input_ids=ids, attention_mask=torch.ones_like(ids))
        return time.process_time() - start

    return seconds


def new_lengths(dynamic):
    """The median cost of a length: its first run, less a second one."""
    seconds = bert(dynamic)
    seconds(1, LENGTHS[0])
    return statistics.median(seconds(1, length) - seconds(1, length) for length in LENGTHS[1:])


def first_call():
    """Seconds in our code, by part. `merging` is the executor's work on a block before its first run."""
    # No cache saves an import, so the built-in plugins are loaded before the clock starts, as the core is.
    for package in ("neuronsim_passes", "neuronsim_codegen"):
        importlib.import_module(package)
    spent = Counter()

    def time_calls(owner, name, part):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            spent[part] += time.process_time() - start
            return result

        setattr(owner, name, timed)

    time_calls(backend, "load_toolchain", "compiling")
    time_calls(backend, "_compile", "compiling")
    time_calls(RegionRunner, "_bind", "binding")
    time_calls(Core, "_bind", "merging")
    whole = bert(dynamic=True)(2, 128)
    return {"ours": spent, "whole": whole, "misses": torch_neuronsim.stats()["cache_misses"]}


def many_shapes():
    """Peak resident MiB after each hundred of 1,000 different shapes."""
    seconds, peaks = bert(dynamic=True, **SMALL), []
    shapes = random.Random(0).sample([(batch, n) for batch in range(2, 9) for n in range(2, 257)], 1000)
    for count, shape in enumerate(shapes, 1):
        seconds(*shape)
        if count % 100 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peaks.append(peak / (2**20 if sys.platform == "darwin" else 2**10))
    return peaks


def in_new_process(folder, function, *args):
    environment = os.environ | {"NEURONSIM_CACHE_DIR": folder, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--child", function.__name__, json.dumps(args)]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def length(folder):
    dynamic, fixed = (in_new_process(folder, new_lengths, each) for each in (True, False))
    print(f"BERT-base, a new length: {dynamic:.2f} s dynamic / {fixed:.2f} s fixed = {dynamic / fixed:.2f}")


def cache(folder):
    cold, warm = (in_new_process(folder, first_call) for _ in range(2))
    for name, run in (("cold", cold), ("warm", warm)):
        parts = ", ".join(f"{part} {spent:.2f} s" for part, spent in run["ours"].items())
        print(f"BERT-base, {name} cache: {run['misses']} misses; {parts}; whole call {run['whole']:.1f} s")
    print(f"time in our code, warm / cold = {sum(warm['ours'].values()) / sum(cold['ours'].values()):.2f}")


def memory(folder):
    peaks = in_new_process(folder, many_shapes)
    print("small BERT, peak MiB after each 100 shapes:", *(f"{peak:.0f}" for peak in peaks))
    print(f"after 1,000 / after 200 = {peaks[-1] / peaks[1]:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        with torch.no_grad():
            print(json.dumps(globals()[sys.argv[2]](*json.loads(sys.argv[3]))))
    else:
        for measure in (length, cache, memory):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                with tempfile.TemporaryDirectory() as empty:
                    measure(empty)

"""The CPU time of a first call in a process that finds the cache warm, against one that finds it empty.

The last column is what Dynamo alone takes, with a backend that compiles nothing. No cache of ours can spare that.
"""

import os
import subprocess
import sys
import tempfile
import time

MODELS = ("bert", "token", "resnet")


def first_call(name, backend):
    import torch
    from speed import workloads

    torch.set_grad_enabled(False)
    model, inputs = getattr(workloads, name)()
    compiled, start = torch.compile(model.eval(), backend=backend, fullgraph=True), time.process_time()
    compiled(**inputs)
    return time.process_time() - start


def in_new_process(name, backend, cache):
    command = [sys.executable, "-W", "ignore", __file__, "--measure", name, backend]
    return float(subprocess.check_output(command, env=os.environ | {"NEURONSIM_CACHE_DIR": cache}))


if sys.argv[1:2] == ["--measure"]:
    print(first_call(*sys.argv[2:]))
else:
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm, bare = (
                in_new_process(name, each, cache) for each in ("neuronsim", "neuronsim", "eager")
            )
        print(
            f"{name}: warm / cold = {warm:.1f} / {cold:.1f} s = {warm / cold:.2f}; Dynamo alone {bare / cold:.2f}"
        )

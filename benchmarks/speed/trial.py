"""One workload under one backend, in a process of its own with empty caches."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

WARM_RUNS = 9


class Trial(NamedTuple):
    """Wall seconds of the first call. Medians of the later ones, each paired with eager's, in CPU seconds."""

    first: float
    warm: float
    eager: float
    paired_ratio: float
    peak_mb: float
    flops: int
    device_s: float


def run(workload, backend, options=None, **sizes):
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NEURONSIM_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
        command = [
            sys.executable,
            "-W",
            "ignore",
            __file__,
            workload,
            backend,
            json.dumps([options or {}, sizes]),
        ]
        done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
    return Trial(*json.loads(done.stdout))


def _seconds(function, clock=time.process_time):
    start = clock()
    function()
    return clock() - start


def _measure(workload, backend, options, sizes):
    import torch
    import workloads

    import torch_neuronsim

    torch.set_grad_enabled(False)
    model, inputs = getattr(workloads, workload)(**sizes)
    model.eval()
    options = options | {"fallback": "error"} if backend == "neuronsim" else None
    compiled = torch.compile(
        model, backend=backend, fullgraph=True, options=options, disable=backend == "eager"
    )
    summary = {"matmul_flops": 0, "device_time_s": 0}

    def call():
        if backend != "neuronsim":
            compiled(**inputs)
            return
        with torch_neuronsim.profile() as profile:
            compiled(**inputs)
        summary.update(profile.summary())

    first = _seconds(call, time.perf_counter)
    # Threads that wait for each other spin, which would count as work.
    torch.set_num_threads(1)
    turns = [(_seconds(call), _seconds(lambda: model(**inputs))) for _ in range(WARM_RUNS)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Trial(
        first,
        *map(statistics.median, zip(*turns, strict=True)),
        statistics.median(ours / eager for ours, eager in turns),
        peak / 1e6,
        summary["matmul_flops"],
        summary["device_time_s"],
    )


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2], *json.loads(sys.argv[3]))))

"""Runs a function of a test module in every rank of a torchrun job on loopback."""

import importlib
import inspect
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist


def loopback_environment():
    return os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *command, timeout=600):
    """The output of `torchrun <command>`, which must succeed."""
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, *map(str, command)],
        env=loopback_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        finally:
            # Unlike a kill, this lets torchrun end its workers.
            job.terminate()
    assert job.returncode == 0, output
    return output


def launch(function, ranks, *args, backend="gloo", timeout=600):
    """Each rank's `function(*args)`, called once the process group is set up, unless `backend` is None."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save((inspect.getfile(function), function.__name__, args, backend), Path(folder, "job"))
        torchrun(ranks, __file__, folder, timeout=timeout)
        results = (Path(folder, str(rank)) for rank in range(ranks))
        return [torch.load(path, weights_only=False) if path.exists() else None for path in results]


if __name__ == "__main__":
    path, name, args, backend = torch.load(Path(sys.argv[1], "job"), weights_only=False)
    sys.path.append(os.path.dirname(path))
    function = getattr(importlib.import_module(Path(path).stem), name)
    if backend:
        dist.init_process_group(backend)
    torch.save(function(*args), Path(sys.argv[1], os.environ["RANK"]))
    if dist.is_initialized():
        dist.destroy_process_group()

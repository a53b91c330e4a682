"""The measured collectives. nccom-test launches each from the host, on data that is in HBM already."""

import torch

import torch_neuronsim
from torch_neuronsim.compiler.collectives import all_gather, all_reduce


def row(collective, ranks, nbytes, *op):
    def predict(target):
        x = torch.empty(nbytes // 4, device="meta")
        profile = torch_neuronsim.estimate(
            lambda x: collective(x, *op, list(range(ranks)), ranks), (x,), options={"target": target.name}
        )
        return profile.summary()["device_time_s"] + target.launch_ns * 1e-9

    return predict


ROWS = {
    **{f"allreduce-r2-{n}b": row(all_reduce, 2, n, "add") for n in (2**10, 2**20, 2**24, 2**30)},
    "allgather-r32-524288b": row(all_gather, 32, 16384),
    "allreduce-r64-2nodes-1gib": row(all_reduce, 64, 2**30, "add"),
}

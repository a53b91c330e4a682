"""The CPU time and memory that it takes to refuse a kernel that would never end, with its allowance and without."""

import multiprocessing
import os
import resource
import time

import torch

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim import ProgramError, nki


def memsets(x):
    """`range(10**9)` around one `memset`"""
    tile = nl.ndarray((128, 8), nl.float32)
    for n in range(10**9):
        nisa.memset(tile, n)


def one_tile(x):
    """`while True` around a load, an add and a store"""
    while True:
        nl.store(x[0], nl.add(nl.load(x[0]), 1.0))


def every_tile(x):
    """The same for each of 10^9 tiles"""
    for n in range(10**9):
        nl.store(x[n], nl.add(nl.load(x[n]), 1.0))


def refusal(kernel, long_kernels):
    os.environ["NEURONSIM_LONG_KERNELS"] = long_kernels
    before_kib, start_s = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    try:
        nki.jit(kernel)(torch.empty(10**9, 128, 8, device="meta"))
    except ProgramError:
        added_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
        return f"{time.process_time() - start_s:.1f} s, {added_kib >> 10:,} MiB"
    raise AssertionError(f"{kernel.__name__} was not refused")


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for kernel in (memsets, one_tile, every_tile):
            figures = (pool.apply(refusal, (kernel, switch)) for switch in "01")
            print("|", " | ".join([kernel.__doc__, *figures]), "|", flush=True)

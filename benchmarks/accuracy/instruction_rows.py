"""The measured instructions. Each function gives the predicted figure for a target, in seconds or as a share."""

import functools

import torch
from timing import seconds

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.costs import cost
from torch_neuronsim.machine.dtypes import bfloat16, float32
from torch_neuronsim.machine.isa.dma import DmaCopy
from torch_neuronsim.machine.isa.tensor import NcMatmul
from torch_neuronsim.machine.isa.vector import TensorTensor
from torch_neuronsim.machine.memory import Argument, Memory, View, new_tile
from torch_neuronsim.machine.targets import DMA_ENGINES


def interval(kernel, target, *shapes):
    """The time that one more repeat adds to `kernel(repeats, ...)` in a steady state."""
    few, many = (
        seconds(functools.partial(kernel, count), target, torch.float32, *shapes) for count in (100, 300)
    )
    return (many - few) / 200


def _loads(count, x):
    for _ in range(count):
        nl.load(x)


def dma_share(nbytes, target):
    small, large = (size / interval(_loads, target, (128, size // 4)) for size in (nbytes, 32768))
    return small / large


def _dma(shape):
    return DmaCopy(
        new_tile(shape, bfloat16, Memory.SBUF), View(Argument(0, bfloat16), bfloat16, shape, (shape[1], 1))
    )


def dma_busy(shape, target):
    return cost(_dma(shape), target).busy * 1e-12


def first_to_last_byte(target):
    """Descriptors are made for one engine after another, so the engines start over the time of one issue."""
    return target.dma_issue_ns * 1e-9 * (DMA_ENGINES - 1) / DMA_ENGINES + dma_busy((128, 128), target)


def trigger_to_first_byte(target):
    return cost(_dma((128, 128)), target).latency * 1e-12


def duration(instruction, target):
    priced = cost(instruction, target)
    return (priced.busy + priced.latency) * 1e-12


def _matmul(columns):
    operands = (new_tile((128, n), bfloat16, Memory.SBUF) for n in (columns, 128))
    return NcMatmul(new_tile((columns, 128), float32, Memory.PSUM), *operands)


def _chain(count, x, op=nl.copy):
    tile, bias = nl.load(x), nl.load(x)
    for _ in range(count):
        nisa.activation(tile, op, tile, bias, 2.0)


def table_load(target):
    plain, tabled = (
        seconds(functools.partial(_chain, 1, op=op), target, torch.float32, (128, 1))
        for op in (nl.copy, nl.exp)
    )
    return tabled - plain


ROWS = {
    **{f"dma-curve-{n}b": functools.partial(dma_share, n) for n in (128, 256, 512, 1024, 2048, 4096)},
    "dma-trn2-4x4096-one-engine": functools.partial(dma_busy, (4, 4096)),
    "dma-trn2-128x128-transfer": first_to_last_byte,
    "dma-trn2-128x128-trigger-delay": trigger_to_first_byte,
    "dma-trn1-32kib-per-engine": functools.partial(dma_busy, (128, 2048)),
    "vector-add-fp32-64x8192": functools.partial(
        duration, TensorTensor(*(new_tile((64, 8192), float32, Memory.SBUF) for _ in range(3)), "add")
    ),
    "matmul-bf16-k128-m96-n128": functools.partial(duration, _matmul(96)),
    "matmul-bf16-k128-m1-n128": functools.partial(duration, _matmul(1)),
    "scalar-dependent-chain-1elem": lambda target: interval(_chain, target, (128, 1)),
    "scalar-activation-table-load": table_load,
}

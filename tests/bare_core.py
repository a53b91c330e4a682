"""Runs a kernel on the simulator as it is written, with no compiler: no passes, and no byte is used twice."""

import torch

from torch_neuronsim.kernel.user_builder import UserKernelBuilder
from torch_neuronsim.machine.dtypes import FROM_TORCH
from torch_neuronsim.machine.memory import Memory
from torch_neuronsim.machine.program import Body, Buffer, Call, Launch, Origin, Program
from torch_neuronsim.machine.targets import PSUM_BANK_BYTES, TARGETS
from torch_neuronsim.machine.verify import verify
from torch_neuronsim.simulator.execute.core import Core
from torch_neuronsim.simulator.timing.timeline import simulate

CHIPS = {target.name: target for target in TARGETS}
ALIGNMENT = {Memory.SBUF: 64, Memory.PSUM: PSUM_BANK_BYTES}


def assemble(kernel, *tensors, target="trn2"):
    """The checked and verified program of a kernel, whose arguments are dense tensors."""
    builder = UserKernelBuilder("kernel", CHIPS[target])
    views = [builder.argument(FROM_TORCH[x.dtype], x.shape, x.stride()) for x in tensors]
    builder.trace(lambda: kernel(*views))
    builder.finish()
    (block,) = builder.blocks
    tops = dict.fromkeys(ALIGNMENT, 0)
    for tile in sorted(block.lifetimes(), key=lambda tile: not tile.pinned):
        if not tile.pinned:
            tile.address = tops[tile.memory] + -tops[tile.memory] % ALIGNMENT[tile.memory]
        tops[tile.memory] = max(tops[tile.memory], tile.address + tile.partition_bytes)
    verify(block, CHIPS[target])
    buffers = [Buffer(view.dtype, view.size) for view in builder.arguments]
    launch = Launch(Origin("kernel"), tuple((n, 0) for n in range(len(buffers))), Body((Call(block),)))
    return Program(buffers, [launch], frozenset(range(len(tensors))), frozenset())


def run(kernel, *tensors, target="trn2", stochastic_rounding=False):
    """The kernel writes its results to its arguments."""
    program = assemble(kernel, *tensors, target=target)
    noise = torch.Generator().manual_seed(0) if stochastic_rounding else None
    Core(CHIPS[target]).run(program, {n: x.view(-1) for n, x in enumerate(tensors)}, rounding=noise)


def device_ps(kernel, *tensors, target="trn2"):
    return simulate(assemble(kernel, *tensors, target=target), CHIPS[target]).device_ps

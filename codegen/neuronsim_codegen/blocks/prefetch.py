"""Puts the loads that feed the Tensor engine directly, which are mostly of weights, on a queue of their own.

There they run ahead as far as SBUF has room, into the time of the kernels before.
"""

from torch_neuronsim.compiler.context import BlockContext
from torch_neuronsim.machine.isa.dma import DmaCopy
from torch_neuronsim.machine.isa.tensor import NcMatmul
from torch_neuronsim.machine.memory import Memory
from torch_neuronsim.machine.program import Block


def prefetch(block: Block, context: BlockContext) -> None:
    matmuls = (each for each in block.instructions if isinstance(each, NcMatmul))
    multiplied = {operand.buffer for each in matmuls for operand in (each.stationary, each.moving)}
    for each in block.instructions:
        if isinstance(each, DmaCopy) and each.src.memory is Memory.HBM and each.dst.buffer in multiplied:
            each.prefetch = True

"""Puts the loads of streamed operands on a queue of their own.

There they run ahead as far as SBUF has room, into the time of the kernels before.
"""

from torch_neuronsim.compiler.context import BlockContext
from torch_neuronsim.machine.program import Block


def prefetch(block: Block, context: BlockContext) -> None:
    for load in block.streamed():
        load.prefetch = True

"""Reads a resident tile where it lies, in place of a copy of it.

t = tensor_copy(resident[:, a:b]);  y = exp(t[:, c:d])   ->   y = exp(resident[:, a+c:a+d])
"""

from torch_neuronsim.compiler.context import BlockContext
from torch_neuronsim.machine.instruction import Instruction
from torch_neuronsim.machine.isa.vector import TensorCopy
from torch_neuronsim.machine.memory import Tile, View
from torch_neuronsim.machine.program import Block
from torch_neuronsim.simulator.execute.alias import Alias

from .uses import Uses


def forward_copies(block: Block, context: BlockContext) -> None:
    copies = [
        (position, each)
        for position, each in enumerate(block.instructions)
        if isinstance(each, TensorCopy)
        and isinstance(each.src.storage, Tile)
        and each.src.storage.resident
        # A user's tiles may lie in PSUM, or take turns at the same bytes.
        and each.src.storage not in block.carried
    ]
    if not copies:
        return
    uses, dead = Uses(block), set()
    for position, copy in copies:
        same_lanes = copy.src.offset < copy.src.pitch and copy.src.dtype is copy.dst.dtype
        if same_lanes and uses.only_writer(copy.dst) == position and uses.is_settled(copy.src, position):
            readers = [block.instructions[reader] for reader in uses.readers[copy.dst.storage]]
            if _redirect(copy, readers):
                dead.add(position)
    block.instructions[:] = [each for position, each in enumerate(block.instructions) if position not in dead]


def _redirect(copy: TensorCopy, readers: list[Instruction]) -> bool:
    """Point all the readers at the copy's source, or none of them."""
    alias = Alias.of_copy(copy.dst, copy.src)
    changes: list[tuple[Instruction, str, View]] = []
    for reader in readers:
        for role, view in reader.operands():
            if view.storage is copy.dst.storage:
                through = alias and view.dtype is copy.dst.dtype and alias.read(view, copy.src.storage)
                if not through:
                    return False
                through.strides = (through.pitch, *through.strides[1:])
                changes.append((reader, role.name, through))
    for change in changes:
        setattr(*change)
    return True

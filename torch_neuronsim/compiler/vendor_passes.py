"""Runs a vendor's pass, and checks what it leaves, so that a fault is reported as that pass's."""

import copy

from torch.fx import GraphModule

from .._torch import unset_fake_temporarily
from ..errors import PluginError
from ..machine.instruction import Engine, Instruction
from ..machine.memory import Argument, Tile
from ..machine.program import Block
from ..machine.verify import verify
from .context import BlockContext, Context
from .legalize import Legalizer
from .passes import GraphPass, ProgramPass, blamed


def run_vendor_graph_pass(
    each: GraphPass, module: GraphModule, context: Context, legalizer: Legalizer
) -> None:
    with unset_fake_temporarily():
        with blamed(each, "failed"):
            returned = each.run(module, context)
            if isinstance(returned, GraphModule) and returned is not module:
                raise PluginError("it returns a new module; edit the one that it is given, or set its .graph")
        with blamed(each, "broke the graph"):
            legalizer.finish()


def run_vendor_program_pass(each: ProgramPass, block: Block, context: BlockContext, allocated: bool) -> None:
    # A fault that the kernel had already is not this pass's.
    verify(block, context.target, allocated=allocated)
    engines = {instruction: instruction.engine for instruction in block.instructions}
    results = _results(block)
    with blamed(each, "failed"):
        returned = each.run(block, context)
        if isinstance(returned, list) and returned != block.instructions:
            raise PluginError("it returns a new list; assign that to block.instructions")
    with blamed(each, "broke the program"):
        block.instructions = list(block.instructions)
        for instruction in block.instructions:
            if isinstance(instruction, Instruction) and instruction.engine is not engines.get(instruction):
                instruction.engine, instruction.any_engine = Engine(instruction.engine), False
        block.instructions = _each_once(block.instructions)
        if block.instructions != list(engines):
            block.issue_order = None
        verify(block, context.target, allocated=allocated)
        if not results <= _results(block):
            raise PluginError(f"{block.name} no longer writes one of its results")


def _each_once(instructions: list[Instruction]) -> list[Instruction]:
    """Later passes edit instructions in place, so one that is listed twice must become two."""
    first = {id(each): position for position, each in reversed(list(enumerate(instructions)))}
    return [each if first[id(each)] == n else copy.copy(each) for n, each in enumerate(instructions)]


def _results(block: Block) -> set[Tile | Argument]:
    """What the block writes for others to read."""
    written = {view.storage for each in block.instructions for role, view in each.operands() if role.writes}
    return {buffer for buffer in written if not isinstance(buffer, Tile) or buffer.resident}

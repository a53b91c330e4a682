"""The whole compile of one ATen graph: the plugins' passes in order, then kernels, then a plan."""

import copy
from collections.abc import Sequence

from torch.fx import GraphModule

from .._torch import unset_fake_temporarily
from ..errors import PluginError
from ..machine.instruction import Engine, Instruction
from ..machine.memory import Argument, Tile
from ..machine.program import Block
from ..machine.verify import verify
from .assemble import assemble
from .context import BlockContext, Context
from .dump import Dump, History
from .mend import Mender
from .metadata import Metadata
from .passes import GraphPass, ProgramPass
from .plan import Plan


def compile_graph(module: GraphModule, context: Context, dump: Dump) -> Plan:
    toolchain = context.toolchain
    metadata = Metadata(module, context.fake_mode)
    history = History(dump, lambda: module.print_readable(print_output=False, include_stride=True))
    decomposed = False
    for each in toolchain.graph_passes:
        context.current_pass = each.name
        with history.step(each):
            if each.plugin:
                _run_vendors_graph_pass(each, module, context, Mender(module, context, metadata, decomposed))
            else:
                each.run(module, context)
                module.graph.lint()
                metadata.refresh()
        decomposed = decomposed or each.name == "decompose"

    context.current_pass = "codegen"
    plan = assemble(module, context)
    for number, kernel in enumerate(plan.kernels if dump else ()):
        dump.write(f"kernel_{number:03}_{kernel.name}.py", kernel.source)
    if toolchain.vendors:
        toolchain.hook.neuronsim_compiled(graph_module=module, context=context, kernels=plan.kernels)
    return plan


def compile_block(block: Block, passes: Sequence[ProgramPass], context: BlockContext) -> None:
    root = context.options.dump_dir if any(each.plugin for each in passes) else None
    history = History(Dump(root and f"{root}/blocks", block.name), block.listing)
    allocated = False
    for each in passes:
        with history.step(each):
            if each.plugin:
                _run_vendors_program_pass(each, block, context, allocated)
            else:
                each.run(block, context)
        allocated = allocated or each.name == "allocate"
    verify(block, context.target)


def _run_vendors_graph_pass(each: GraphPass, module: GraphModule, context: Context, mender: Mender) -> None:
    with unset_fake_temporarily():
        with each.blamed("failed"):
            returned = each.run(module, context)
            if isinstance(returned, GraphModule) and returned is not module:
                raise PluginError("it returns a new module; edit the one that it is given, or set its .graph")
        with each.blamed("broke the graph"):
            mender.finish()


def _run_vendors_program_pass(
    each: ProgramPass, block: Block, context: BlockContext, allocated: bool
) -> None:
    # A fault that the kernel had already is not this pass's.
    verify(block, context.target, allocated=allocated)
    engines = {instruction: instruction.engine for instruction in block.instructions}
    results = _results(block)
    with each.blamed("failed"):
        returned = each.run(block, context)
        if isinstance(returned, list) and returned != block.instructions:
            raise PluginError("it returns a new list; assign that to block.instructions")
    with each.blamed("broke the program"):
        block.instructions = list(block.instructions)
        for instruction in block.instructions:
            if isinstance(instruction, Instruction) and instruction.engine is not engines.get(instruction):
                instruction.engine, instruction.any_engine = Engine(instruction.engine), False
        # Later passes edit instructions in place, so one that is listed twice must become two.
        first = {id(item): position for position, item in reversed(list(enumerate(block.instructions)))}
        block.instructions = [
            x if first[id(x)] == n else copy.copy(x) for n, x in enumerate(block.instructions)
        ]
        if block.instructions != list(engines):
            block.issue_order = None
        verify(block, context.target, allocated=allocated)
        if not results <= _results(block):
            raise PluginError(f"{block.name} no longer writes one of its results")


def _results(block: Block) -> set[Tile | Argument]:
    """What the block writes for others to read."""
    written = {view.buffer for each in block.instructions for role, view in each.operands() if role.writes}
    return {buffer for buffer in written if not isinstance(buffer, Tile) or buffer.resident}

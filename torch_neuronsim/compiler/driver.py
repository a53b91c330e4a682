"""The whole compile of one ATen graph: the plugins' passes in order, then kernels, then a plan."""

from collections.abc import Sequence

from torch.fx import GraphModule

from ..machine.program import Block
from ..machine.verify import verify
from .assemble import assemble
from .context import BlockContext, Context
from .dump import Dump, History
from .edited_kernels import apply_edits, stamped
from .legalize import Legalizer
from .metadata import Metadata
from .passes import ProgramPass
from .plan import Plan
from .vendor_passes import run_vendor_graph_pass, run_vendor_program_pass


def compile_graph(module: GraphModule, context: Context, dump: Dump) -> Plan:
    toolchain, plan = context.toolchain, lower_graph(module, context, dump)
    for number, kernel in enumerate(plan.kernels if dump else ()):
        dump.write(f"kernel_{number:03}_{kernel.name}.py", stamped(kernel))
    if toolchain.options.kernels:
        apply_edits(plan, toolchain.options.kernels)
    if toolchain.vendors:
        toolchain.hook.neuronsim_compiled(graph_module=module, context=context, kernels=plan.kernels)
    return plan


def lower_graph(module: GraphModule, context: Context, dump: Dump) -> Plan:
    """The part of a compile that each subgraph goes through too."""
    toolchain = context.toolchain
    metadata = Metadata(module, context.fake_mode)
    history = History(dump, lambda: module.print_readable(print_output=False, include_stride=True))
    decomposed = False
    for each in toolchain.graph_passes:
        context.current_pass = each.name
        with history.step(each):
            if each.plugin:
                run_vendor_graph_pass(each, module, context, Legalizer(module, context, metadata, decomposed))
            else:
                each.run(module, context)
                module.graph.lint()
                metadata.refresh()
        decomposed = decomposed or each.name == "decompose"

    context.current_pass = "codegen"
    return assemble(module, context)


def compile_block(block: Block, passes: Sequence[ProgramPass], context: BlockContext) -> None:
    root = context.options.dump_dir if any(each.plugin for each in passes) else None
    history = History(Dump(root and f"{root}/blocks", block.name), block.listing)
    allocated = False
    for each in passes:
        with history.step(each):
            if each.plugin:
                run_vendor_program_pass(each, block, context, allocated)
            else:
                each.run(block, context)
        allocated = allocated or each.name == "allocate"
    verify(block, context.target)

"""The whole compile of one ATen graph: the plugins' passes in order, then kernels, then a plan."""

from collections.abc import Sequence

from torch.fx import GraphModule

from ..machine.program import Block
from ..machine.verify import verify
from .assemble import assemble
from .context import BlockContext, Context
from .dump import Dump
from .metadata import Metadata
from .passes import ProgramPass
from .plan import Plan


def compile_graph(module: GraphModule, context: Context, dump: Dump) -> Plan:
    metadata = Metadata(module, context.fake_mode)
    _dump_graph(dump, "00_input", module)
    for number, each in enumerate(context.toolchain.graph_passes, 1):
        context.current_pass = each.name
        each.run(module, context)
        module.graph.lint()
        metadata.refresh()
        _dump_graph(dump, f"{number:02}_{each.name}", module)

    context.current_pass = "codegen"
    plan = assemble(module, context)
    for number, kernel in enumerate(plan.kernels if dump else ()):
        dump.write(f"kernel_{number:03}_{kernel.name}.py", kernel.source)
    return plan


def compile_block(block: Block, passes: Sequence[ProgramPass], context: BlockContext) -> None:
    for each in passes:
        each.run(block, context)
    verify(block, context.target)


def _dump_graph(dump: Dump, name: str, module: GraphModule) -> None:
    if dump:
        dump.write(f"{name}.txt", module.print_readable(print_output=False, include_stride=True))

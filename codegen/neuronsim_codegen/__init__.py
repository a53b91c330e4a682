"""The built-in code generator. It enters the compiler through the hooks that a vendor's would."""

from torch_neuronsim import ProgramPass, hookimpl
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.lowering import Lowering
from torch_neuronsim.compiler.plan import Group, KernelCall

from .blocks.allocate import allocate
from .blocks.balance import balance
from .blocks.broadcast import broadcast_on_tensor
from .blocks.combine import combine
from .blocks.forward_copies import forward_copies
from .blocks.merge_loads import merge_loads
from .blocks.prefetch import prefetch
from .blocks.schedule import schedule
from .emit import emit_kernel
from .lowerings import LOWERINGS
from .lowerings.products import product_lowering

__all__ = ["product_lowering"]


@hookimpl
def neuronsim_lowerings() -> list[Lowering]:
    return LOWERINGS


@hookimpl(trylast=True)
def neuronsim_generate_kernel(group: Group, context: Context) -> KernelCall:
    return emit_kernel(group, context)


@hookimpl
def neuronsim_program_passes() -> list[ProgramPass]:
    return [
        ProgramPass("forward_copies", forward_copies),
        ProgramPass("merge_loads", merge_loads, after=("forward_copies",)),
        ProgramPass("combine", combine, after=("merge_loads",)),
        ProgramPass("broadcast", broadcast_on_tensor, after=("combine",)),
        ProgramPass("balance", balance, after=("broadcast",)),
        ProgramPass("prefetch", prefetch, after=("balance",)),
        ProgramPass("allocate", allocate, after=("prefetch",)),
        ProgramPass("schedule", schedule, after=("allocate",)),
    ]

"""Binding: runs a kernel's Python at concrete sizes, which gives verified blocks of instructions."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..compiler.context import BlockContext
from ..compiler.pipeline import compile_block
from ..compiler.plan import Kernel, Region
from ..compiler.sizes import Bindings
from ..machine import patterns
from ..machine.builder import Builder
from ..machine.dtypes import DType
from ..machine.program import Block, Buffer, Call, Launch, Origin, Program
from ..plugins import Toolchain
from .recent import Recent

# A tensor as a kernel sees it: its dtype, shape and strides.
Parameter = tuple[DType, tuple[int, ...], tuple[int, ...]]

_KERNELS_HELD_INSTRUCTIONS = 250_000


class BoundKernel(NamedTuple):
    """Blocks with the shift of each argument's base. Scratch buffers follow the kernel's own arguments."""

    calls: list[tuple[Block, dict[int, int]]]
    scratch: list[Buffer]

    def launch(self, origin: Origin, bases: Sequence[tuple[int, int]], buffers: list[Buffer]) -> Launch:
        """A launch on the given (buffer, offset) pairs. Its scratch is added to `buffers`."""
        bases = (*bases, *((len(buffers) + n, 0) for n in range(len(self.scratch))))
        buffers += self.scratch
        calls = (
            Call(
                block,
                tuple((b, at + shifts.get(n, 0)) for n, (b, at) in enumerate(bases)) if shifts else bases,
            )
            for block, shifts in self.calls
        )
        return Launch(origin, tuple(calls))


_kernels: Recent[Hashable, BoundKernel] = Recent(
    _KERNELS_HELD_INSTRUCTIONS, lambda bound: sum(len(block.instructions) for block in dict(bound.calls))
)


def finish(builder: Builder, toolchain: Toolchain) -> BoundKernel:
    """Take a traced kernel through the program passes and the verifier."""
    context = BlockContext(toolchain.options, toolchain.target, toolchain.target.sbuf_partition_bytes)
    for block in dict(builder.calls):
        compile_block(block, toolchain.program_passes, context)
    return BoundKernel(builder.calls, builder.scratch)


@functools.lru_cache(maxsize=1024)
def _function(kernel: Kernel) -> Callable[..., Any]:
    filename = f"<kernel {kernel.name} {hashlib.sha256(kernel.source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(kernel.source), None, kernel.source.splitlines(True), filename)
    names = dict(kernel.bound_names)
    exec(compile(kernel.source, filename, "exec"), names)
    return names[kernel.name].__wrapped__


def _bind_kernel(
    kernel: Kernel,
    distinct: tuple[Parameter, ...],
    which: tuple[int, ...],
    symbols: tuple[int, ...],
    toolchain: Toolchain,
) -> BoundKernel:
    def trace() -> BoundKernel:
        builder = Builder(kernel.name, toolchain.target)
        views = [builder.argument(*parameter) for parameter in distinct]
        with builder.active():
            _function(kernel)(*(views[index] for index in which), *symbols)
        return finish(builder, toolchain)

    return _kernels.get((kernel, distinct, which, symbols, toolchain.target, toolchain.program_passes), trace)


def bind_region(region: Region, sizes: Bindings, toolchain: Toolchain) -> Program:
    buffers = [
        Buffer(spec.stored_as, patterns.span(sizes.all(spec.layout.shape), sizes.all(spec.layout.strides)))
        for spec in region.tensors
    ]
    launches = []
    for spec in region.launches:
        # Tensors that are one and the same, as in a write in place, become one argument.
        arguments: dict[tuple[tuple[int, int], Parameter], int] = {}
        which = []
        for buffer, (shape, strides, offset) in spec.tensors:
            parameter = (buffers[buffer].dtype, sizes.all(shape), sizes.all(strides))
            which.append(arguments.setdefault(((buffer, sizes[offset]), parameter), len(arguments)))
        distinct = tuple(parameter for _, parameter in arguments)
        bound = _bind_kernel(spec.kernel, distinct, tuple(which), sizes.all(spec.symbols), toolchain)
        if bound.calls:
            launches.append(bound.launch(spec.origin, [base for base, _ in arguments], buffers))
    return Program(buffers, launches, frozenset(region.inputs), frozenset(region.outputs))

"""Binding: runs a kernel's Python at concrete sizes, which gives verified blocks of instructions."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import linecache
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..kernel import limits
from ..kernel.builder import Builder, TracedCall
from ..kernel.checker import check
from ..kernel.user_builder import UserKernelBuilder
from ..lru import LRUCache
from ..machine import patterns
from ..machine.dtypes import DType
from ..machine.errors import warn
from ..machine.program import Block, Buffer, Call, Launch, Origin, Program
from ..machine.targets import Target
from .context import BlockContext
from .driver import compile_block
from .plan import Kernel, Region
from .sbuf_promotion import SbufPlacement, VirtualBlock, promote_to_sbuf
from .sizes import Bindings
from .toolchain import Toolchain

# A tensor as a kernel sees it: its dtype, shape and strides.
Parameter = tuple[DType, tuple[int, ...], tuple[int, ...]]

_CACHED_INSTRUCTIONS = 20_000


class KernelTrace(NamedTuple):
    """A kernel's virtual blocks and the calls to them. Scratch buffers follow its own arguments."""

    calls: list[TracedCall]
    virtual_blocks: dict[Block, VirtualBlock]
    scratch: list[Buffer]

    @classmethod
    def of(cls, builder: Builder) -> KernelTrace:
        return cls(
            builder.calls, {call.block: VirtualBlock(call.block) for call in builder.calls}, builder.scratch
        )

    def launch(self, origin: Origin, bases: Sequence[tuple[int, int]], buffers: list[Buffer]) -> Launch:
        """A launch on the given (buffer, offset) pairs. Its scratch is added to `buffers`."""
        bases = (*bases, *((len(buffers) + n, 0) for n in range(len(self.scratch))))
        buffers += self.scratch
        calls = (
            Call(
                block,
                tuple((b, at + shifts.get(n, 0)) for n, (b, at) in enumerate(bases)) if shifts else bases,
                core,
            )
            for block, shifts, core in self.calls
        )
        return Launch(origin, tuple(calls))


_traces: LRUCache[Hashable, KernelTrace] = LRUCache(
    _CACHED_INSTRUCTIONS, lambda trace: sum(len(block.instructions) for block in trace.virtual_blocks)
)
# A block lasts as long as some program that calls it.
_blocks: weakref.WeakValueDictionary[Hashable, Block] = weakref.WeakValueDictionary()


def _function(kernel: Kernel) -> Callable[..., Any]:
    filename = (
        kernel.path or f"<kernel {kernel.name} {hashlib.sha256(kernel.source.encode()).hexdigest()[:8]}>"
    )
    linecache.cache[filename] = (len(kernel.source), None, kernel.source.splitlines(True), filename)
    names = dict(kernel.bound_names)
    exec(compile(kernel.source, filename, "exec"), names)
    return inspect.unwrap(names[kernel.name])


def _trace(
    kernel: Kernel,
    distinct: tuple[Parameter, ...],
    which: tuple[int, ...],
    symbols: tuple[int, ...],
    target: Target,
    is_checked: bool,
) -> KernelTrace:
    builder = (UserKernelBuilder if kernel.path else Builder)(kernel.name, target)
    views = [builder.argument(*parameter) for parameter in distinct]
    builder.trace(functools.partial(_function(kernel), *(views[index] for index in which), *symbols))
    for finding in check(builder) if is_checked or kernel.path else ():
        warn(*finding)
    return KernelTrace.of(builder)


def bind_region(region: Region, sizes: Bindings, toolchain: Toolchain) -> Program:
    buffers = [
        Buffer(spec.stored_as, patterns.span(sizes.all(spec.layout.shape), sizes.all(spec.layout.strides)))
        for spec in region.tensors
    ]
    if any(buffer.size > limits.MAX_ELEMENTS for buffer in buffers):
        raise limits.too_large("a tensor of the model", limits.MAX_ELEMENTS, "elements")
    launches: list[Launch] = []
    written = calls = 0
    virtual_blocks: dict[Block, VirtualBlock] = {}
    # A program's own traces are held until it is bound, however few the cache keeps.
    traced = functools.cache(lambda *key: _traces.get((*key, toolchain.tracing_key), lambda: _trace(*key)))
    settings = toolchain.target, toolchain.options.check_kernels
    for spec in region.launches:
        # Tensors that are one and the same, as in a write in place, become one argument.
        arguments: dict[tuple[tuple[int, int], Parameter], int] = {}
        which = []
        for buffer, (shape, strides, offset) in spec.tensors:
            parameter = (buffers[buffer].dtype, sizes.all(shape), sizes.all(strides))
            which.append(arguments.setdefault(((buffer, sizes[offset]), parameter), len(arguments)))
        distinct = tuple(parameter for _, parameter in arguments)
        try:
            trace = traced(spec.kernel, distinct, tuple(which), sizes.all(spec.symbols), *settings)
        except limits.LimitError as error:
            raise limits.LimitError(f"{error} (at {spec.origin.line or spec.origin.module})") from None
        if trace.calls:
            launches.append(trace.launch(spec.origin, [base for base, _ in arguments], buffers))
            written += sum(
                len(block.instructions) for block in trace.virtual_blocks if block not in virtual_blocks
            )
            calls += len(trace.calls)
            virtual_blocks |= trace.virtual_blocks
        if written > limits.MAX_INSTRUCTIONS:
            raise limits.too_large(_so_far(spec.origin), limits.MAX_INSTRUCTIONS, "instructions as written")
        if calls > limits.MAX_CALLS:
            raise limits.too_large(_so_far(spec.origin), limits.MAX_CALLS, "calls of blocks")
    return compile_program(
        Program(buffers, launches, frozenset(region.inputs), frozenset(region.outputs)),
        virtual_blocks,
        toolchain,
    )


def _so_far(origin: Origin) -> str:
    return f"the program, as far as {origin.line or origin.kernel},"


def compile_program(
    program: Program, virtual_blocks: Mapping[Block, VirtualBlock], toolchain: Toolchain
) -> Program:
    """Promote buffers to SBUF, and take each virtual block through the program passes and the verifier."""
    target = toolchain.target
    placements, sbuf_limits = promote_to_sbuf(program, virtual_blocks, target)

    def compiled(
        virtual: VirtualBlock, promoted: dict[int, tuple[SbufPlacement, int]], limit: int | None, parity: int
    ) -> Block:
        key = (virtual, tuple(promoted.items()), limit, parity, toolchain.binding_key)
        if (block := _blocks.get(key)) is None:
            block = virtual.instantiate(promoted, limit, parity)
            compile_block(block, toolchain.program_passes, BlockContext(toolchain.options, target))
            _blocks[key] = block
        return block

    launches, parities = [], itertools.cycle((0, 1))
    for (origin, calls), limit in zip(program.launches, sbuf_limits, strict=True):
        finished = []
        for block, bases, core in calls:
            virtual, named = virtual_blocks[block], enumerate(bases) if limit else ()
            promoted = {
                n: (placements[buffer], base)
                for n, (buffer, base) in named
                if buffer in placements and virtual.accesses[n]
            }
            # A second variant of a block is worth its making only where kernels are small enough to overlap.
            parity = next(parities) if limit and virtual.streamed - promoted.keys() else 0
            finished.append(Call(compiled(virtual, promoted, limit, parity), bases, core))
        launches.append(Launch(origin, tuple(finished)))
    buffers = [
        buffer._replace(size=0) if n in placements else buffer for n, buffer in enumerate(program.buffers)
    ]
    return Program(buffers, launches, program.inputs, program.outputs)

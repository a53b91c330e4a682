"""Binding: runs a kernel's Python at concrete sizes, which gives verified blocks of instructions."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import linecache
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..kernel import limits
from ..kernel.builder import Builder
from ..kernel.checker import check
from ..kernel.user_builder import UserKernelBuilder
from ..lru import LRUCache
from ..machine import patterns
from ..machine.control import Affine, If, Index, Loop, Read, mapped, parts, verify_control
from ..machine.dtypes import DType
from ..machine.errors import warn
from ..machine.program import Block, Body, Buffer, Call, Launch, Origin, Program, ProgramStep, calls_in
from ..machine.targets import Target
from .context import BlockContext
from .driver import compile_block
from .plan import Kernel, LaunchSpec, Region
from .rolling import rolled
from .sbuf_promotion import SbufPlacement, VirtualBlock, promote_to_sbuf
from .sizes import Bindings
from .toolchain import Toolchain

# A tensor as a kernel sees it: its dtype, shape and strides.
Parameter = tuple[DType, tuple[int, ...], tuple[int, ...]]

_CACHED_INSTRUCTIONS = 20_000


class KernelTrace(NamedTuple):
    """A kernel's virtual blocks and the calls to them. Scratch buffers follow its own arguments."""

    body: Body
    virtual_blocks: dict[Block, VirtualBlock]
    scratch: list[Buffer]

    @classmethod
    def of(cls, builder: Builder) -> KernelTrace:
        verify_control(builder.steps, lambda call: list(call.shifts.values()), builder.name)
        body = Body(tuple(builder.steps))
        return cls(body, {block: VirtualBlock(block) for block in body.blocks}, builder.scratch)

    def launch(self, origin: Origin, bases: Sequence[tuple[int, Index]], buffers: list[Buffer]) -> Launch:
        """A launch on the given (buffer, offset) pairs. Its scratch is added to `buffers`."""
        bases = (*bases, *((len(buffers) + n, 0) for n in range(len(self.scratch))))
        buffers += self.scratch
        return Launch(origin, bases, self.body)


_traces: LRUCache[Hashable, KernelTrace] = LRUCache(
    _CACHED_INSTRUCTIONS, lambda trace: sum(len(block.instructions) for block in trace.virtual_blocks)
)
# A block or a body lasts as long as some program that calls it.
_bodies: weakref.WeakValueDictionary[Hashable, Body] = weakref.WeakValueDictionary()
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
    findings = (
        builder.finish() if isinstance(builder, UserKernelBuilder) else check(builder) if is_checked else ()
    )
    for finding in findings:
        warn(*finding)
    return KernelTrace.of(builder)


def bind_region(region: Region, sizes: Bindings, toolchain: Toolchain) -> Program:
    binder = _Binder(region, sizes, toolchain)
    body = tuple(binder.bound(region.body))
    program = Program(binder.buffers, body, frozenset(region.inputs), frozenset(region.outputs))
    return compile_program(program, binder.virtual_blocks, toolchain)


class _Binder:
    def __init__(self, region: Region, sizes: Bindings, toolchain: Toolchain) -> None:
        self._sizes = sizes.extended({symbol.name: Affine.of(n) for symbol, n in region.registers.items()})
        self.buffers = [
            Buffer(
                spec.stored_as, patterns.span(sizes.all(spec.layout.shape), sizes.all(spec.layout.strides))
            )
            for spec in region.tensors
        ]
        if any(buffer.size > limits.MAX_ELEMENTS for buffer in self.buffers):
            raise limits.too_large("a tensor of the model", limits.MAX_ELEMENTS, "elements")
        self.virtual_blocks: dict[Block, VirtualBlock] = {}
        self._written = self._calls = 0
        # A program's own traces are held until it is bound, however few the cache keeps.
        self._traced = functools.cache(
            lambda *key: _traces.get((*key, toolchain.tracing_key), lambda: _trace(*key))
        )
        self._settings = toolchain.target, toolchain.options.check_kernels

    def bound(self, steps: Sequence[Any]) -> Iterator[ProgramStep]:
        """A branch that the sizes decide leaves only its side, and a loop of no turns nothing."""
        sizes = self._sizes
        for step in steps:
            if isinstance(step, LaunchSpec):
                yield from self._launch(step)
            elif isinstance(step, Read):
                yield step._replace(offset=sizes[step.offset])
            elif isinstance(step, If) and not step.assumption:
                yield from self.bound(step.then if sizes[step.condition] else step.otherwise)
            elif (decider := sizes[step.decider]) != 0:
                assumption = step.assumption and step.assumption.at(sizes.all(step.assumption.values))
                bodies = [tuple(self.bound(part)) for part in parts(step)]
                leading = (step.counter, decider) if isinstance(step, Loop) else (decider,)
                yield type(step)(*leading, *bodies, assumption)

    def _launch(self, spec: LaunchSpec) -> Iterator[Launch]:
        """None for a kernel that has no work."""
        sizes = self._sizes
        # Tensors that are one and the same, as in a write in place, become one argument.
        arguments: dict[tuple[tuple[int, Index], Parameter], int] = {}
        which = []
        for buffer, (shape, strides, offset) in spec.tensors:
            parameter = (self.buffers[buffer].dtype, sizes.all(shape), sizes.all(strides))
            which.append(arguments.setdefault(((buffer, sizes[offset]), parameter), len(arguments)))
        distinct = tuple(parameter for _, parameter in arguments)
        try:
            trace = self._traced(
                spec.kernel, distinct, tuple(which), sizes.all(spec.symbols), *self._settings
            )
        except limits.LimitError as error:
            raise limits.LimitError(f"{error} (at {spec.origin.line or spec.origin.module})") from None
        if not trace.virtual_blocks:
            return
        if trace.body.blocks[0] not in self.virtual_blocks:
            self._written += sum(len(block.instructions) for block in trace.virtual_blocks)
            self._calls += sum(1 for _ in calls_in(trace.body.steps))
            self.virtual_blocks |= trace.virtual_blocks
        if self._written > limits.MAX_INSTRUCTIONS:
            raise limits.too_large(_so_far(spec.origin), limits.MAX_INSTRUCTIONS, "instructions as written")
        if self._calls > limits.MAX_CALLS:
            raise limits.too_large(_so_far(spec.origin), limits.MAX_CALLS, "calls of blocks")
        yield trace.launch(spec.origin, [base for base, _ in arguments], self.buffers)


def _so_far(origin: Origin) -> str:
    return f"the program, as far as {origin.line or origin.kernel},"


def compile_program(
    program: Program, virtual_blocks: Mapping[Block, VirtualBlock], toolchain: Toolchain
) -> Program:
    """Promote buffers to SBUF, and take each virtual block through the program passes and the verifier."""
    target = toolchain.target
    placements, sbuf_limits = promote_to_sbuf(program, virtual_blocks, target)
    parity = 0

    def compiled(
        virtual: VirtualBlock, promoted: dict[int, tuple[SbufPlacement, Any]], limit: int | None, parity: int
    ) -> Block:
        key = (virtual, tuple(promoted.items()), limit, parity, toolchain.binding_key)
        if (block := _blocks.get(key)) is None:
            block = virtual.instantiate(promoted, limit, parity)
            compile_block(block, toolchain.program_passes, BlockContext(toolchain.options, target))
            _blocks[key] = block
        return block

    def compiled_launch(launch: Launch | Read) -> Launch | Read:
        nonlocal parity
        if isinstance(launch, Read):
            return launch
        limit = sbuf_limits[program.launch_numbers[id(launch)]]
        named = enumerate(launch.bases) if limit else ()
        promoted = {n: (placements[buffer], base) for n, (buffer, base) in named if buffer in placements}
        # A second variant of a block is worth its making only where kernels are small enough to overlap.
        streams = {
            block: limit and virtual_blocks[block].streamed - promoted.keys() for block in launch.body.blocks
        }
        parities = itertools.cycle((parity, 1 - parity))

        def compiled_call(call: Call | Read) -> Call | Read:
            if isinstance(call, Read):
                return call
            virtual = virtual_blocks[call.block]
            used = {
                n: (at, base + call.shifts.get(n, 0))
                for n, (at, base) in promoted.items()
                if virtual.accesses[n]
            }
            return call._replace(
                block=compiled(virtual, used, limit, next(parities) if streams[call.block] else 0)
            )

        key = launch.body, tuple(promoted.items()), limit, bool(limit) and parity, toolchain.binding_key
        if (body := _bodies.get(key)) is None:
            body = _bodies[key] = Body(rolled(mapped(launch.body.steps, compiled_call)))
        parity ^= sum(bool(streams[call.block]) for call in calls_in(launch.body.steps)) % 2 if limit else 0
        return launch._replace(body=body)

    verify_control(program.body, lambda launch: [offset for _, offset in launch.bases], "the program")
    steps = mapped(program.body, compiled_launch)
    buffers = [
        buffer._replace(size=0) if n in placements else buffer for n, buffer in enumerate(program.buffers)
    ]
    return Program(buffers, steps, program.inputs, program.outputs)

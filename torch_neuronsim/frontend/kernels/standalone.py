"""Runs a kernel by itself, as a program of one launch."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...compiler.binding import KernelTrace, compile_program
from ...compiler.toolchain import Toolchain
from ...extensions.toolchain import load_toolchain
from ...garbage import collected_seldom
from ...kernel.checker import Finding
from ...lru import LRUCache
from ...machine import dtypes, patterns
from ...machine.control import Fork, walk
from ...machine.errors import ProgramError, warn
from ...machine.memory import Argument, View
from ...machine.program import Buffer, Origin, Program
from ...machine.targets import Target
from ...options import Options
from ...runtime import device, events
from .arguments import TO_TORCH, Parameter, dtype_of, flatten, from_array, to_array, unflatten
from .tracing import Traced, name_of, trace

_HELD_INSTRUCTIONS = 100_000


class _Compiled(NamedTuple):
    program: Program
    findings: list[Finding]
    written: set[int]


# By what a trace holds, and not by the function and its arguments: a kernel may read any global.
_compiled: LRUCache[Hashable, _Compiled] = LRUCache(
    _HELD_INSTRUCTIONS, lambda each: sum(len(block.instructions) for block in each.program.blocks())
)


class _Given(NamedTuple):
    """A tensor or an array of the caller's, and the memory that the kernel gets for it."""

    original: torch.Tensor | np.ndarray
    memory: torch.Tensor
    parameter: Parameter

    @property
    def is_writable(self) -> bool:
        if isinstance(self.original, np.ndarray):
            return self.original.flags.writeable
        dims = zip(self.original.shape, self.original.stride(), strict=True)
        return not self.original.numel() or not any(size > 1 and not stride for size, stride in dims)

    def write_back(self) -> None:
        """The memory is a copy wherever the kernel could not have the original as it lies."""
        if isinstance(self.original, np.ndarray):
            self.original[...] = to_array(self.memory, self.parameter.dtype)
        else:
            self.original.detach().copy_(self.memory)


@collected_seldom()
def run(
    fn: Callable[..., Any],
    grid: tuple[int, ...],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    options: Options,
    *,
    strided: bool = False,
    prefers_arrays: bool = False,
) -> Any:
    """The results are of the kind that the arguments are. With meta tensors the kernel is only timed."""
    structure = flatten(arguments, leaves := list[Any]())
    tensors = {id(x): x for x in leaves if isinstance(x, torch.Tensor | np.ndarray)}
    toolchain = load_toolchain(options)
    given = {key: _given(x, name_of(fn), strided, toolchain.target) for key, x in tensors.items()}
    leaves = [given[id(x)].parameter if id(x) in given else x for x in leaves]
    traced = trace(fn, grid, structure, leaves, toolchain.target)
    # A neighbour with no work would halve every share of a peak.
    if options.logical_nc_config is None and not any(
        isinstance(x, Fork) and x.branches[1:] for x in walk(traced.builder.steps)
    ):
        toolchain = load_toolchain(replace(options, logical_nc_config=1))
    text = traced.text(hbm=repr(traced.builder.arguments), results=repr(traced.results))
    key = (hashlib.sha256(text.encode()).digest(), len(given), toolchain.binding_key)
    program, findings, written = _compiled.get(key, lambda: _compile(traced, toolchain))
    for finding in findings:
        warn(*finding)
    updated = {n: each for n, each in enumerate(given.values()) if n in written}
    for n, each in updated.items():
        if not each.is_writable:
            raise ProgramError(
                f"{name_of(fn)} writes to {traced.builder.arguments[n].name or 'an argument'}, which is "
                "read-only or broadcast; pass a copy"
            )

    dry = any(each.memory.is_meta for each in given.values())
    hbm = {
        n: x.memory if dry else device.as_hbm(x.memory, program.buffers[n])
        for n, x in enumerate(given.values())
    }
    for n in program.outputs:
        dtype, size = program.buffers[n]
        hbm[n] = torch.zeros(size, dtype=dtype.storage, device="meta" if dry else "cpu")
    decisions = None
    if not dry:
        rounding = device.rounding_noise(toolchain.options)
        decisions = device.core_for(toolchain.target).run(program, hbm, rounding=rounding)
        for each in updated.values():
            each.write_back()
    events.emit(events.ProgramRun(program, toolchain.target, decisions=decisions))

    kinds = {isinstance(x, np.ndarray) for x in tensors.values()}
    as_arrays = False not in kinds and (prefers_arrays or bool(kinds))
    memories = {n: x.memory for n, x in enumerate(given.values())} | {n: hbm[n] for n in program.outputs}
    results = [_result(x, memories, as_arrays) if isinstance(x, View) else x for x in traced.leaves]
    return unflatten(traced.structure, results)


def _given(x: torch.Tensor | np.ndarray, kernel: str, strided: bool, target: Target) -> _Given:
    dtype = dtype_of(x.dtype, kernel, target)
    tensor = from_array(x, dtype) if isinstance(x, np.ndarray) else x.detach()
    if tensor.device.type not in ("cpu", "meta") or tensor.layout != torch.strided:
        raise ProgramError(
            f"{kernel} was given a {tensor.layout} tensor on {tensor.device}; make it dense, on the CPU"
        )
    if x.dtype is torch.float8_e4m3fn and dtype is dtypes.float8_e4m3 and not tensor.is_meta:
        _require_within_e4m3(tensor, kernel, target)
    if strided:
        return _Given(x, tensor, Parameter(dtype, tuple(tensor.shape), tensor.stride()))
    parameter = Parameter(dtype, tuple(tensor.shape), patterns.dense_strides(tensor.shape))
    return _Given(x, tensor.resolve_neg().contiguous(), parameter)


def _require_within_e4m3(tensor: torch.Tensor, kernel: str, target: Target) -> None:
    if (tensor.float().abs() > dtypes.float8_e4m3.largest).any():
        raise ProgramError(
            f"{kernel} was given float8_e4m3fn values past 240, which {target.name} reads as Inf or NaN; scale "
            "them to 240, or pass target='trn3'"
        )


def _compile(traced: Traced, toolchain: Toolchain) -> _Compiled:
    builder = traced.builder
    findings = builder.finish(traced.results)
    given = builder.given
    buffers = [Buffer(view.dtype, patterns.span(view.shape, view.strides)) for view in given]
    inputs, drafted = frozenset(range(len(given))), KernelTrace.of(builder)
    launch = drafted.launch(Origin(builder.name), [(n, 0) for n in range(len(given))], buffers)
    outputs = frozenset(map(position, traced.results)) - inputs
    program = compile_program(Program(buffers, [launch], inputs, outputs), drafted.virtual_blocks, toolchain)
    return _Compiled(program, findings, traced.written())


def position(view: View) -> int:
    assert isinstance(view.storage, Argument)
    return view.storage.position


def _result(view: View, memories: dict[int, torch.Tensor], as_array: bool) -> torch.Tensor | np.ndarray:
    memory = memories[position(view)]
    if memory.itemsize != view.dtype.itemsize:
        memory = memory.view(-1)
    memory = memory.view(TO_TORCH[view.dtype])
    tensor = memory.as_strided(view.shape, view.strides, memory.storage_offset() + view.offset)
    return to_array(tensor, view.dtype) if as_array else tensor

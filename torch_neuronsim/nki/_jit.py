"""Runs a kernel by itself, on torch tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import tree_leaves, tree_map_only
from ..compiler.plan import Role
from ..machine import patterns
from ..machine.builder import Builder, is_building
from ..machine.dtypes import FROM_TORCH
from ..machine.errors import ProgramError
from ..machine.memory import Argument, View
from ..machine.program import Buffer, Origin, Program
from ..options import Options
from ..plugins import Toolchain
from ..runtime import device, events
from ..runtime.binding import Trace, finish


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Make a kernel of a function. Keywords are the backend's options, such as `target`.

    Called with torch tensors, the kernel runs on the simulated core, and may write to them. With meta
    tensors it is only timed. Called from another kernel, it is inlined.
    """
    if fn is None:
        return functools.partial(jit, **options)

    @functools.wraps(fn)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if is_building():
            return fn(*args, **kwargs)
        return _run(fn, args, kwargs, Toolchain.of(Options.parse(options)))

    return kernel


def _run(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], toolchain: Toolchain) -> Any:
    builder = Builder(fn.__name__, toolchain.target)
    tensors = list({id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}.values())
    for tensor in tensors:
        if tensor.dtype not in FROM_TORCH:
            raise ProgramError(
                f"{fn.__name__} was given a {tensor.dtype} tensor, which the chip lacks; cast it"
            )
    views = {id(x): builder.argument(FROM_TORCH[x.dtype], x.shape, x.stride()) for x in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: views[id(x)], (args, kwargs))
    with builder.active():
        returned = fn(*args, **kwargs)

    buffers = [Buffer(view.dtype, patterns.span(view.shape, view.strides)) for view in views.values()]
    dry = any(tensor.is_meta for tensor in tensors)
    hbm = {n: tensor if dry else device.as_hbm(tensor, buffers[n]) for n, tensor in enumerate(tensors)}
    inputs = frozenset(hbm)
    trace = Trace.of(builder)
    launch = trace.launch(Origin(fn.__name__), [(n, 0) for n in hbm], buffers)

    def result(view: View) -> torch.Tensor:
        if not isinstance(view.buffer, Argument):
            raise ProgramError(f"{fn.__name__} returns a tile in {view.memory}; store it to HBM first")
        dtype, size = buffers[view.buffer.position]
        if view.buffer.position not in hbm:
            hbm[view.buffer.position] = torch.empty(
                size, dtype=dtype.storage, device="meta" if dry else "cpu"
            )
        flat = hbm[view.buffer.position]
        return flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)

    results = tree_map_only(View, result, returned)
    program = finish(Program(buffers, [launch], inputs, frozenset(hbm) - inputs), trace.drafts, toolchain)
    if not dry:
        device.core_for(toolchain.target).run(program, hbm, rounding=device.rounding_noise(toolchain.options))
    roles = dict.fromkeys(inputs, (Role.ACTIVATION, None))
    events.announce(lambda: events.ProgramRun(program, toolchain.target, roles))
    return results

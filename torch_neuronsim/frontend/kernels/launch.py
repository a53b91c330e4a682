"""A call of a user's kernel: it joins the graph that is being traced, or the kernel that calls it, or runs alone."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._torch import FakeTensor, tree_leaves
from ..._torch.graph_breaks import EagerOpObserver
from ...extensions.toolchain import load_toolchain
from ...kernel.builder import is_building
from ...machine.targets import Target
from ...options import Options
from ...runtime.ranks import run_ranks as run_ranks
from . import graph_op, standalone


def default_target() -> Target:
    return load_toolchain(Options.parse()).target


def launch(fn: Callable[..., Any], grid: tuple[int, ...], args: Any, kwargs: Any, *settings: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return graph_op.call(fn, grid, args, kwargs)
    return _launch_now(fn, grid, args, kwargs, *settings)


@torch.compiler.disable
def _launch_now(
    fn: Callable[..., Any],
    grid: tuple[int, ...],
    args: Any,
    kwargs: Any,
    options: Mapping[str, Any],
    strided: bool,
    prefers_arrays: bool,
) -> Any:
    if is_building():
        return fn(*args, **kwargs)
    if torch.compiler.is_compiling() or any(isinstance(x, FakeTensor) for x in tree_leaves((args, kwargs))):
        return graph_op.call(fn, grid, args, kwargs, options)
    with EagerOpObserver.paused():
        return standalone.run(
            fn, grid, (args, kwargs), Options.parse(options), strided=strided, prefers_arrays=prefers_arrays
        )

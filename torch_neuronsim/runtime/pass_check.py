"""The `check_passes` option: runs a graph as each vendor's pass leaves it, and compares the results."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..compiler.context import Context
from ..compiler.driver import compile_graph
from ..compiler.dump import Dump
from ..compiler.passes import GraphPass, ProgramPass, blamed
from ..errors import PluginError
from . import events
from .runner import Runner, is_dry

# What another order of summation may change, as a share of a result's typical size.
_NOISE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3}
_COARSE_NOISE = 4e-2

_VendorPass = GraphPass | ProgramPass


def compile_checked(module: GraphModule, context: Context, dump: Dump) -> Callable[[list[Any]], list[Any]]:
    """Compile the graph with none of the vendors' passes, with the first, with the first two, and so on."""
    toolchain = context.toolchain
    passes: list[_VendorPass] = [*toolchain.graph_passes, *toolchain.program_passes]
    suspects = [each for each in passes if each.plugin]
    stages = [_compile_without(suspects[n:], module, context) for n in range(len(suspects) + 1) if suspects]
    runner = Runner(compile_graph(module, context, dump), toolchain, dump)
    is_narrowed = toolchain.options.auto_cast != "none"

    def run(args: list[Any]) -> list[Any]:
        if stages and not is_dry(args):
            before = _results(stages[0], args)
            for suspect, stage in zip(suspects, stages[1:], strict=True):
                with blamed(suspect, "is the first to change the results"):
                    after = _results(stage, args)
                    _compare(before, after, is_narrowed)
                before = after
        return runner(args)

    return run


def _compile_without(left_out: list[_VendorPass], module: GraphModule, context: Context) -> Runner:
    whole = context.toolchain
    toolchain = replace(
        whole,
        options=replace(whole.options, fallback="allow", dump_dir=None),
        graph_passes=tuple(each for each in whole.graph_passes if each not in left_out),
        program_passes=tuple(each for each in whole.program_passes if each not in left_out),
        vendors=(),
    )
    copied, copies = Graph(), dict[Node, Node]()
    copied.output(copied.graph_copy(module.graph, copies))
    own = copy.copy(context)
    vars(own).update({k: copy.copy(v) for k, v in vars(context).items() if isinstance(v, list | dict | set)})
    own.toolchain = toolchain
    own.static_inputs = {copies[node] for node in context.static_inputs}
    own.float_inputs = {copies[node] for node in context.float_inputs}
    silent = Dump(None, context.phase)
    return Runner(compile_graph(GraphModule(module, copied), own, silent), toolchain, silent)


def _results(stage: Runner, args: list[Any]) -> dict[str, Any]:
    """The outputs, and the inputs as the run leaves them. Nothing outside sees the run."""
    own = [_with_own_memory(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    with events.muted(), torch.random.fork_rng(devices=()), torch.no_grad():
        outputs = stage(list(own))
    return {f"output {n}": x for n, x in enumerate(outputs)} | {f"input {n}": x for n, x in enumerate(own)}


def _with_own_memory(x: torch.Tensor) -> torch.Tensor:
    if x.layout != torch.strided:
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _compare(before: dict[str, Any], after: dict[str, Any], is_narrowed: bool) -> None:
    for name, old in before.items():
        noise = typical = 0.0
        if isinstance(old, torch.Tensor) and old.is_floating_point() and old.layout == torch.strided:
            noise = _COARSE_NOISE if is_narrowed else _NOISE.get(old.dtype, _COARSE_NOISE)
            # Masks hold the largest floats, which say nothing of the other values' size.
            sizes = old.detach().double().abs()
            typical = sizes[sizes < torch.finfo(old.dtype).max / 2].mean().nan_to_num().item()
        try:
            torch.testing.assert_close(after[name], old, rtol=noise, atol=noise * typical, equal_nan=True)
        except AssertionError as error:
            raise PluginError(f"{name} of the graph differs. {' '.join(str(error).split())}") from None

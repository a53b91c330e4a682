"""The `neuronsim` backend of torch.compile: AOTAutograd, with our compiler for each graph that it makes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import _torch
from .compiler import graph
from .compiler.attention import keep_attention_whole
from .compiler.context import Context, Phase
from .compiler.dump import Dump
from .compiler.pipeline import compile_graph
from .errors import OptionError
from .options import Options
from .plugins import Toolchain
from .runtime import counters
from .runtime.runner import Runner

_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def neuronsim(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Inductor's modes are accepted, so that a script changes only its backend, and have no effect."""
    if mode not in _MODES:
        raise OptionError(f"Unknown mode {mode!r}. This backend needs none; pass options={{...}}.")
    toolchain = Toolchain.of(Options.parse(options))
    keep_attention_whole(module)
    floats = [_torch.is_python_float(node) for node in module.graph.find_nodes(op="placeholder")]
    compiler = functools.partial(_compile, toolchain, floats)
    return _torch.aot_autograd(
        inference_compiler=functools.partial(compiler, "inference"),
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=lambda *args: compiler("backward", *args),
        partition_fn=_torch.default_partition,
        decompositions=toolchain.tracing_decompositions,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def _compile(
    toolchain: Toolchain, floats: list[bool], phase: Phase, module: GraphModule, example_inputs: Sequence[Any]
) -> Runner:
    inputs = module.graph.find_nodes(op="placeholder")
    values = [graph.value(node) for node in module.graph.nodes]
    fake_mode = _torch.detect_fake_mode(values) or _torch.FakeTensorMode()
    context = Context(toolchain, phase, fake_mode)
    doubles = [node for node in inputs if graph.is_tensor(node) and _is_lone_double(graph.value(node))]
    if phase == "backward":
        context.returned_outputs = 0
        context.float_inputs = {
            node for node in doubles if any(floats) and not node.name.startswith("tangents")
        }
    else:
        traced = _torch.TracingContext.get().fw_metadata
        assert traced is not None
        context.static_inputs = {inputs[position] for position in traced.static_input_indices}
        context.float_inputs = {node for node in doubles if floats[node.meta["desc"].idx]}
        context.returned_outputs = traced.num_forward_returns if phase == "forward" else None
    dump = Dump(toolchain.options.dump_dir, phase)
    plan = compile_graph(module, context, dump)
    counters.count("graphs_compiled")
    return Runner(plan, toolchain, dump)


def _is_lone_double(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.float64 and tensor.dim() == 0

"""What AOTAutograd's trace of an inference graph depends on, and what it does around the compiled graph."""

import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

_TORCH = Path(torch.__file__).parent
_BUILTIN_MODULES = ("_operator", "builtins", "math", "torch")


def tracing_state() -> object:
    """The global settings by which PyTorch picks the ops that a call becomes."""
    attention = torch.backends.cuda
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_fwd_grad_enabled()),
        (
            torch.is_autocast_enabled("cpu"),
            torch.get_autocast_dtype("cpu"),
            torch.is_autocast_cache_enabled(),
        ),
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads() > 1),
        (
            torch.are_deterministic_algorithms_enabled(),
            torch._C._get_deterministic_fill_uninitialized_memory(),
        ),
        (attention.flash_sdp_enabled(), attention.math_sdp_enabled(), torch._C._get_sdp_priority_order()),
        attention.fp16_bf16_reduction_math_sdp_allowed(),
        (
            torch._C._get_mkldnn_enabled(),
            torch._C._get_nnpack_enabled(),
            torch.backends.cpu.get_cpu_capability(),
        ),
        sorted(config.save_config_portable().items()),
    )


def own_name(target: Any) -> str | None:
    """The name of a function that is PyTorch's or Python's own, so that their versions say what it does."""
    if isinstance(target, str):
        target = getattr(torch.Tensor, target, None)
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target) if str(target).startswith(("aten.", "prims.")) else None
    if isinstance(target, types.MethodDescriptorType | types.WrapperDescriptorType):
        return target.__qualname__
    if isinstance(target, types.BuiltinFunctionType):
        is_own = (target.__module__ or "").partition(".")[0] in _BUILTIN_MODULES
    elif isinstance(target, types.FunctionType):
        # A name does not tell apart the closures of one function.
        is_public = getattr(sys.modules.get(target.__module__), target.__name__, None) is target
        is_named = is_public or getattr(torch.Tensor, target.__name__, None) is target
        is_own = is_named and _TORCH in Path(target.__code__.co_filename).parents
    else:
        return None
    return f"{target.__module__}.{target.__name__} {target.__qualname__}" if is_own else None


def dynamo_facts(node: Node) -> tuple[Any, Any, bool]:
    """A node's fake value, whether it is an input that stays in place, and whether it stands for a Python number."""
    kind = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (
        node.meta.get("example_value"),
        kind,
        getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False),
    )


def written_inputs() -> list[int] | None:
    """Of the inference graph that was just traced. None if its wrapper does more than `plain_wrapper`."""
    traced = TracingContext.get().fw_metadata
    assert traced is not None
    is_plain = (
        all(
            output.output_type is OutputType.non_alias and not output.dynamic_dims
            for output in traced.output_info
        )
        and not any(each.mutates_metadata or each.mutates_storage_metadata for each in traced.input_info)
        and not (traced.num_mutated_inp_runtime_indices or traced.num_intermediate_bases or traced.tokens)
        and traced.grad_enabled_mutation is None
    )
    return list(traced.mutated_graph_handled_indices_seen_by_autograd) if is_plain else None


def plain_wrapper(run: Callable[[list[Any]], list[Any]], written: Sequence[int]) -> Callable[..., list[Any]]:
    def call(*args: Any) -> list[Any]:
        torch.autograd.graph.increment_version([args[position] for position in written])
        with torch.no_grad(), torch._C._DisableAutocast():
            return run(list(args))

    return torch.compiler.disable(call)

"""Where a module keeps its tensors, and how one becomes TorchScript from source."""

import re
from typing import Any

import torch
from torch.jit._recursive import create_script_module

# PyTorch 2.16 no longer has these as `torch.jit.script` and `torch.jit.load`.
from torch.jit._script import script as jit_script
from torch.jit._serialization import load as jit_load

__all__ = ["jit_load", "jit_script"]


def stores(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold its parameters, its buffers and its plain attributes."""
    return module._parameters, module._buffers, vars(module)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that holds them, in which one may occur twice."""
    return module._modules


def call_path(module: torch.nn.Module) -> tuple[Any, ...]:
    """The code that a call of the module goes through: its class, a `forward` of its own, and its hooks."""
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    added = vars(module).get("forward"), *(hook for each in hooks for hook in each.values())
    return type(module), *(getattr(each, "__code__", type(each)) for each in added)


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def without_redirections(path: str) -> str:
    """Dynamo's path to a hooked module's child may lead into the partial that redirects its calls, and out again."""
    return re.sub(r"\._compiled_call_impl\.args\[\d+\]", "", path)


def scripted(plain: torch.nn.Module, methods: str, scope: Any) -> torch.jit.ScriptModule:
    """A module with the attributes of `plain`, and methods whose source finds its names in `scope`."""
    module = create_script_module(plain, lambda _: [], share_types=False)
    module._c._define(
        module._concrete_type, methods, torch._jit_internal.createResolutionCallbackFromEnv(scope)
    )
    return module

"""Registers "xla" with PyTorch: as a device, a process group backend and a rendezvous scheme."""

import functools
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch.training import note_replaced_method
from ..distributed import processes
from ..parallel.core import CORE, allow_cuda_autocast, is_core, is_placed, place
from ..parallel.stepping import step_on_core


@functools.cache
def install() -> torch.library.Library:
    """Calls that do not name the device, or a model on it, are as before. The cache keeps the kernels alive."""
    dist.Backend.register_backend("xla", _gloo, devices=["cpu"])
    dist.register_rendezvous_handler("xla", _rendezvous)
    _wrap(Tensor, "to", _tensor_to)
    note_replaced_method("to")
    _wrap(nn.Module, "to", _module_to)
    _wrap(nn.Module, "cpu", lambda _, module: module.to("cpu"))
    _wrap(Optimizer, "add_param_group", _add_param_group)
    allow_cuda_autocast()
    # Every function that makes a tensor on a device ends in one of these.
    kernels = torch.library.Library("aten", "IMPL")
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        kernels.impl(op, functools.partial(_made_on_host, op), "XLA")
    return kernels


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, call)


def _made_on_host(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return op(*args, **kwargs | {"device": CORE})


def _on_host(to: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and is_core(args[0]):
        args = (CORE, *args[1:])
    if is_core(kwargs.get("device")):
        kwargs["device"] = CORE
    return to(*args, **kwargs)


def _tensor_to(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    # Dynamo knows the method by its name alone.
    is_traced = torch.compiler.is_dynamo_compiling()
    return _on_host(tensor.to if is_traced else functools.partial(original, tensor), *args, **kwargs)


def _module_to(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    _on_host(functools.partial(original, module), *args, **kwargs)
    device = args[0] if args else kwargs.get("device")
    if isinstance(device, str | torch.device):
        place(module, is_core(device))
    return module


def _add_param_group(
    original: Callable[..., None], optimizer: Optimizer, param_group: dict[str, Any]
) -> None:
    original(optimizer, param_group)
    if any(map(is_placed, param_group["params"])):
        step_on_core(optimizer)


def _gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, processes.timeout(timeout))


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """torchrun's world or, with no launcher, a world of one that opens no port for its store."""
    if "RANK" in os.environ:
        return dist.rendezvous(url.replace("xla", "env", 1), **options)
    return iter([(dist.HashStore(), 0, 1)])

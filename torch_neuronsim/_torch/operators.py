"""Questions about operators that only the dispatcher can answer."""

import os

import torch
from torch._library.custom_ops import OPDEFS
from torch._library.simple_registry import singleton as fake_kernels
from torch._ops import OpOverload, OpOverloadPacket


def takes_tensors(op: OpOverload) -> bool:
    """False for the overloads that TorchScript has for lists and numbers."""
    return torch._C._dispatch_has_kernel(op.name())


def tensor_overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    return list(filter(takes_tensors, (getattr(packet, overload) for overload in packet.overloads())))


def is_defined_outside_torch(op: OpOverload) -> bool:
    if (name := op.name()) in OPDEFS:
        return str(OPDEFS[name]._init_fn.__module__).partition(".")[0] != "torch"
    fake = fake_kernels.find(name).fake_impl.kernel
    return fake is not None and not fake.source.startswith(torch.__path__[0] + os.sep)

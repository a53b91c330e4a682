"""Questions about operators that only the dispatcher can answer."""

import torch
from torch._ops import OpOverload, OpOverloadPacket


def tensor_overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    """An op's overloads, without those that TorchScript has for lists and numbers."""
    ops = (getattr(packet, overload) for overload in packet.overloads())
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]

"""The table that the modules of this package fill."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch_neuronsim._torch import OpOverloadPacket, get_decompositions

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
WHOLE: set[Any] = set()


def decomposition(*ops: Any) -> Callable[[_Rule], _Rule]:
    """Register a rule for overloads. If an op has a lowering, the rule serves the nodes that it refuses."""

    def register(rule: _Rule) -> _Rule:
        for op in ops:
            assert not isinstance(op, OpOverloadPacket), f"name an overload of {op}"
            RULES[op] = rule
        return rule

    return register


def use_torch_rules(*ops: Any) -> None:
    """Take PyTorch's own rules, for ops that it does not decompose on the way to Core ATen."""
    for op, rule in get_decompositions(ops).items():
        RULES.setdefault(op, rule)


def keep_whole(*packets: OpOverloadPacket) -> None:
    """Set aside PyTorch's rules for ops that they would compute wrongly, or on the host in pieces."""
    WHOLE.update(getattr(packet, name) for packet in packets for name in packet.overloads())

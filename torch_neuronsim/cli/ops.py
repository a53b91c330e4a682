"""`neuronsim ops`: what becomes of each of PyTorch's operators."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..errors import suggest
from ..reports.tables import table
from . import console, flags

if TYPE_CHECKING:
    from ..compiler.toolchain import Toolchain


def register(subcommands: flags.Subcommands) -> None:
    summary = "list the ops that run on the device, or look some up"
    parser = flags.add_command(subcommands, "ops", summary, _ops)
    parser.add_argument("names", nargs="*", metavar="OP", help="such as gelu or aten::sort")
    flags.add_formats(parser, "json")


def _ops(arguments: argparse.Namespace) -> None:
    toolchain = flags.toolchain_of({})
    registered = {op.overloadpacket for op in (*toolchain.lowerings, *toolchain.decompositions)}
    packets = list(map(_packet, arguments.names)) or sorted(registered, key=str)
    support = {str(packet): _support(packet, toolchain) for packet in packets}
    if arguments.format == "json":
        console.print_json(support)
    else:
        print(table(("op", "runs as"), support.items(), left=("op", "runs as")))


def _packet(name: str) -> Any:
    import torch

    parts = name.removeprefix("torch.").removeprefix("ops.").replace("::", ".").split(".")
    namespace, op = parts[:2] if parts[0] in dir(torch.ops) and len(parts) > 1 else ("aten", parts[-1])
    if not hasattr(found := getattr(getattr(torch.ops, namespace), op, None), "overloads"):
        raise ValueError(f"PyTorch has no op {name!r}. {suggest(op, dir(getattr(torch.ops, namespace)))}")
    return found


def _support(packet: Any, toolchain: Toolchain) -> str:
    """What becomes of the overloads that have a rule, or else of them all."""
    from .._torch import is_composite, schema
    from .._torch.operators import tensor_overloads

    ops = tensor_overloads(packet)
    support = {
        f"{toolchain.lowerings[op].kind.name.lower()} lowering" for op in ops if op in toolchain.lowerings
    }
    support |= {"decomposition" for op in ops if op in toolchain.tracing_decompositions}
    support |= {"a view" for op in ops if op.is_view and not is_composite(op)}
    if support:
        return " or ".join(sorted(support))
    is_rewritten = all(schema(op).is_mutable for op in ops) or any(map(is_composite, ops))
    return "other ops, which PyTorch chooses; `neuronsim explain` shows them" if is_rewritten else "a host op"

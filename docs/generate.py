"""Writes the lists at the end of ops.md from the lowering and decomposition tables."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from torch_neuronsim._torch import is_composite, schema
from torch_neuronsim.compiler.lowering import Kind
from torch_neuronsim.files import write_atomically
from torch_neuronsim.options import Options
from torch_neuronsim.plugins import Toolchain

PATH = Path(__file__).with_name("ops.md")
_MARK = "<!-- docs/generate.py writes what follows. -->\n"
_KINDS = {
    Kind.POINTWISE: ("Pointwise", "These fuse with each other, with reductions and after a product."),
    Kind.REDUCTION: ("Along rows", "These fuse with pointwise ops and with each other."),
    Kind.PRODUCT: ("Products", "These run on the Tensor engine, and pointwise ops finish their tiles."),
    Kind.KERNEL: ("Kernels of their own", "Each is one tile routine."),
}


def _reaches_the_backend(op: Any) -> bool:
    """PyTorch itself rewrites composite and in-place ops. Views are free."""
    return op.namespace == "aten" and not (op.is_view or is_composite(op) or schema(op).is_mutable)


def uncovered_core_ops(toolchain: Toolchain) -> list[Any]:
    names = (
        name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    )
    parts = (name.partition(".") for name in names)
    ops = (getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts)
    covered = toolchain.lowerings.keys() | toolchain.decompositions.keys()
    return [op for op in ops if torch.Tag.core in op.tags and _reaches_the_backend(op) and op not in covered]


def _section(title: str, lead: str, ops: Iterable[Any]) -> str:
    names = sorted({op.overloadpacket.__name__ for op in ops if op.namespace == "aten"})
    listed = textwrap.fill(", ".join(f"`{name}`" for name in names), 118)
    return f"\n### {title} ({len(names)})\n\n{lead}\n\n{listed}\n"


def regenerated(text: str) -> str:
    toolchain = Toolchain.of(Options())
    sections = [
        _section(*words, (op for op, lowering in toolchain.lowerings.items() if lowering.kind is kind))
        for kind, words in _KINDS.items()
    ]
    decomposed = filter(_reaches_the_backend, toolchain.tracing_decompositions)
    sections.append(_section("Decomposed", "These are rewritten as other ops.", decomposed))
    reason = "These take or give complex tensors, or give a size or a Python number that depends on values."
    sections.append(_section("Core ATen on the host", reason, uncovered_core_ops(toolchain)))
    return text.partition(_MARK)[0] + _MARK + "".join(sections)


if __name__ == "__main__":
    write_atomically(PATH, regenerated(PATH.read_text()).encode())

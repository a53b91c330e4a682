"""Writes the docs that come from the code: ops, instructions, AWS's names and the tutorial's profiles."""

import inspect
import math
import re
import runpy
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from neuronsim_passes.data_sizes import BY_MASK
from torch_neuronsim import compat
from torch_neuronsim._torch import all_op_names, is_composite, schema
from torch_neuronsim.compiler.lowering import Kind
from torch_neuronsim.compiler.toolchain import Toolchain
from torch_neuronsim.extensions.toolchain import load_toolchain
from torch_neuronsim.files import write_atomically
from torch_neuronsim.kernel.serialization import declarations
from torch_neuronsim.machine import operators
from torch_neuronsim.machine.instruction import Instruction, roles
from torch_neuronsim.nki import isa, language
from torch_neuronsim.options import Options

PATH = Path(__file__).with_name("ops.md")
INSTRUCTIONS_PATH = PATH.with_name("instructions.md")
TUTORIAL_PATH = PATH.with_name("nki-tutorial.md")
AWS_PATH = PATH.with_name("aws-api.md")
_MARK = "<!-- docs/generate.py writes what follows. -->\n"
_KINDS = {
    Kind.POINTWISE: ("Pointwise", "These fuse with each other, with reductions and after a product."),
    Kind.REDUCTION: ("Along rows", "These fuse with pointwise ops and with each other."),
    Kind.PRODUCT: ("Products", "These run on the Tensor engine, and pointwise ops finish their tiles."),
    Kind.KERNEL: ("Kernels of their own", "Each is one tile routine."),
}


def _reaches_the_backend(op: Any) -> bool:
    """PyTorch itself rewrites composite and in-place ops. Views are free, and a GPU library's ops need a GPU."""
    if op.overloadpacket.__name__.startswith(("cudnn_", "miopen_")):
        return False
    return op.namespace == "aten" and not (op.is_view or is_composite(op) or schema(op).is_mutable)


def uncovered_core_ops(toolchain: Toolchain) -> list[Any]:
    names = (name.removeprefix("aten::") for name in all_op_names() if "aten::" in name)
    parts = (name.partition(".") for name in names)
    ops = (getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts)
    covered = toolchain.lowerings.keys() | toolchain.decompositions.keys() | BY_MASK.keys()
    return [op for op in ops if torch.Tag.core in op.tags and _reaches_the_backend(op) and op not in covered]


def _section(title: str, lead: str, ops: Iterable[Any]) -> str:
    names = sorted({op.overloadpacket.__name__ for op in ops if op.namespace == "aten"})
    listed = textwrap.fill(", ".join(f"`{name}`" for name in names), 118)
    return f"\n### {title} ({len(names)})\n\n{lead}\n\n{listed}\n"


def regenerated(text: str) -> str:
    toolchain = load_toolchain(Options())
    sections = [
        _section(*words, (op for op, lowering in toolchain.lowerings.items() if lowering.kind is kind))
        for kind, words in _KINDS.items()
    ]
    decomposed = filter(_reaches_the_backend, toolchain.tracing_decompositions)
    sections.append(_section("Decomposed", "These are rewritten as other ops.", decomposed))
    reason = "These take or give complex tensors, or give a Python number that depends on values."
    sections.append(_section("Core ATen on the host", reason, uncovered_core_ops(toolchain)))
    return text.partition(_MARK)[0] + _MARK + "".join(sections)


def _signature(function: Any) -> str:
    formals = inspect.signature(function).parameters.values()
    shown = (
        each.name if each.default is each.empty else f"{each.name}={each.default}"
        for each in formals
        if each.name != "name" and each.kind is each.POSITIONAL_OR_KEYWORD
    )
    return textwrap.fill(f"{function.__name__}({', '.join(shown)})", 110, subsequent_indent="    ")


def _declared(kind: type[Instruction]) -> str:
    by_memories: dict[tuple[str, ...], list[str]] = {}
    for role in roles(kind):
        if role.name != "registers":
            by_memories.setdefault(role.memories, []).append(f"`{role.name}`")
    places = (
        f"{', '.join(names) if len(names) < 9 else 'all'} in {' or '.join(memories).replace('sbuf', 'SBUF')}"
        for memories, names in by_memories.items()
    )
    cost = inspect.getdoc(getattr(kind, "transfer_ns", kind.cycles)) or "See [timing](timing.md)."
    facts = {
        "Engine": ", or ".join(kind.engines) + (f"; from v{kind.since} on" if kind.since > 2 else ""),
        "Operands": "; ".join(places).replace("psum", "PSUM").replace("hbm", "HBM"),
        "Time" if hasattr(kind, "transfer_ns") else "Cycles": " ".join(cost.split()).removesuffix("."),
    }
    return f"{inspect.getdoc(kind)}\n\n" + "".join(f"- {label}: {text}.\n" for label, text in facts.items())


def _entry(function: Any, kinds: list[type[Instruction]]) -> str:
    body = "\n".join(map(_declared, kinds)) or f"{inspect.getdoc(function)}\n"
    return f"\n### `{function.__name__}`\n\n```\n{_signature(function)}\n```\n\n{body}"


def _operator_tables() -> str:
    limited = {name: each for name, each in operators.ACTIVATIONS.items() if each.most != math.inf}
    rows = {
        "Arithmetic on Vector": operators.ARITHMETIC,
        "Bit operators on Vector": operators.BITWISE,
        "Arithmetic on GpSimd": operators.GPSIMD_ARITHMETIC,
        "`tensor_reduce`": operators.REDUCTIONS,
        "`gpsimd_function`": operators.GPSIMD_FUNCTIONS,
        "Activations of any input": [name for name in operators.ACTIVATIONS if name not in limited],
        **{f"Activation valid in {each.valid_range}": [name] for name, each in limited.items()},
    }
    listed = (f"| {use} | {', '.join(f'`{name}`' for name in names)} |\n" for use, names in rows.items())
    return "\n## Operators\n\n| Use | Names |\n|---|---|\n" + "".join(listed)


def with_instructions(text: str) -> str:
    """An entry for each function that emits a declared instruction, or that says which others it is made of."""
    kinds: dict[str, list[type[Instruction]]] = {}
    for kind in sorted(declarations(), key=lambda kind: (kind.__module__, inspect.getsourcelines(kind)[1])):
        if kind.__module__.startswith("torch_neuronsim."):
            kinds.setdefault(kind.name, []).append(kind)
    functions = {name: getattr(language, name) for name in kinds if hasattr(language, name)} | {
        name: function
        for name, function in vars(isa).items()
        if inspect.isfunction(function) and function.__module__.startswith(isa.__name__)
    }
    entries = [
        _entry(function, kinds.get(name, []))
        for name, function in sorted(functions.items())
        if name in kinds or function.__doc__
    ]
    return text.partition(_MARK)[0] + _MARK + _operator_tables() + "\n## Instructions\n" + "".join(entries)


def with_profiles(text: str) -> str:
    """The tutorial, with each step's profile as it is today."""
    example = runpy.run_path(str(PATH.resolve().parents[1] / "examples" / "nki_matmul.py"))
    profiles = (example["describe"](example["measure"](*step)) for _, *step in example["STEPS"])
    return re.sub(r"(?s)(?<=```text\n).*?(?=\n```)", lambda _: next(profiles), text)


def with_aws_names(text: str) -> str:
    rows = ["\n| AWS's module | Names |\n|---|---|\n"]
    for module in compat.AWS_MODULES:
        names = ", ".join(f"`{name}`" for name in sorted(compat.sources(module)))
        rows.append(f"| `{module}` | {names or 'None; it can be imported'} |\n")
    return text.partition(_MARK)[0] + _MARK + "".join(rows)


if __name__ == "__main__":
    write_atomically(AWS_PATH, with_aws_names(AWS_PATH.read_text()).encode())
    write_atomically(TUTORIAL_PATH, with_profiles(TUTORIAL_PATH.read_text()).encode())
    write_atomically(INSTRUCTIONS_PATH, with_instructions(INSTRUCTIONS_PATH.read_text()).encode())
    write_atomically(PATH, regenerated(PATH.read_text()).encode())

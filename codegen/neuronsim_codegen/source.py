"""The one printer: a kernel's parameters and lines, and the module that they make."""

import keyword
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.graph import Layout
from torch_neuronsim.compiler.plan import Group, Kernel, KernelCall
from torch_neuronsim.compiler.sizes import size_of, to_source
from torch_neuronsim.machine.dtypes import FROM_TORCH, DType
from torch_neuronsim.machine.patterns import dense_strides

from . import tiles

_IMPORTS = {
    "math": "import math",
    "torch": "import torch",
    "nl": "import torch_neuronsim.nki.language as nl",
    "tiles": "from neuronsim_codegen import tiles",
    "nki": "from torch_neuronsim import nki",
}
_RESERVED = re.compile(r"(math|torch|nl|tiles|nki|tile|part|product|[vsu]\d+)")
_NAMED_OPS = 4


class Name(str):
    """Of something that the kernel defines. It is written with no quotes."""

    __repr__ = str.__str__


class Source:
    """Equal groups print equal text, whatever their nodes are called, and so share a kernel."""

    def __init__(self, group: Group, context: Context) -> None:
        self._context = context
        ops = dict.fromkeys(
            re.sub(r"\W", "_", graph.op_name(node).rpartition(".")[2]).strip("_") for node in group.nodes
        )
        self._name = "_".join(list(ops)[:_NAMED_OPS]).removesuffix("_kernel") + "_kernel"
        self._tensors: dict[tuple[Node, Layout], str] = {}
        self._symbols: set[sympy.Symbol] = set()
        self._imports: list[str] = []
        self._bound: dict[str, Any] = {}
        self.lines: list[str] = []

    def tensor(self, node: Node, layout: Layout, hint: str) -> str:
        """The parameter that holds the node's memory in the given layout."""
        key = (graph.base_of(node), layout)
        if key not in self._tensors:
            stem = "x" if hint == "self" or keyword.iskeyword(hint) or _RESERVED.fullmatch(hint) else hint
            names = (stem if count == 0 else f"{stem}_{count}" for count in range(len(self._tensors) + 1))
            self._tensors[key] = next(name for name in names if name not in self._tensors.values())
        return self._tensors[key]

    def function(self, routine: Callable[..., Any]) -> str:
        """A name by which the source can call a routine."""
        name = getattr(routine, "__name__", "")
        if getattr(tiles, name, None) is routine:
            return f"tiles.{name}"
        if name.isidentifier() and getattr(sys.modules.get(routine.__module__), name, None) is routine:
            self._imports.append(f"from {routine.__module__} import {name} as routine")
        else:
            self._bound["routine"] = routine
        return "routine"

    def literal(self, item: Any, hint: str = "x") -> str:
        if isinstance(item, Node):
            if graph.is_tensor(item):
                return self.tensor(item, graph.layout(item), hint)
            item = size_of(graph.value(item))
        if isinstance(item, list | tuple):
            return sequence([self.literal(each, hint) for each in item])
        if isinstance(item, sympy.Basic):
            self._symbols |= item.free_symbols
            return to_source(item)
        if isinstance(item, DType) or (isinstance(item, torch.dtype) and item in FROM_TORCH):
            return f"nl.{FROM_TORCH.get(item, item)}"  # type: ignore[arg-type]
        if isinstance(item, float) and not math.isfinite(item):
            return f'float("{item}")'
        return f"torch.device({str(item)!r})" if isinstance(item, torch.device) else repr(item)

    def finish(self, overwritable: frozenset[Node]) -> KernelCall:
        symbols = sorted(self._symbols, key=str)
        described = [f"{name}: {self._describe(*key)}" for key, name in self._tensors.items()]
        body = ['"""', *described, '"""', *self.lines]
        parameters = ", ".join([*self._tensors.values(), *map(str, symbols)])
        is_dense = all(layout.strides == dense_strides(layout.shape) for _, layout in self._tensors)
        function = "\n".join(
            [
                "@nki.jit" if is_dense else "@nki.jit(strided=True)",
                f"def {self._name}({parameters}):",
                *(f"    {line}" for line in body),
            ]
        )
        imports = [line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\.", function)]
        text = "\n".join([*imports, *self._imports]) + f"\n\n\n{function}\n"
        return KernelCall(
            Kernel(self._name, text, tuple(self._bound.items())), list(self._tensors), symbols, overwritable
        )

    def _describe(self, memory: Node, layout: Layout) -> str:
        shape, strides = (", ".join(map(to_source, sizes)) for sizes in layout[:2])
        return f"{self._context.storage_dtype(memory)}[{shape}], strides [{strides}]"


def sequence(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"

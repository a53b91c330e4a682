"""Finds where a call can read the value of each size symbol."""

import sympy
import torch
from torch.fx import Graph

from .graph import value
from .plan import SymbolSource
from .sizes import size_of


def symbol_sources(graph: Graph) -> dict[sympy.Symbol, SymbolSource]:
    sources: dict[sympy.Symbol, SymbolSource] = {}
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        val = value(node)
        found = [(val, SymbolSource(position))]
        if isinstance(val, torch.Tensor) and val.layout == torch.strided:
            found = [(n, SymbolSource(position, "size", axis)) for axis, n in enumerate(val.shape)]
            found += [(n, SymbolSource(position, "stride", axis)) for axis, n in enumerate(val.stride())]
            found.append((val.storage_offset(), SymbolSource(position, "storage_offset")))
        for size, source in found:
            if isinstance(symbol := size_of(size), sympy.Symbol):
                sources.setdefault(symbol, source)
    return sources

"""Finds where a call can read the value of each size symbol."""

from collections.abc import Callable

import sympy
import torch
from torch.fx import Graph, Node

from .graph import size_reads, value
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


def known_symbols(graph: Graph) -> Callable[[Node], set[sympy.Symbol]]:
    """For a node: those that a call gives, and those that it has read by then."""
    given, reads = set(symbol_sources(graph)), size_reads(graph)
    return lambda node: given.union(symbol for symbol, read in reads.items() if read < node)

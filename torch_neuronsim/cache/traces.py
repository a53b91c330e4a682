"""Leads from Dynamo's graph straight to a plan, so that AOTAutograd need not trace the graph again.

PyTorch's own cache of those traces serves Inductor's results, and loads them with an unrestricted pickle.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule

from ..compiler import graph
from ..compiler.plan import Plan
from ..compiler.toolchain import Toolchain
from . import pickling
from .entries import GraphCache
from .keys import trace_key
from .pickling import Unstorable
from .store import Store


class Trace(NamedTuple):
    """Of an ATen graph: its key, each node's line as that of a node of Dynamo's, its constants, the inputs written."""

    graph_key: str
    line_positions: list[int]
    constants: list[Any]
    written: list[int]


class TraceCache:
    """The entry of one graph of Dynamo's. Only an inference graph of fixed sizes has one."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], toolchain: Toolchain) -> None:
        self._toolchain, self._store = toolchain, Store.from_environment(toolchain.options.cache_dir)
        self._lines = [*(graph.origin(node).line for node in module.graph.nodes), ""]
        try:
            self._key: str | None = trace_key(module, inputs, toolchain, self._lines[:-1])
        except Unstorable:
            self._key = None

    def find(self) -> tuple[Plan, GraphCache, list[int]] | None:
        """The plan, the cache of its programs, and the inputs that it writes."""
        if not (trace := self._key and pickling.loads(self._store.read(self._key))):
            return None
        lines = [self._lines[position] for position in trace.line_positions]
        cache = GraphCache(self._toolchain, trace.graph_key, lines, trace.constants)
        plan = cache.find(lambda conditions: not conditions)
        return (plan, cache, trace.written) if plan else None

    def keep(self, cache: GraphCache, written: list[int]) -> None:
        positions = {line: position for position, line in enumerate(self._lines)}
        if (
            self._key
            and cache.key
            and positions.keys() >= set(cache.lines)
            and self._toolchain.is_unchanged()
        ):
            trace = Trace(cache.key, [positions[line] for line in cache.lines], cache.constants, written)
            with contextlib.suppress(Unstorable):
                self._store.write(self._key, pickling.dumps(trace, pickling.reference))

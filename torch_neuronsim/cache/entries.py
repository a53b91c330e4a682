"""Finds a graph's plan and programs in the cache, or else makes them and keeps them."""

import contextlib
import dataclasses
import functools
import operator
import re
import weakref
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ..compiler import graph
from ..compiler.context import Context
from ..compiler.plan import Plan
from ..machine.program import Block, Program
from . import pickling
from .keys import digest, graph_key
from .pickling import Unstorable
from .store import Store

# Blocks are entries of their own, named by their content, so programs share them on disk as in memory.
_block_keys: weakref.WeakKeyDictionary[Block, str] = weakref.WeakKeyDictionary()
_blocks: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()


class GraphCache:
    """The entries of one graph. Model lines and constants come from the graph at hand, never from an entry."""

    def __init__(self, module: GraphModule, context: Context) -> None:
        self.was_hit = False
        self._toolchain, self._store = context.toolchain, Store.from_environment(context.options.cache_dir)
        self._lines = [graph.origin(node).line for node in module.graph.nodes]
        self._positions = {line: position for position, line in enumerate(self._lines) if line}
        self._constants = [
            operator.attrgetter(node.target)(module) for node in module.graph.nodes if node.op == "get_attr"
        ]
        self._numbers = {id(constant): number for number, constant in enumerate(self._constants)}
        self._plan_digest: str | None = None
        try:
            self._key: str | None = graph_key(module, context, self._lines)
        except Unstorable:
            self._key = None

    def plan(self, context: Context, make: Callable[[], Plan]) -> Plan:
        """A graph has a plan for each side of its guards. A hit adds the guards that its plan rests on."""
        if self._key is None:
            return make()
        for variant in self._store.variants(self._key):
            content = self._store.read(self._key, variant)
            entry = pickling.loads(content, self._resolve)
            if entry and context.assumed.restore(entry[0]):
                self.was_hit, self._plan_digest = True, digest(content)
                return dataclasses.replace(entry[1], guards=context.guards)
        plan, conditions = make(), context.assumed.conditions
        variant = digest([str(each.expression) for each in conditions])[:16]
        if content := self._keep((conditions, plan), self._key, variant):
            self._plan_digest = digest(content)
        return plan

    def program(self, region: int, sizes: tuple[int, ...], bind: Callable[[], Program]) -> Program:
        if self._plan_digest is None:
            return bind()
        key = digest(self._key, self._plan_digest, region, sizes)
        if (program := pickling.loads(self._store.read(key), self._resolve)) is None:
            program = bind()
            self._keep(program, key)
        return program

    def _keep(self, item: object, key: str, variant: str = "") -> bytes | None:
        if self._toolchain.is_unchanged():
            with contextlib.suppress(Unstorable):
                content = pickling.dumps(item, self._refer)
                self._store.write(key, content, variant)
                return content
        return None

    @functools.cached_property
    def _any_line(self) -> re.Pattern[str]:
        escaped = map(re.escape, sorted(self._positions, key=len, reverse=True))
        return re.compile(f"({'|'.join(escaped) or '(?!)'})(?!\\d)")

    def _refer(self, item: Any) -> tuple[Any, ...] | None:
        if type(item) in (int, tuple):
            return None
        if type(item) is str:
            parts = self._any_line.split(item) if ":" in item else ()
            if len(parts) < 2:
                return None
            return "text", *(self._positions[part] if n % 2 else part for n, part in enumerate(parts))
        if isinstance(item, Block):
            return "block", self._keep_block(item)
        if id(item) in self._numbers:
            return "constant", self._numbers[id(item)]
        return pickling.reference(item)

    def _resolve(self, kind: str, *details: Any) -> Any:
        if kind == "text":
            return "".join(self._lines[part] if isinstance(part, int) else part for part in details)
        if kind == "block":
            return self._find_block(*details)
        return self._constants[details[0]] if kind == "constant" else pickling.resolve(kind, *details)

    def _keep_block(self, block: Block) -> str:
        if block not in _block_keys or not self._store.touch(_block_keys[block]):
            content = pickling.dumps(block)
            _block_keys[block] = key = digest(content)
            _blocks[key] = block
            self._store.write(key, content)
        return _block_keys[block]

    def _find_block(self, key: str) -> Block:
        block = _blocks.get(key) or pickling.loads(self._store.read(key))
        if block is None:
            raise LookupError(f"block {key} was evicted or is damaged")
        _blocks[key], _block_keys[block] = block, key
        return block

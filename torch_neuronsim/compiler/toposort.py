"""A topological sort with a fixed order among ties."""

import graphlib
import heapq
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

_Key = TypeVar("_Key", int, tuple[int, str])


def toposort(predecessors: Mapping[_Key, Iterable[_Key]]) -> Iterator[_Key]:
    """Of the keys that are ready, the least comes first. A cycle raises `graphlib.CycleError`."""
    sorter = graphlib.TopologicalSorter(predecessors)
    sorter.prepare()
    ready: list[_Key] = []
    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, key)
        first = heapq.heappop(ready)
        sorter.done(first)
        yield first

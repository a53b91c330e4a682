"""What this process has compiled so far."""

import copy
import threading
from typing import Any

from ...compiler.guards import Guard

_lock = threading.Lock()
_stats: dict[str, Any] = {"graphs_compiled": 0, "cache_hits": 0, "cache_misses": 0, "recompiles": []}


def count(name: str) -> None:
    with _lock:
        _stats[name] += 1


def recompiled(cause: Guard) -> None:
    with _lock:
        _stats["recompiles"].append(cause._asdict())


def stats() -> dict[str, Any]:
    """Counts of `graphs_compiled`, `cache_hits` and `cache_misses`, and the list of `recompiles`."""
    with _lock:
        return copy.deepcopy(_stats)

"""A cache that keeps what was used last, up to a total weight."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class LRUCache(Generic[_Key, _Value]):
    def __init__(self, limit: int, weigh: Callable[[_Value], int] = lambda _: 1) -> None:
        self._limit, self._weigh = limit, weigh
        self._items: OrderedDict[_Key, tuple[_Value, int]] = OrderedDict()
        self._total = 0
        self._lock = threading.RLock()

    def get(self, key: _Key, make: Callable[[], _Value]) -> _Value:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
                return self._items[key][0]
            value = make()
            weight = max(1, self._weigh(value))
            self._items[key] = value, weight
            self._total += weight
            while self._total > self._limit and len(self._items) > 1:
                self._total -= self._items.popitem(last=False)[1][1]
            return value

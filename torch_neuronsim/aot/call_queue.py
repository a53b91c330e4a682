"""The queue of one model's calls, and the results of those that have not finished."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .._torch import tree_map_only

_Result = TypeVar("_Result")


class CallQueue:
    """Calls take effect in the order that they were made, whether or not their callers wait."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="neuronsim-async")
        self._queued: list[Future[Any]] = []

    def submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        with self._lock:
            future = self._worker.submit(contextvars.copy_context().run, work)
            self._queued = [future]
        return future

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Wait for the queued calls, and hold back new ones until the block ends."""
        with self._lock:
            wait(self._queued)
            self._queued = []
            yield


class PendingTensor(torch.Tensor):
    """An output of a queued call. Any use of it, such as `.cpu()`, waits for the value."""

    _wait: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, call: Future[list[list[Any]]], output: int, rank: int) -> PendingTensor:
        pending = torch.empty(0).as_subclass(cls)
        pending._wait = lambda: call.result()[rank][output]
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda pending: pending._wait(), (args, kwargs or {}))
        return func(*args, **kwargs)

"""Keeps Python's collector from walking all of PyTorch's objects again and again while blocks are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 200_000


@contextmanager
def collected_seldom() -> Iterator[None]:
    """Of blocks that overlap, as on several threads, only the first changes anything."""
    young, *older = gc.get_threshold()
    if not 0 < young < _NEW_OBJECTS:
        yield
        return
    gc.set_threshold(_NEW_OBJECTS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)

"""The environment variables that bear on a compile. A compiled function keeps those that it started with."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_PREFIXES = ("NEURON_", "XLA_", "NEURONSIM_PLUGINS", "NEURONSIM_DISABLE")

_pinned: ContextVar[Mapping[str, str]] = ContextVar("variables", default=os.environ)


def variables() -> Mapping[str, str]:
    return _pinned.get()


def snapshot() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}


@contextmanager
def pinned(values: Mapping[str, str]) -> Iterator[None]:
    token = _pinned.set(values)
    try:
        yield
    finally:
        _pinned.reset(token)

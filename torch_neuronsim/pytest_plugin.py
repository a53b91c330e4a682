"""The `neuronsim` fixture. pytest loads this module in every project, so it imports torch only on use."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from types import ModuleType

import pytest


@pytest.fixture
def neuronsim(
    monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[ModuleType]:
    """`torch_neuronsim.testing`, with a seeded generator, empty caches and no options from the environment."""
    import torch

    from . import testing

    monkeypatch.setenv("NEURONSIM_CACHE_DIR", str(tmp_path_factory.mktemp("neuronsim")))
    for name in [name for name in os.environ if name.startswith(("NEURON_", "NEURONSIM_PLUGINS"))]:
        monkeypatch.delenv(name)
    # pytest gives this logger a handler, and Dynamo then writes every graph into the test's report.
    trace_log = logging.getLogger("torch.__trace")
    monkeypatch.setattr(trace_log, "handlers", [])
    monkeypatch.setattr(trace_log, "propagate", True)
    torch.compiler.reset()
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        yield testing
    torch.compiler.reset()

"""The `neuronsim` fixture. pytest loads this module in every project, so it imports torch only on use."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

import pytest

_SETTINGS = ("NEURON_CC_FLAGS", "NEURON_RT_STOCHASTIC_ROUNDING_EN", "NEURONSIM_PLUGINS")


@pytest.fixture
def neuronsim(
    monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[ModuleType]:
    """`torch_neuronsim.testing`, with a seeded generator, empty caches and no options from the environment."""
    import torch

    from . import testing

    monkeypatch.setenv("NEURONSIM_CACHE_DIR", str(tmp_path_factory.mktemp("neuronsim")))
    for name in _SETTINGS:
        monkeypatch.delenv(name, raising=False)
    torch.compiler.reset()
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        yield testing
    torch.compiler.reset()

import os

import pytest
import torch


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def cache_root(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, cache_root):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setenv("NEURONSIM_CACHE_DIR", str(cache_root))
    for name in ("NEURON_CC_FLAGS", "NEURON_RT_STOCHASTIC_ROUNDING_EN"):
        monkeypatch.delenv(name, raising=False)

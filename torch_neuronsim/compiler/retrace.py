"""Turns whatever a pass put in a graph, such as a method call or a torch function, into ATen ops."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .._torch import FakeTensorMode, enable_python_dispatcher


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    with mode, enable_python_dispatcher(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def trace(
    function: Callable[..., Any], values: Sequence[Any], mode: FakeTensorMode, rules: Mapping[Any, Any]
) -> GraphModule:
    with faking(mode):
        # Two arguments that are one tensor would become one placeholder.
        distinct = [x.detach() if isinstance(x, torch.Tensor) else x for x in values]
        traced = make_fx(function, rules)(*distinct)
    traced.graph.eliminate_dead_code()
    return traced

"""Ops that order the elements of a row."""

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph, primitives

from ..tiles import ranking, sorting
from .registry import routine

aten = torch.ops.aten


def _needs_a_sort(node: Node) -> str | None:
    x, k, _, largest, _ = graph.arguments(node).values()
    is_few = isinstance(k, int) and k <= ranking.MAX_K
    is_fit = is_few and largest and graph.value(x).is_floating_point()
    return None if is_fit else "max8 finds a few largest floats"


routine(sorting.sort_keys, primitives.sort_keys)
routine(sorting.bisect, primitives.bisect)
routine(ranking.topk, aten.topk.default, refuse=_needs_a_sort)

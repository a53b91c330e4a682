"""Ops that move elements and compute nothing."""

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph, primitives

from .. import tiles
from .registry import routine

aten = torch.ops.aten


def _has_mask(node: Node) -> str | None:
    indices = [index for index in graph.arguments(node)["indices"] if index is not None]
    if any(graph.value(index).dtype in (torch.bool, torch.uint8) for index in indices):
        return "how many elements a mask picks depends on its values"
    return None if indices else "it has no index"


def _unfit_for_scatter(node: Node) -> str | None:
    if graph.arguments(node)["accumulate"] and not graph.value(node).is_floating_point():
        return "DMA adds in fp32, which is not exact for integers"
    return _has_mask(node)


routine(tiles.repack, primitives.pack, any_storage=True)
routine(tiles.concatenate, aten.cat.default, any_storage=True)
routine(tiles.pad, aten.constant_pad_nd.default, any_storage=True)
routine(tiles.replace_slice, aten.slice_scatter.default, in_place=True)
routine(tiles.copy, aten.copy_.default)
routine(tiles.embedding, aten.embedding.default)
routine(tiles.index_select, aten.index_select.default)
routine(tiles.index, aten.index.Tensor, refuse=_has_mask)
routine(tiles.index_put, aten.index_put.default, refuse=_unfit_for_scatter, in_place=True)

"""Ops that move elements and compute nothing."""

import torch
from torch.fx import Node

from torch_neuronsim._torch import is_dense
from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.compiler.sizes import size_of

from .. import tiles
from ..tiles import copies, indexing
from .registry import routine

aten = torch.ops.aten


def _has_mask(node: Node) -> str | None:
    indices = [index for index in graph.arguments(node)["indices"] if index is not None]
    if any(graph.value(index).dtype in (torch.bool, torch.uint8) for index in indices):
        return "how many elements a mask picks depends on its values"
    return None if indices else "it has no index"


def _is_mean(node: Node) -> str | None:
    return "a mean is a sum and a count" if graph.arguments(node)["reduce"] == "mean" else None


def _is_scaled(node: Node) -> str | None:
    return None if graph.arguments(node)["alpha"] == 1 else "its source is scaled"


def _is_part_of_storage(node: Node) -> str | None:
    base = graph.first_input(node)
    is_whole = graph.layout(base) == graph.layout(node) and size_of(graph.value(base).storage_offset()) == 0
    return None if is_whole and is_dense(graph.value(base)) else "it addresses memory outside its tensor"


routine(tiles.repack, primitives.pack, any_storage=True)
routine(tiles.concatenate, aten.cat.default, any_storage=True)
routine(tiles.pad, aten.constant_pad_nd.default, any_storage=True)
routine(tiles.replace_slice, aten.slice_scatter.default, in_place=True)
routine(tiles.copy, aten.copy_.default)
routine(tiles.embedding, aten.embedding.default)
routine(tiles.index_select, aten.index_select.default)
routine(tiles.index, aten.index.Tensor, refuse=_has_mask)
routine(indexing.gather, aten.gather.default)
routine(indexing.flip, aten.flip.default, any_storage=True)

routine(copies.replace_selected, aten.select_scatter.default, in_place=True)
routine(copies.replace_diagonal, aten.diagonal_scatter.default, in_place=True)
routine(copies.replace_strided, aten.as_strided_scatter.default, refuse=_is_part_of_storage, in_place=True)
routine(tiles.index_put, aten.index_put.default, refuse=_has_mask, in_place=True)
routine(indexing.index_copy, aten.index_copy.default, in_place=True)
routine(indexing.index_add, aten.index_add.default, refuse=_is_scaled, in_place=True)
routine(indexing.index_reduce, aten.index_reduce.default, refuse=_is_mean, in_place=True)
routine(indexing.scatter, aten.scatter.src, in_place=True)
routine(indexing.scatter_reduce, aten.scatter_add.default, in_place=True)
routine(indexing.scatter_reduce, aten.scatter_reduce.two, refuse=_is_mean, in_place=True)

routine(indexing.index_put_, aten.index_put_.default, refuse=_has_mask)
routine(indexing.index_copy_, aten.index_copy_.default)
routine(indexing.scatter_, aten.scatter_.src)

"""Gives a rule's results the strides of the op that it replaces, on which a later `view` may rely."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from torch_neuronsim._torch import is_composite, schema, suggest_memory_format, tree_leaves
from torch_neuronsim.compiler.sizes import hint_of
from torch_neuronsim.compiler.strides import copy_in_order, memory_order, significant_strides

aten = torch.ops.aten

# Eager keeps the input's memory format, and the fake kernel does not.
_FORMAT_KEEPERS = (aten.channel_shuffle.default, aten.max_unpool2d.default)


def with_strides_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    has_axes = any(isinstance(leaf, Tensor) and leaf.dim() > 1 for leaf in tree_leaves(result))
    is_view = op.is_view or op is aten._unsafe_view.default
    if not has_axes or is_view or schema(op).is_mutable or is_composite(op):
        return result
    with disable_proxy_modes_tracing():
        like = op(*args, **kwargs)
        if op in _FORMAT_KEEPERS:
            like = like.contiguous(memory_format=suggest_memory_format(args[0]))
    if isinstance(result, Tensor):
        return laid_out(result, like)
    return tuple(laid_out(*pair) for pair in zip(result, like, strict=True))


def laid_out(x: Tensor | None, like: Tensor | None) -> Tensor | None:
    if x is None or like is None or x.dim() != like.dim():
        return x
    strides, wanted = significant_strides(x), significant_strides(like)
    if not all(map(hint_of, x.shape)) or None in strides + wanted or strides == wanted:
        return x
    return copy_in_order(x, memory_order(like))

"""Cuts a joint graph into forward and backward, so that what a checkpointed layer recomputes stays on the device."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .._torch import default_partition
from . import collectives, graph
from .primitives import draw_seed

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def _opaque(op: Callable[..., Any]) -> Callable[..., Any]:
    def plain_function(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    # What is saved for the backward graph is named after it.
    plain_function.__name__ = op.__name__.partition(".")[0]
    return plain_function


# PyTorch's partitioner refuses to recompute an op with a side effect. One that is tagged as random, as attention
# is even with no dropout, it wraps in an op that only the host can run. Both are safe to run again.
_RECOMPUTABLE = (*collectives.EXCHANGES, _ATTENTION)
_OPAQUE = {op: _opaque(op) for op in _RECOMPUTABLE}


def cut_joint(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    _save_seeds(joint)
    _share_masks(joint)
    collectives.drop_idle_waits(joint)
    _retarget(joint, _OPAQUE)
    forward, backward = default_partition(joint, *args, **kwargs)
    for each in (joint, forward, backward):
        _retarget(each, {opaque: op for op, opaque in _OPAQUE.items()})
    return forward, backward


def _save_seeds(joint: GraphModule) -> None:
    """Have each seed drawn once and saved, so that a recomputed dropout has the mask of the first.

    A random op of the host has no seed in the graph, so its result is saved. The seeds are
    numbered too: PyTorch's partitioner merges equal calls of any op that it does not know.
    """
    for number, node in enumerate(joint.graph.find_nodes(op="call_function", target=draw_seed)):
        node.args = (number,)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in joint.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and node.target not in _RECOMPUTABLE:
            for result in (node, *filter(graph.is_item, node.users)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _share_masks(joint: GraphModule) -> None:
    """Each attention turns a mask of bools into one of floats, and each layer would save its own."""
    first: dict[Hashable, Node] = {}
    for node in joint.graph.find_nodes(op="call_function", target=_ATTENTION):
        mask = node.kwargs.get("attn_mask")
        if (
            isinstance(mask, Node)
            and mask.target is torch.ops.aten.where.self
            and "recompute" not in mask.meta
        ):
            condition, *fills = mask.all_input_nodes
            is_attentions_own = all("scaled_dot_product" in str(user.target) for user in mask.users)
            if is_attentions_own and len(fills) == 2 and all(map(graph.is_fill, fills)):
                key = condition, graph.value(mask).dtype, repr([fill.args for fill in fills])
                if first.setdefault(key, mask) is not mask:
                    mask.replace_all_uses_with(first[key])
                    joint.graph.erase_node(mask)


def _retarget(module: GraphModule, targets: dict[Any, Any]) -> None:
    for node in [node for node in module.graph.nodes if node.target in targets]:
        # A node is indexed by its target, so it is replaced and not edited.
        with module.graph.inserting_before(node):
            new = module.graph.call_function(targets[node.target], node.args, node.kwargs)
        node.replace_all_uses_with(new, propagate_meta=True)
        module.graph.erase_node(node)
    module.recompile()

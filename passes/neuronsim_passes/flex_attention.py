"""Turns `flex_attention` into our attention, with the score and mask functions fused into its kernel.

    score - slope[h] * (i - j)   ->   before: a = slope[h], p = i, r = j;   on each tile: score - a * (p - r)

The pointwise ops that need the score, or both positions, run on each tile of scores. What they read is computed
before, over only the axes that it varies along. A function that cannot be cut so gets its scores in HBM.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.lowering import Kind
from torch_neuronsim.compiler.metadata import origin_of
from torch_neuronsim.compiler.retrace import fake_execution, retrace, trace
from torch_neuronsim.compiler.strides import copy_in_order, memory_order

from .support import refusal, unsupported_tensor

# PyTorch's block size when there is no block mask.
_NO_BLOCKS = 1 << 30
# What the kernel keeps in SBUF grows with these.
_LARGEST_BLOCK, _WIDEST_HEAD = 2048, 512


class _Split(NamedTuple):
    """`before(b, h, i, j, *captured)` gives the operands of `on_tiles(score, *operands)`."""

    before: GraphModule
    on_tiles: GraphModule


def lower_flex_attention(module: GraphModule, context: Context) -> None:
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        if any(unsupported_tensor(x) for each in node.all_input_nodes for x in graph.tensors_of(each)):
            continue
        flex = _Flex(node, context)
        with module.graph.inserting_before(node):
            new = module.graph.call_function(flex.fused(module) or flex.unfused, flex.arguments)
        new.meta = origin_of(node)
        results = retrace(module, new, context.fake_mode, context.toolchain.tracing_decompositions)
        for item in list(node.users):
            item.replace_all_uses_with(results[item.args[1]])
            module.graph.erase_node(item)
        module.graph.erase_node(node)


class _Flex:
    def __init__(self, node: Node, context: Context) -> None:
        query, key, value, score_mod, block_mask, scale, _, for_score, for_mask = cast(Any, node.args)
        self._node, self._context = node, context
        self._score_mod, self._mask_mod = graph.attribute(score_mod), graph.attribute(block_mask[-1])
        self._captured_by_score, self._block_size = len(for_score), list(block_mask[-3:-1])
        # The count and the numbers of the key blocks that each block of queries sees in part, and then in full.
        lists = [x for x in block_mask[2:6] if x is not None and self._block_size[1] != _NO_BLOCKS]
        self.arguments = (query, key, value, scale, lists, [*for_score, *for_mask])
        self._order = memory_order(graph.tensors_of(node)[0])

    def _modified(self, is_masked: bool, is_padded: bool, score: Tensor, *rest: Any) -> Tensor:
        """One score's final value. After its four indices come the count of keys and what the functions capture."""
        b, h, i, j, length, *captured = rest
        indices = (b, h, i, j.clamp(max=length - 1) if is_padded else j)
        score = self._score_mod(score, *indices, *captured[: self._captured_by_score]).float()
        if is_masked:
            score = torch.where(
                self._mask_mod(*indices, *captured[self._captured_by_score :]), score, -math.inf
            )
        return torch.where(j < length, score, -math.inf) if is_padded else score

    def unfused(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, _: Any, captured: list[Any]
    ) -> Any:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query.float() @ key.float().mT * scale
        modify = functools.partial(self._modified, True, False)
        scores = _for_each_score(modify, scores.shape, [key.shape[2], *captured], scores)
        out = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value
        return (
            copy_in_order(out, self._order),
            scores.logsumexp(-1) / math.log(2),
            scores.amax(-1) / math.log(2),
        )

    def fused(self, module: GraphModule) -> Callable[..., Any] | None:
        """None if the kernel cannot serve."""
        query, key, value, _, lists, captured = map_arg(self.arguments, graph.value)
        wants_largest = graph.results(self._node)[2]
        if (
            wants_largest
            or any(map(graph.is_empty, (query, key)))
            or max(query.shape[3], value.shape[3]) > _WIDEST_HEAD
        ):
            return None
        if lists and not (
            all(isinstance(size, int) and size <= _LARGEST_BLOCK for size in self._block_size)
            and all(lists[0].shape[axis] in (1, query.shape[axis]) for axis in (0, 1))
        ):
            return None
        is_padded = bool(lists) and not self._context.guard(
            key.shape[2] % self._block_size[1] == 0, "keys that fill their last block need no padding"
        )
        with fake_execution(self._context.fake_mode):
            scalars = [torch.empty((), dtype=dtype) for dtype in (torch.float32, *[torch.int32] * 4)]
        names, splits = [], []
        for is_masked in (True, False)[: max(1, len(lists) // 2)]:
            modify = functools.partial(self._modified, is_masked, is_padded)
            rules = self._context.toolchain.tracing_decompositions
            traced = trace(
                lambda *x, f=modify: f(*x),
                [*scalars, key.shape[2], *captured],
                self._context.fake_mode,
                rules,
            )
            if (split := _split(traced, self._context)) is None:
                return None
            splits.append(split)
            names.append(f"{self._node.name}_{'masked' if is_masked else 'whole'}")
            module.add_module(names[-1], split.on_tiles)
        return lambda *arguments: self._call_kernel(splits, names, is_padded, *arguments)

    def _call_kernel(self, splits: list[_Split], names: list[str], is_padded: bool, *arguments: Any) -> Any:
        query, key, value, scale, lists, captured = arguments
        (batches, heads, length, _), key_length, width = query.shape, key.shape[2], self._block_size[1]
        if is_padded:
            key, value = (F.pad(x, (0, 0, 0, -key_length % width)) for x in (key, value))
        key, value = (x.expand(batches, -1, -1, -1) for x in (key, value))
        shape = (batches, heads, length, key.shape[2])
        operands = [
            x for each in splits for x in _for_each_score(each.before, shape, [key_length, *captured])
        ]
        # The kernel takes these for counts and addresses as they are.
        limits = [limit for numbers in lists[1::2] for limit in (numbers.shape[3], key.shape[2] // width - 1)]
        lists = [
            x.clamp(0, most).expand(batches, heads, *x.shape[2:])
            for x, most in zip(lists, limits, strict=True)
        ]
        out, log_sum = primitives.flex_attention(
            query, key, value, operands, lists, self._block_size, scale, names, self._order
        )
        return out, log_sum.masked_fill(log_sum == torch.finfo(torch.float32).min, -math.inf) / math.log(2)


def _for_each_score(
    function: Callable[..., Any], shape: Sequence[int], others: list[Any], *scores: Tensor
) -> Any:
    """`function(*scores, b, h, i, j, *others)` at each place of the shape. A result is broadcast where it can be."""
    mapped = lambda *arguments: function(*arguments, *others)  # noqa: E731
    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0] * len(scores), *(0 if n == axis else None for n in range(4))))
    return mapped(*scores, *(torch.arange(size, dtype=torch.int32) for size in shape))


def _split(function: GraphModule, context: Context) -> _Split | None:
    score, *inputs = function.graph.find_nodes(op="placeholder")
    positions, sources, fused = set(inputs[2:4]), dict[Node, set[Node]](), list[Node]()
    for node in function.graph.nodes:
        sources[node] = {node}.union(*map(sources.__getitem__, node.all_input_nodes))
        if node.op == "call_function" and (
            score in sources[node] or positions <= sources[node] or graph.is_fill(node)
        ):
            if _is_pointwise(node, context):
                fused.append(node)
            elif score in sources[node]:
                return None

    on_tiles, before, operands = Graph(), Graph(), list[Node]()
    copies = {score: on_tiles.node_copy(score)}

    def copied(node: Node) -> Node:
        if node not in copies and node in fused:
            copies[node] = on_tiles.node_copy(node, copied)
        elif node not in copies:
            # A size stays a symbol of the kernel.
            operands.extend([node] if graph.is_tensor(node) else [])
            copies[node] = on_tiles.placeholder(node.name)
            copies[node].meta["val"] = graph.value(node)
        return copies[node]

    on_tiles.output(copied(function.graph.output_node().all_input_nodes[0]))
    if any(graph.value(operand).dim() for operand in operands):
        return None
    early = {each: before.node_copy(each) for each in inputs}
    needed = set().union(*map(sources.__getitem__, operands))
    for node in (node for node in function.graph.nodes if node in needed and node not in early):
        early[node] = before.node_copy(node, early.__getitem__)
    before.output(tuple(early[operand] for operand in operands))
    return _Split(GraphModule(function, before), GraphModule({}, on_tiles))


def _is_pointwise(node: Node, context: Context) -> bool:
    if not graph.is_tensor(node) or graph.value(node).dim() or refusal(node, context):
        return False
    is_supported = not any(map(unsupported_tensor, graph.tensors_of(node)))
    return (
        is_supported
        and context.lowering(node).kind is Kind.POINTWISE
        and not context.lowering(node).uses_positions
    )

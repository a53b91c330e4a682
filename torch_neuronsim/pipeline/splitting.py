"""Cuts a traced graph into the code of its stages.

A stage's code is a function of what it holds, so equal stages have the same code, and Dynamo compiles it once.
"""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from ..parallel.core import compiled
from .tracing import Trace, invoke

_compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}


class StageCode(NamedTuple):
    """`code` takes what `held` names, then the model's inputs that `inputs` names, then what the stage receives."""

    code: Callable[..., Any]
    held: list[str]
    inputs: list[str]


def even_shares(count: int, stages: int) -> list[int]:
    """How many layers each stage gets. The last stages take the remainder."""
    if count < stages:
        raise AssertionError(f"{count} layers cannot fill {stages} stages; use fewer stages")
    return [(count + stage) // stages for stage in range(stages)]


def called(trace: Trace) -> list[str]:
    return [str(node.target) for node in trace.graph.nodes if node.op == "call_module"]


def nodes_by_stage(trace: Trace, cuts: Sequence[str]) -> list[list[fx.Node]]:
    """The nodes that compute. A cut falls after the last call of its module."""
    ends = {
        node.target: node for node in trace.graph.nodes if node.op == "call_module" and node.target in cuts
    }
    if missing := [cut for cut in cuts if cut not in ends]:
        raise RuntimeError(
            f"The cut {missing[0]!r} is not in the traced graph. End a stage with one of {called(trace)}"
        )
    stages: list[list[fx.Node]] = [[]]
    for node in trace.graph.nodes:
        if node.op.startswith("call"):
            stages[-1].append(node)
        if node in ends.values():
            stages.append([])
    return stages


def stage_code(
    stages: list[list[fx.Node]], index: int, results: list[Any], fetch: Callable[[str], Any]
) -> StageCode:
    """The code of one stage. The last returns `results`, and any other all that a later stage reads."""
    graph, made = fx.Graph(), dict[fx.Node, fx.Node]()
    outputs = results if index == len(stages) - 1 else _crossing(stages, index + 1, results)
    read = [each for node in stages[index] for each in node.all_input_nodes] + _nodes_in(outputs)
    names = dict.fromkeys(str(x.target) for x in (*stages[index], *read) if _is_held(x, stages[index]))
    held = {name: _argument(graph, type(fetch(name)).__name__) for name in names}
    inputs = [node for node in dict.fromkeys(read) if node.op == "placeholder"]
    made |= {node: _argument(graph, str(node.target)) for node in inputs}
    made |= {node: _argument(graph, "received") for node in _crossing(stages, index, results)}
    made |= {node: held[str(node.target)] for node in read if node.op == "get_attr"}
    for node in stages[index]:
        args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
        if node.op == "call_module":
            made[node] = graph.call_function(invoke, (held[str(node.target)], *args), kwargs)
        else:
            made[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(fx.map_arg(outputs, made.__getitem__))
    code = fx.GraphModule(nn.Module(), graph, "Stage")
    key = (code.code, *(node.target for node in graph.nodes))
    if key not in _compiled:
        # A graph for each set of shapes, however many: past its usual limit, Dynamo would use the host.
        _compiled[key] = compiled(code.forward, dynamic=False, recompile_limit=sys.maxsize)
    return StageCode(_compiled[key], list(held), [str(node.target) for node in inputs])


def _is_held(node: fx.Node, own: list[fx.Node]) -> bool:
    return node.op == "get_attr" or (node.op == "call_module" and node in own)


def _argument(graph: fx.Graph, name: str) -> fx.Node:
    node = graph.placeholder(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    node.target = node.name
    return node


def _nodes_in(values: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(values, found.append)
    return found


def _crossing(stages: list[list[fx.Node]], index: int, results: list[Any]) -> list[fx.Node]:
    """What is computed before a stage, and read in it or later."""
    read = {each for stage in stages[index:] for node in stage for each in node.all_input_nodes}
    read.update(_nodes_in(results))
    return [node for stage in stages[:index] for node in stage if node in read]

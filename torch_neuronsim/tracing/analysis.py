"""`analyze`: which of a model's operators the device supports, by the names that the model called."""

import dataclasses
import importlib.metadata
import linecache
import os
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from .. import _torch
from ..aot import Captured, Executable
from ..options import Options
from .examples import capture_example
from .flags import options_for

# What the tracer adds of its own accord.
_BOOKKEEPING = ("aten::sym_", "aten::_assert_", "aten::lift_fresh", "aten::detach_")


class Use(NamedTuple):
    """One call of an operator. `row` is its place in the graph, and `refusal` is empty if it is supported."""

    row: int
    name: str
    refusal: str


def analyze(
    func: Callable[..., Any],
    example_inputs: Any,
    compiler_workdir: str | os.PathLike[str] | None = None,
    additional_ignored_ops: Collection[str] = set(),
    max_workers: int = 4,
    is_hf_transformers: bool = False,
    cleanup: bool = False,
) -> dict[str, Any]:
    """One compile judges every use, so `max_workers` has nothing to do; nor has `is_hf_transformers`."""
    captured = capture_example(func, example_inputs)
    options = options_for(None, dump_dir=None if cleanup else compiler_workdir)
    uses = [use for use in find_uses(captured, options) if use.name not in additional_ignored_ops]
    return {
        "torch_neuronx_version": release(),
        "neuronx_cc_version": release(),
        "support_percentage": f"{supported_share(uses):.2%}",
        "supported_operators": dict(Counter(use.name for use in uses if not use.refusal)),
        "unsupported_operators": [_described(use, captured) for use in uses if use.refusal],
    }


def release() -> str:
    return importlib.metadata.version("torch-neuronsim")


def supported_share(uses: Collection[Use]) -> float:
    return sum(not use.refusal for use in uses) / len(uses) if uses else 1.0


def find_uses(captured: Captured, options: Options) -> list[Use]:
    """Compiles the graph with each row's number for its line, so that a host op names the call it came from."""
    rows: list[Any] = [
        [*row[:5], "row", n] if row[0] == "call" else row for n, row in enumerate(captured.graph)
    ]
    options = dataclasses.replace(options, fallback="allow", ops_to_partition=())
    fallbacks = Executable(dataclasses.replace(captured, graph=rows), options).fallbacks()
    refusals = {fallback.line: fallback.reason for fallback in reversed(fallbacks)}
    return [
        Use(n, row[1].partition(".")[0], refusals.get(f"row:{n}", ""))
        for n, row in enumerate(rows)
        if row[0] == "call"
        and (f"row:{n}" in refusals or ("::" in row[1] and not row[1].startswith(_BOOKKEEPING)))
    ]


def rows_read(row: list[Any]) -> list[int]:
    def is_node(item: Any) -> bool:
        return isinstance(item, dict) and "node" in item

    operands = _torch.tree_leaves(row[2:4], is_leaf=is_node) if row[0] == "call" else []
    return [item["node"] for item in operands if is_node(item)]


def _described(use: Use, captured: Captured) -> dict[str, str]:
    row = captured.graph[use.row]
    _, overload, _, _, path, file, line = row
    operands = ", ".join(f"%{number}" for number in rows_read(row))
    return {
        "kind": use.name,
        "failureAt": "Lowering to HLO" if "no lowering" in use.refusal else "neuronx-cc",
        "call": f"{file}({line}): {path or 'forward'}\n    {linecache.getline(file, line).strip()}\n",
        "opGraph": f"graph({operands}):\n  return {overload}({operands})  # {use.refusal}\n",
    }

"""Reports as host ops what a compiled call runs in eager between its graphs, where Dynamo could not trace."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from .._torch import OpOverload, schema
from .._torch.between import Watcher, backend_called_by
from ..compiler.plan import Fallback, HostStep, Plan
from . import events

_REASON = "Dynamo left it out of every graph; fullgraph=True says why"
_LIBRARIES = {"torch", "torch_neuronsim", *sys.stdlib_module_names}


class EagerOp(Plan):
    """Is announced as a graph's plan would be, and has one host step."""


def watching() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if Watcher.is_on() else Watcher(_report)


def leave_unwatched(graph: Callable[..., Any]) -> Callable[..., Any]:
    """A graph reports its own host ops."""

    def run(*args: Any) -> Any:
        with Watcher.paused():
            return graph(*args)

    return run


def _report(op: Any) -> None:
    if _computes(op) and (line := _line_in_compiled_call()) is not None:
        events.announce(lambda: events.PlanRun(_plan(op, line)))


@functools.cache
def _computes(op: Any) -> bool:
    """Whether it gives or changes a tensor from the values of one. Views, new tensors and `item()` do not."""
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view:
        return False
    name, formals, results = op.overloadpacket.__name__, schema(op).arguments, schema(op).returns
    reads = any("Tensor" in str(each.type) for each in formals)
    writes = schema(op).is_mutable or any("Tensor" in str(each.type) for each in results)
    moves_nothing = name.endswith("_like") or name.startswith(("new_", "_unsafe_view"))
    return reads and writes and not moves_nothing and torch.Tag.inplace_view not in op.tags


@functools.lru_cache(maxsize=4096)
def _plan(op: OpOverload, line: str) -> Plan:
    step = HostStep(op, (), {}, 0, Fallback(str(op.overloadpacket), _REASON, line))
    return EagerOp("inference", [step], (), {}, {})


def _line_in_compiled_call() -> str | None:
    """The user's line that is running, or None if it is in no function that was compiled with our backend."""
    lines: list[str] = []
    for frame, number in traceback.walk_stack(sys._getframe()):
        if backend := backend_called_by(frame):
            is_ours = getattr(backend, "__module__", None) == "torch_neuronsim.backend"
            return next(iter(lines), "") if is_ours else None
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            lines.append(f"{frame.f_code.co_filename}:{number}")
    return None

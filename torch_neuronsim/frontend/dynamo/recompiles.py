"""Why Dynamo compiled a function again, and a loud word when it gives up and runs the function eagerly."""

from __future__ import annotations

import re
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy

from ..._torch import dynamo
from ...compiler.guards import Guard, Guards, readable
from ...compiler.plan import Plan
from ...compiler.sizes import Bindings
from ...errors import FallbackError, FallbackWarning
from . import counters

_SIZE_OF_ONE = "Dynamo compiles sizes of 0 and 1 apart from all others"
# What Dynamo's words for a failed guard mean, by the first pattern that they match.
_MEANINGS = {
    r"size mismatch.*(expected|actual) [01]\b": _SIZE_OF_ONE,
    r"size mismatch": "the earlier graph had this size fixed; dynamic=True or mark_dynamic leaves it symbolic",
    r"stride mismatch|rank mismatch|dtype mismatch|requires_grad mismatch|dispatch key set mismatch": (
        "the earlier graph was traced for another kind of tensor"
    ),
    r"GLOBAL_STATE": "the earlier graph was traced under other global settings",
    r"BACKEND_MATCH": "the earlier graph was compiled with another backend or other options",
    r"\.(size|stride)\(\)": "tracing the model took a path that depends on these sizes",
    r"": "the earlier graph was traced with another Python value",
}


class _Ours(NamedTuple):
    guard: Guard
    expression: sympy.Basic
    sources: dict[str, str]


@dataclass(eq=False)
class History:
    """The compiles of one function of one model: our guards by Dynamo's compile id, and the recompiles."""

    graphs: dict[str, list[_Ours]] = field(default_factory=dict)
    recompiles: list[Guard] = field(default_factory=list)

    @property
    def guards(self) -> list[Guard]:
        return [each.guard for guards in self.graphs.values() for each in guards]


@dataclass
class _Compile:
    """The frame that Dynamo is compiling. Its `cause` is reported once it has a graph for us."""

    identity: str
    history: History
    cause: Guard | None


_histories = dynamo.ExactWeakKeyDictionary()
_by_plan: weakref.WeakKeyDictionary[Plan, History] = weakref.WeakKeyDictionary()
_thread = threading.local()
_originals: ContextVar[Mapping[int, object] | None] = ContextVar("originals", default=None)


def watch(backend: Callable[..., Any]) -> None:
    """Listen to Dynamo, which calls no backend for a frame that is past the recompile limit."""
    dynamo.before_each_compile(backend, _before_compile)
    backend.reset = _histories.clear  # type: ignore[attr-defined]


@contextmanager
def counted_for(originals: Mapping[int, object]) -> Iterator[None]:
    """The compiles of a model's copy join the model's history. `originals` are by the ids of their copies."""
    token = _originals.set(originals)
    try:
        yield
    finally:
        _originals.reset(token)


def record_compile() -> None:
    """Dynamo has handed over a graph."""
    if (current := _current()) and current.cause:
        current.history.recompiles.append(current.cause)
        counters.recompiled(current.cause)
        current.cause = None


def record_guards(plan: Plan, assumed: Guards) -> None:
    if current := _current():
        _by_plan[plan] = current.history
        current.history.graphs[current.identity] = [
            _Ours(assumed.describe(each), each.expression, assumed.sources(each))
            for each in assumed.conditions
        ]


def histories(plans: Iterable[Plan]) -> list[History]:
    """Those of the functions that the plans were compiled from."""
    return list(dict.fromkeys(_by_plan[plan] for plan in plans if plan in _by_plan))


def subject_of(frame_locals: Mapping[str, Any]) -> Any:
    """The module or function that a frame runs, if it is a method or a wrapper. Many share one wrapper."""
    return next((frame_locals[name] for name in ("self", "fn", "func") if name in frame_locals), None)


def _current() -> _Compile | None:
    current = getattr(_thread, "compile", None)
    return current if current and current.identity == dynamo.compile_identity() else None


def _before_compile(attempt: dynamo.Attempt) -> None:
    if attempt.code not in _histories:
        _histories[attempt.code] = defaultdict(History)
    by_subject, cause = _histories[attempt.code], None
    subject = subject_of(attempt.locals)
    history = by_subject[id((_originals.get() or {}).get(id(subject), subject))]
    if attempt.failures:
        graphs = {name: guards for each in by_subject.values() for name, guards in each.graphs.items()}
        comparable = {name: graphs.get(name, []) for name in attempt.comparable}
        cause = _cause(attempt.failures, comparable, attempt.guard_scope)
    _thread.compile = _Compile(attempt.identity, history, cause)
    if attempt.limit:
        _report_limit(attempt, cause)


def _cause(failures: list[str], ours: dict[str, list[_Ours]], scope: dict[str, Any]) -> Guard:
    """Dynamo gives the first failed guard of each earlier graph. `ours` has those of the same options."""
    failed = dict(failure.partition("\n")[0].partition(": ")[::2] for failure in failures)
    failed = {graph: text for graph, text in failed.items() if graph in ours} or failed
    # Dynamo checks sizes last, so a graph that failed on a guard of ours is the nearest miss.
    for graph, text in failed.items():
        for each in ours.get(graph, ()):
            if _is_broken(each, text.partition("  #")[0], scope):
                return each.guard
    guard, _, note = (part.strip() for part in next(iter(failed.values())).partition("  #"))
    if bounds := re.fullmatch(r"(\d+) <= (\S+\.size\(\)\[\d+\])( <= \d+)?", guard):
        size = _read(bounds[2], scope)
        if size in (0, 1):
            return Guard(guard, "dynamo", _SIZE_OF_ONE)
        if bounds[3] and size is not None:
            note = re.split(r"(?<=\)) and ", note)[0 if size < int(bounds[1]) else -1]
    meaning = next(words for pattern, words in _MEANINGS.items() if re.search(pattern, guard))
    return Guard(guard, "dynamo", f"{meaning}: {note}" if note else meaning)


def _is_broken(ours: _Ours, failed: str, scope: dict[str, Any]) -> bool:
    """Dynamo merges guards into ranges, so its text tells which sizes failed but not whose guard it was."""
    if not all(readable(source) in failed for source in ours.sources.values()):
        return False
    sizes = {symbol: _read(source, scope) for symbol, source in ours.sources.items()}
    return not any(size in (None, 0, 1) for size in sizes.values()) and not Bindings(sizes)[ours.expression]


def _read(source: str, scope: dict[str, Any]) -> Any:
    """What one of Dynamo's sources holds in the new call, or None if that call has no such thing."""
    try:
        return eval(source, scope)
    except (NameError, LookupError, AttributeError, TypeError, SyntaxError):
        return None


def _report_limit(attempt: dynamo.Attempt, cause: Guard | None) -> None:
    code, limit = attempt.code, attempt.limit
    message = (
        f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) has reached Dynamo's {limit}. Calls that "
        "match none of its graphs now run in eager PyTorch on the host. "
        + (
            f"The last guard to fail was `{cause.guard}`, added by {cause.added_by}: {cause.reason}. "
            if cause
            else ""
        )
        + f"Pass dynamic=True, call torch.compiler.reset() or raise {dynamo.CONFIG}.{limit}; "
        "torch_neuronsim.stats()['recompiles'] lists the earlier causes."
    )
    if attempt.options.get("fallback") == "error":
        raise FallbackError(f"fallback='error' forbids what would follow: {message}")
    warnings.warn(message, FallbackWarning, stacklevel=1)

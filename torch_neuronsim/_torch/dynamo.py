"""What Dynamo knows about the frame that it is compiling, and tells no backend."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from torch._dynamo.cache_size import exceeds_recompile_limit
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import ExactWeakKeyDictionary, register_hook_for_recompile_user_context
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule, Node

from .graph_breaks import trace_more

__all__ = ["ExactWeakKeyDictionary"]

CONFIG = "torch._dynamo.config"
# The mark by which a graph asks for a dimension of the next to be symbolic. Dynamo does not guard on it.
SYMBOLIC_AXES = "_dynamo_propagated_dynamic_indices"

_repeats = ExactWeakKeyDictionary()


class Attempt(NamedTuple):
    """A frame that Dynamo is about to compile.

    `failures` has the first failed guard of each earlier graph, and `comparable` the ids of those that had
    the same backend and options. `limit` names the setting that forbids our backend another graph, if one does.
    """

    identity: str
    code: CodeType
    locals: Mapping[str, Any]
    guard_scope: dict[str, Any]
    options: Mapping[str, Any]
    failures: list[str]
    comparable: set[str]
    limit: str | None


def add_guard(holds: Callable[[Mapping[str, Any]], bool], text: str) -> None:
    """Have Dynamo reuse the frame that it is compiling only while this is true of the frame's locals."""

    def install(builder: Any, _guard: object) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, [text], None)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def before_each_compile(ours: Callable[..., Any], listener: Callable[[Attempt], None]) -> None:
    """Tell the listener of each frame that is about to be compiled."""
    register_hook_for_recompile_user_context(functools.partial(_tell, ours, listener))


def _tell(ours: Callable[..., Any], listener: Callable[[Attempt], None]) -> str:
    """Dynamo's hook takes no arguments, so what it knows is read from the function that calls it."""
    caller: Any = sys._getframe(1)
    while caller and caller.f_code.co_name != "_compile":
        caller = caller.f_back
    known = caller.f_locals if caller else {}
    if not {"code", "frame", "compiler_fn", "compile_id", "cache_size", "cache_entries"} <= known.keys():
        return ""
    backend, frame = innermost_backend(known["compiler_fn"]), known["frame"]
    comparable = [each for each in known["cache_entries"] or () if each.backend == backend]
    is_ours = getattr(backend, "compiler_fn", backend) is ours
    trace_more(is_ours)
    is_repeat = is_ours and _excuse_repeats(known, comparable)
    exceeded, limit = exceeds_recompile_limit(known["cache_size"], known["compile_id"])
    attempt = Attempt(
        identity=str(known["compile_id"]),
        code=known["code"],
        locals=frame.f_locals,
        guard_scope={**frame.f_locals, "L": frame.f_locals, "G": frame.f_globals, **_get_closure_vars()},
        options=getattr(backend, "kwargs", {}).get("options", {}),
        failures=[] if is_repeat else known.get("reasons") or [],
        comparable={str(each.compile_id) for each in comparable},
        limit=limit if exceeded and is_ours else None,
    )
    listener(attempt)
    return ""


def _excuse_repeats(known: Mapping[str, Any], comparable: list[Any]) -> bool:
    """Threads that miss the cache together each compile the frame, and eight would use up the limit.

    So a graph that repeats an earlier one is not counted. Returns whether this one will.
    """
    code, identity, size = known["code"], str(known["compile_id"]), known["cache_size"]
    is_repeat = any(each.guard_manager.check(known["frame"].f_locals) for each in comparable)
    repeats = _repeats.get(code, set()) - {identity}
    _repeats[code] = repeats | {identity} if is_repeat else repeats
    counted = size.num_cache_entries_with_same_id_matched_objs
    excused = counted if is_repeat else sum(str(each.compile_id) in repeats for each in comparable)
    size.num_cache_entries_with_same_id_matched_objs = max(0, counted - excused)
    return is_repeat


def compile_identity() -> str:
    return str(CompileContext.current_compile_id())


def frame_locals() -> Mapping[str, Any]:
    return InstructionTranslator.current_tx().f_locals


def trace_again(reason: str) -> NoReturn:
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)


def source_of(placeholder: Node) -> str | None:
    """Where Dynamo found an input, as in `L['batch']['ids']`."""
    source = placeholder._dynamo_source  # type: ignore[attr-defined]
    return source.name if source else None


def is_state(placeholder: Node) -> bool:
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", ())


def copy_sources(old: GraphModule, new: GraphModule, inputs: Iterable[tuple[Node, Node]]) -> None:
    """Give the copy of a Dynamo graph what AOTAutograd reads from the original."""
    new.meta, new._param_name_to_source = dict(old.meta), old._param_name_to_source
    for original, copy in inputs:
        copy._dynamo_source = original._dynamo_source  # type: ignore[attr-defined]

"""`trace`: a whole model, for one set of shapes or one range of them."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch

from ..aot.model import LoadedModel
from ..files import Folder
from ..runtime.fit import check_fits
from .compiling import compile_graph, copy_weights_and_state
from .examples import capture_example, with_doubled_batch
from .flags import Flags
from .model import Settings, TracedModel
from .partitioner import PartitionerConfig
from .script import script

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _options_by_position_too(function: Callable[_P, _R]) -> Callable[_P, _R]:
    names = list(inspect.signature(function).parameters)[2:]

    @functools.wraps(function)
    def accepting(*args: Any, **kwargs: Any) -> _R:
        if not 2 < len(args) <= 2 + len(names):
            return function(*args, **kwargs)
        named = dict(zip(names, args[2:], strict=False))
        warnings.warn(
            f"Passing {', '.join(named)} by position is deprecated; use keywords.", DeprecationWarning, 2
        )
        return function(*args[:2], **named, **kwargs)

    return accepting


@_options_by_position_too
def trace(
    func: Callable[..., Any],
    example_inputs: Any,
    *,
    input_output_aliases: Mapping[torch.Tensor, int] = {},
    compiler_workdir: Folder = None,
    compiler_args: Flags = None,
    partitioner_config: PartitionerConfig | None = None,
    inline_weights_to_neff: bool = True,
    cpu_backend: bool = False,
    dynamic_shapes: Any = None,
) -> torch.jit.ScriptModule:
    """Compile a model and load it on a core.

    `dynamic_shapes`, which AWS lacks, is as for `torch.export.export`.
    """
    overrides = partitioner_config.trace_kwargs or {} if partitioner_config else {}
    cpu_backend = overrides.get("cpu_backend", cpu_backend)
    captured = capture_example(
        func,
        example_inputs,
        aliases=input_output_aliases,
        dynamic_shapes=dynamic_shapes,
        freeze_items=partitioner_config is None,
    )
    executable = compile_graph(
        with_doubled_batch(captured, func),
        overrides.get("compiler_args", compiler_args),
        overrides.get("compiler_workdir", compiler_workdir),
        partitioner_config,
        needs_target=cpu_backend,
    )
    if not cpu_backend:
        # Before the weights are asked for, so that those on the meta device are enough to find out.
        check_fits(executable.footprint(), executable.target)
    weights, state = copy_weights_and_state(func, captured)
    settings = Settings(inline_weights=bool(overrides.get("inline_weights_to_neff", inline_weights_to_neff)))
    model = TracedModel(LoadedModel.of_one_rank([executable], [weights], state), settings)
    module = script(model)
    if not cpu_backend:
        model.loaded.ensure_loaded()
    return module

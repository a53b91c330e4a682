"""`trace`: a whole model, for one set of shapes or one range of them."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

from ..aot import Captured, Executable
from ..aot.holdings import Holdings
from ..errors import FallbackError
from ..files import write_atomically
from .examples import capture_example
from .flags import Flags, options_for
from .model import Bucket, Settings, TracedModel
from .partitioner import PartitionerConfig
from .script import script

Folder = str | os.PathLike[str] | None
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
    """Compile a model and load it on a core. As on AWS, fp32 products run in bf16 unless a flag says otherwise.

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
    executable = compiled(
        captured,
        overrides.get("compiler_args", compiler_args),
        overrides.get("compiler_workdir", compiler_workdir),
        partitioner_config,
        needs_target=cpu_backend,
    )
    if not cpu_backend:
        executable.check_fits()
    weights, state = values_of(func, captured)
    settings = Settings(inline_weights=bool(overrides.get("inline_weights_to_neff", inline_weights_to_neff)))
    model = TracedModel([Bucket(executable, weights)], state, settings)
    module = script(model)
    if not cpu_backend:
        model.load()
    return module


def compiled(
    captured: Captured,
    flags: Flags,
    folder: Folder,
    partitioner: PartitionerConfig | None = None,
    *,
    needs_target: bool = False,
) -> Executable:
    forced = partitioner and partitioner.ops_to_partition
    options = options_for(
        flags, needs_target=needs_target, dump_dir=folder, fallback="allow", ops_to_partition=forced
    )
    if partitioner:
        partitioner.check(captured, options)
    executable = Executable(captured, options)
    if not partitioner and (fallbacks := executable.fallbacks()):
        listed = "\n".join(
            dict.fromkeys(f"  {each.op}: {each.reason} (at {each.line})" for each in fallbacks)
        )
        raise FallbackError(
            f"The model has operators that the device does not support:\n{listed}\n"
            "Rewrite those lines, or pass partitioner_config=PartitionerConfig() to run them on the CPU."
        )
    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, "graph.neff"), executable.to_bytes())
    return executable


def values_of(
    func: Callable[..., Any], captured: Captured
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Copies of the weights and the state, so that the model and its trace cannot change each other."""
    held = {name: x for name, x in Holdings(func).by_name().items() if name not in captured.constants}
    if empty := [spec.name for spec in captured.state if held[spec.name].is_meta]:
        raise ValueError(f"The state {', '.join(empty)} is on the meta device. Give it its first values.")
    state = {spec.name: held[spec.name].detach().clone() for spec in captured.state}
    return captured.weights_from(held), state

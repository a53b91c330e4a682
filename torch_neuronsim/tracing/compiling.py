"""From a captured model to a bucket's executable, weights and state, by the rules of AWS's `trace`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..aot.captured import Captured
from ..aot.executable import Executable
from ..aot.model_tensors import ModelTensors
from ..aot.specs import Tensors, copy_as
from ..errors import FallbackError
from ..files import Folder, write_atomically
from .flags import Flags, options_for
from .partitioner import PartitionerConfig, check_partitions


def compile_graph(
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
        check_partitions(partitioner, captured, options)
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


def copy_weights_and_state(func: Callable[..., Any], captured: Captured) -> tuple[Tensors, Tensors]:
    """Copies of the weights and the state, so that the model and its trace cannot change each other."""
    held = {name: x for name, x in ModelTensors(func).by_name().items() if name not in captured.constants}
    if empty := [spec.name for spec in captured.state if held[spec.name].is_meta]:
        raise ValueError(f"The state {', '.join(empty)} is on the meta device. Give it its first values.")
    state = {spec.name: copy_as(held[spec.name], spec.dtype) for spec in captured.state}
    return captured.weights_from(held), state

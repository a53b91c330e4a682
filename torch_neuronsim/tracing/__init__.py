"""AWS's `torch_neuronx`: models traced for fixed shapes, as TorchScript modules."""

from .._torch.modules import jit_load as load
from . import profiler
from .analysis import analyze, release
from .buckets import BucketModelConfig, bucket_model_trace
from .data_parallel import DataParallel
from .partitioner import PartitionerConfig
from .placement import (
    cores_of,
    move_trace_to_device,
    multicore_context,
    neuron_cores_context,
    set_multicore,
    set_neuron_cores,
)
from .switches import async_load, dynamic_batch, lazy_load, replace_weights
from .whole import trace

__all__ = [
    "BucketModelConfig",
    "DataParallel",
    "PartitionerConfig",
    "analyze",
    "async_load",
    "bucket_model_trace",
    "cores_of",
    "dynamic_batch",
    "lazy_load",
    "load",
    "move_trace_to_device",
    "multicore_context",
    "neuron_cores_context",
    "replace_weights",
    "set_multicore",
    "set_neuron_cores",
    "trace",
]

_PLACEMENT: dict[str, object] = {
    each.__name__: each for each in (set_neuron_cores, set_multicore, neuron_cores_context, multicore_context)
}
AWS_MODULES: dict[str, dict[str, object]] = {
    "torch_neuronx": {name: globals()[name] for name in __all__ if name not in ("cores_of", "load")}
    | {"__version__": release()},
    "torch_neuronx.experimental": _PLACEMENT,
    "torch_neuronx.experimental.placement": _PLACEMENT,
    "torch_neuronx.experimental.profiler": {"profile": profiler.profile},
}

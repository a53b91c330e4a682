"""Models of several buckets and ranks, with the names and signatures of AWS's `neuronx_distributed`."""

from typing import Any

from ..parallel import shard_checkpoint
from .artifacts import (
    CompilationArtifacts,
    LayoutTransformerArtifacts,
    ModelBuilderConstants,
    TraceArtifacts,
    WLOArtifacts,
)
from .builder import ModelBuilder
from .memory import StateInitializer
from .model import BaseNxDModel, NxDModel
from .parallel_model import ParallelModel, parallel_model_load, parallel_model_save, parallel_model_trace
from .signature import ModelParamInfo, ProvidedArgInfo
from .units import compile, compile_layout_transformer, compile_wlo, trace

__all__ = [
    "BaseNxDModel",
    "CompilationArtifacts",
    "LayoutTransformerArtifacts",
    "ModelBuilder",
    "ModelBuilderConstants",
    "ModelParamInfo",
    "NxDModel",
    "ParallelModel",
    "ProvidedArgInfo",
    "StateInitializer",
    "TraceArtifacts",
    "WLOArtifacts",
    "compile",
    "compile_layout_transformer",
    "compile_wlo",
    "parallel_model_load",
    "parallel_model_save",
    "parallel_model_trace",
    "trace",
]

_UNITS = (trace, compile, compile_wlo, compile_layout_transformer, shard_checkpoint)
_PER_RANK = (parallel_model_trace, parallel_model_save, parallel_model_load, ParallelModel)
_RECORDS = (
    TraceArtifacts,
    CompilationArtifacts,
    WLOArtifacts,
    LayoutTransformerArtifacts,
    ProvidedArgInfo,
    ModelParamInfo,
    ModelBuilderConstants,
)
_HOMES: dict[str, tuple[Any, ...]] = {
    "": (ModelBuilder, NxDModel, BaseNxDModel),
    ".trace": _PER_RANK,
    ".trace.trace": _PER_RANK,
    ".trace.functions": _UNITS,
    ".trace.model_builder": _UNITS,
    ".trace.model_builder_utils": _RECORDS,
    ".trace.model_builder_v2": (ModelBuilder,),
    ".trace.nxd_model": (NxDModel, BaseNxDModel, StateInitializer),
    ".trace.nxd_model.base_nxd_model": (BaseNxDModel, StateInitializer),
    ".trace.nxd_model.nxd_model": (NxDModel,),
}
AWS_MODULES: dict[str, dict[str, object]] = {
    f"neuronx_distributed{home}": {item.__name__: item for item in items} for home, items in _HOMES.items()
}

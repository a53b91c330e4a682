"""Models of several buckets and ranks, with the names and signatures of AWS's `neuronx_distributed`."""

from .artifacts import (
    CompilationArtifacts,
    LayoutTransformerArtifacts,
    ModelBuilderConstants,
    TraceArtifacts,
    WLOArtifacts,
)
from .build_steps import compile, compile_layout_transformer, compile_wlo, trace
from .builder import ModelBuilder
from .model import BaseNxDModel, NxDModel
from .parallel_model import ParallelModel, parallel_model_load, parallel_model_save, parallel_model_trace
from .signature import ModelParamInfo, ProvidedArgInfo
from .state import StateInitializer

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

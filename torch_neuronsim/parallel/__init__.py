"""Tensor parallelism with the names and signatures of AWS's `neuronx_distributed`."""

from . import grads, mappings, parallel_state
from .checkpointing import load, save
from .context import NxDParallelState, as_rank
from .convolution import InputChannelParallelConv2d, OutputChannelParallelConv2d
from .embedding import ParallelEmbedding, SPMDRank
from .grads import clip_grad_norm
from .layer_norm import LayerNorm
from .linear import ColumnParallelLinear, RowParallelLinear
from .loss_functions import parallel_cross_entropy
from .pad import pad_model
from .qkv import GQAQKVColumnParallelLinear
from .random import get_xla_rng_tracker, model_parallel_xla_manual_seed
from .sharding import shard_checkpoint
from .utils import init_on_device, move_model_to_device

__all__ = [
    "ColumnParallelLinear",
    "GQAQKVColumnParallelLinear",
    "InputChannelParallelConv2d",
    "LayerNorm",
    "NxDParallelState",
    "OutputChannelParallelConv2d",
    "ParallelEmbedding",
    "RowParallelLinear",
    "SPMDRank",
    "as_rank",
    "clip_grad_norm",
    "get_xla_rng_tracker",
    "grads",
    "init_on_device",
    "load",
    "mappings",
    "model_parallel_xla_manual_seed",
    "move_model_to_device",
    "pad_model",
    "parallel_cross_entropy",
    "parallel_state",
    "save",
    "shard_checkpoint",
]

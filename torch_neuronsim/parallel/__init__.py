"""Tensor parallelism with the names and signatures of AWS's `neuronx_distributed`."""

from . import mappings, parallel_state
from .context import NxDParallelState, as_rank
from .embedding import ParallelEmbedding, SPMDRank
from .linear import ColumnParallelLinear, RowParallelLinear
from .sharding import shard_checkpoint
from .utils import init_on_device

__all__ = [
    "ColumnParallelLinear",
    "NxDParallelState",
    "ParallelEmbedding",
    "RowParallelLinear",
    "SPMDRank",
    "as_rank",
    "init_on_device",
    "mappings",
    "parallel_state",
    "shard_checkpoint",
]

"""Tensor parallelism with the names and signatures of AWS's `neuronx_distributed`."""

from types import ModuleType

from . import grads, logger, mappings, pad, parallel_state, random, utils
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


def _named(*objects: object) -> dict[str, object]:
    return {each.__name__: each for each in objects}  # type: ignore[attr-defined]


def _public(module: ModuleType) -> dict[str, object]:
    return {name: getattr(module, name) for name in module.__all__}


_STATE, _MAPPINGS = _public(parallel_state), _public(mappings)
_LAYERS = _named(ColumnParallelLinear, RowParallelLinear, ParallelEmbedding)
_RANDOM = _named(get_xla_rng_tracker, model_parallel_xla_manual_seed)
_UTILS = _named(
    move_model_to_device, utils.split_tensor_along_last_dim, utils.set_tensor_model_parallel_attributes
)

AWS_MODULES: dict[str, dict[str, object]] = {
    "neuronx_distributed": _named(NxDParallelState, shard_checkpoint),
    "neuronx_distributed.modules.qkv_linear": _named(GQAQKVColumnParallelLinear),
    "neuronx_distributed.parallel_layers": {
        **_LAYERS,
        **_MAPPINGS,
        **_RANDOM,
        **_UTILS,
        **_named(
            load, save, clip_grad_norm, parallel_cross_entropy, parallel_state.initialize_model_parallel
        ),
    },
    "neuronx_distributed.parallel_layers.checkpointing": _named(load, save),
    "neuronx_distributed.parallel_layers.grads": _public(grads),
    "neuronx_distributed.parallel_layers.layer_norm": _named(LayerNorm),
    "neuronx_distributed.parallel_layers.loss_functions": _named(parallel_cross_entropy),
    "neuronx_distributed.parallel_layers.layers": {
        **_LAYERS,
        **_named(SPMDRank, InputChannelParallelConv2d, OutputChannelParallelConv2d),
    },
    "neuronx_distributed.parallel_layers.mappings": _MAPPINGS,
    "neuronx_distributed.parallel_layers.pad": _named(pad_model, pad.get_number_of_extra_heads),
    "neuronx_distributed.parallel_layers.parallel_state": _STATE,
    "neuronx_distributed.parallel_layers.random": _RANDOM | _named(random.XLARNGStatesTracker),
    "neuronx_distributed.parallel_layers.utils": _UTILS | _named(utils.divide),
    "neuronx_distributed.parallel_state": _STATE,
    "neuronx_distributed.utils.logger": _named(logger.get_logger, logger.get_log_level),
    "neuronx_distributed.utils.model_utils": _named(init_on_device, move_model_to_device),
}

"""The trainer, its optimizer and its checkpoints, over ranks that are processes."""

from .._torch.training import checkpoint_wrapper
from .checkpoints import finalize_checkpoint, has_checkpoint, load_checkpoint, save_checkpoint
from .config import neuronx_distributed_config
from .model import NxDModel, initialize_parallel_model
from .optimizer import NxDOptimizer, initialize_parallel_optimizer
from .recomputation import apply_activation_checkpointing
from .zero import NeuronZero1Optimizer

__all__ = [
    "NeuronZero1Optimizer",
    "apply_activation_checkpointing",
    "finalize_checkpoint",
    "has_checkpoint",
    "initialize_parallel_model",
    "initialize_parallel_optimizer",
    "load_checkpoint",
    "neuronx_distributed_config",
    "save_checkpoint",
]

_CHECKPOINTS: dict[str, object] = {
    each.__name__: each for each in (finalize_checkpoint, has_checkpoint, load_checkpoint, save_checkpoint)
}
_TRAINER: dict[str, object] = {
    each.__name__: each
    for each in (initialize_parallel_model, initialize_parallel_optimizer, neuronx_distributed_config)
}

AWS_MODULES: dict[str, dict[str, object]] = {
    "neuronx_distributed": _TRAINER | _CHECKPOINTS,
    "neuronx_distributed.optimizer": {"NeuronZero1Optimizer": NeuronZero1Optimizer},
    "neuronx_distributed.trainer": _TRAINER | _CHECKPOINTS,
    "neuronx_distributed.trainer.checkpoint": _CHECKPOINTS,
    "neuronx_distributed.trainer.model": {"NxDModel": NxDModel},
    "neuronx_distributed.trainer.optimizer": {"NxDOptimizer": NxDOptimizer},
    "neuronx_distributed.trainer.trainer": _TRAINER,
    "neuronx_distributed.utils.activation_checkpoint": {
        "apply_activation_checkpointing": apply_activation_checkpointing,
        "checkpoint_wrapper": checkpoint_wrapper,
    },
}

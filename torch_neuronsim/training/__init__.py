"""The trainer, its optimizer and its checkpoints, over ranks that are processes."""

from .activation_checkpoint import apply_activation_checkpointing
from .checkpoints import finalize_checkpoint, has_checkpoint, load_checkpoint, save_checkpoint
from .config import neuronx_distributed_config
from .model import initialize_parallel_model
from .optimizer import initialize_parallel_optimizer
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

"""The decoder in eager PyTorch, on one rank. Nothing runs on the chip, and nothing is timed."""

import copy

import torch
from torch import Tensor
from transformers import PretrainedConfig

from ..parallel import NxDParallelState, shard_checkpoint
from .checkpoints import by_decoder_names
from .config import NeuronConfig
from .decoder import Decoder


class HostModel:
    def __init__(self, model: PretrainedConfig, config: NeuronConfig, checkpoint: dict[str, Tensor]) -> None:
        config = copy.copy(config)
        config.tp_degree = 1
        with NxDParallelState(1, 0, 1):
            self._decoder = Decoder(model, config).requires_grad_(False)
            (weights,) = shard_checkpoint(by_decoder_names(checkpoint, self._decoder), self._decoder)
        for name, held in list(self._decoder.named_parameters()):
            torch.utils.swap_tensors(held, torch.nn.Parameter(weights[name].to(held.dtype), False))
        self.reset_cache()

    def reset_cache(self) -> None:
        for module in self._decoder.layers.modules():
            for name, cache in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.zeros_like(cache, device="cpu"))

    def __call__(self, model_name: str, **inputs: Tensor) -> dict[str, Tensor]:
        with NxDParallelState(1, 0, 1):
            return self._decoder(**inputs)

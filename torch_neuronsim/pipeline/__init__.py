"""Pipeline parallelism with the names and signatures of AWS's `neuronx_distributed.pipeline`."""

from . import scheduler
from .estimate import estimate_step
from .model import NxDPPModel

__all__ = ["NxDPPModel", "estimate_step", "scheduler"]

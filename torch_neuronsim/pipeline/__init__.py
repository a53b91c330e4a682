"""Pipeline parallelism with the names and signatures of AWS's `neuronx_distributed.pipeline`."""

from . import scheduler
from .estimate import estimate_step
from .model import NxDPPModel

__all__ = ["NxDPPModel", "estimate_step", "scheduler"]

AWS_MODULES: dict[str, dict[str, object]] = {
    "neuronx_distributed.pipeline": {"NxDPPModel": NxDPPModel},
    "neuronx_distributed.pipeline.model": {"NxDPPModel": NxDPPModel},
    "neuronx_distributed.pipeline.scheduler": {name: getattr(scheduler, name) for name in scheduler.__all__},
}

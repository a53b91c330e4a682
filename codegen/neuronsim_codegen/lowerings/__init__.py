"""The ops that run on the device, by family. Any other op is decomposed into these, or runs on the host."""

from . import arithmetic, movement, products, reductions, transcendental  # noqa: F401
from .registry import LOWERINGS

__all__ = ["LOWERINGS"]

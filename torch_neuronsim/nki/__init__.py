"""The kernel language: the part of AWS's Neuron Kernel Interface that generated code uses."""

from . import isa, language
from ._jit import jit

__all__ = ["isa", "jit", "language"]

AWS_MODULES: dict[str, dict[str, object]] = {}

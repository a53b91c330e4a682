"""The kernel language: AWS's Neuron Kernel Interface, for users' kernels and for generated ones."""

from ..machine.errors import KernelWarning
from . import collectives, isa, language
from ._jit import jit, simulate

__all__ = ["KernelWarning", "collectives", "isa", "jit", "language", "simulate"]

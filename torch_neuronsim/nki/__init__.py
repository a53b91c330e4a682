"""The kernel language: AWS's Neuron Kernel Interface, for users' kernels and for generated ones."""

from ..machine.errors import KernelWarning
from . import isa, language
from ._jit import jit, simulate

__all__ = ["KernelWarning", "isa", "jit", "language", "simulate"]

"""The kernel language: AWS's Neuron Kernel Interface, for users' kernels and for generated ones."""

from types import ModuleType
from typing import Any

from ..machine.errors import KernelWarning
from . import isa, language
from ._jit import jit, simulate

__all__ = ["KernelWarning", "isa", "jit", "language", "simulate"]


class _Tensor:
    """`nki.typing.tensor`, which only annotates."""

    def __class_getitem__(cls, shape: Any) -> type:
        return cls


def _public(module: ModuleType) -> dict[str, object]:
    return {name: getattr(module, name) for name in module.__all__}


AWS_MODULES: dict[str, dict[str, object]] = {
    "nki": {"jit": jit, "simulate": simulate},
    "nki.isa": _public(isa),
    "nki.language": _public(language),
    "nki.typing": {"tensor": _Tensor},
}

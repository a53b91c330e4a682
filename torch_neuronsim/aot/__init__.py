"""Models compiled ahead of time: captured as plain data, saved, and run through the backend's compiler."""

from .archive import FormatError
from .capture import FrozenValueWarning, capture
from .captured import Captured, Spec
from .executable import DoesNotFitError, Executable

__all__ = [
    "Captured",
    "DoesNotFitError",
    "Executable",
    "FormatError",
    "FrozenValueWarning",
    "Spec",
    "capture",
]

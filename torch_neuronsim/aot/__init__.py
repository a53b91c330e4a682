"""Models compiled ahead of time: captured as plain data, saved, and run through the backend's compiler."""

from ..runtime.fit import DoesNotFitError
from .archive import FormatError

__all__ = ["DoesNotFitError", "FormatError"]

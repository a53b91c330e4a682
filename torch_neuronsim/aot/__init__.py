"""Models compiled ahead of time: captured as plain data, saved, and run through the backend's compiler."""

from .archive import FormatError
from .fitting import DoesNotFitError

__all__ = ["DoesNotFitError", "FormatError"]

"""The errors of a program, before a run and during one."""

import warnings
from typing import Any

# A file and a line in it.
Site = tuple[str, int]


class ProgramError(ValueError):
    """A program breaks a rule of the machine, and cannot be run."""


class IndexFault(IndexError):
    """A running program met an index that is out of range."""


class AssertionFault(RuntimeError):
    """A running program found that a condition which it asserts is false."""


class DivisionFault(RuntimeError):
    """A running program divided an integer by zero."""


class RankError(RuntimeError):
    """A rank in another process has died, or did not come in time."""


class KernelWarning(UserWarning):
    """A kernel runs, but on a chip its result would not be what its author means."""


def located(site: Site | None, message: object) -> str:
    return f"{site[0]}:{site[1]}: {message}" if site else str(message)


_shown: dict[Any, Any] = {}


def warn(site: Site | None, message: str) -> None:
    """A KernelWarning from a kernel's own line."""
    warnings.warn_explicit(located(site, message), KernelWarning, *(site or ("<kernel>", 0)), registry=_shown)

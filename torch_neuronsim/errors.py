"""Errors and warnings of the compiler. Those of the machine are in `machine.errors`."""

import difflib
from collections.abc import Iterable


class OptionError(ValueError):
    """An option, a target or a flag is not valid."""


class PluginError(RuntimeError):
    """A plugin cannot be loaded, or one of its passes failed."""


class FallbackError(RuntimeError):
    """Some of a model would run on the host, and the options forbid that."""


class FallbackWarning(UserWarning):
    """Some of a model runs on the host."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name, then all of them."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.4)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from: {', '.join(names)}."

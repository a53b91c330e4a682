"""Errors and warnings of the compiler. Those of the machine are in `machine.errors`."""

import difflib
import sys
import traceback
from collections.abc import Iterable


class OptionError(ValueError):
    """An option, a target or a flag is not valid."""


class PluginError(RuntimeError):
    """A plugin cannot be loaded, or one of its passes failed."""


class ProfileError(ValueError):
    """A profile cannot be read from a file, or is too large to be written to one."""


class FallbackError(RuntimeError):
    """Some of a model would run on the host, and the options forbid that."""


class FallbackWarning(UserWarning):
    """Some of a model runs on the host."""


def blaming(subject: str, cause: Exception, switch: str) -> PluginError:
    """Says what failed, why, at which line of the plugin, and that disabling `switch` gets past it."""
    why = str(cause) if isinstance(cause, PluginError) else f"{type(cause).__name__}: {cause}"
    why = ", ".join([why.rstrip("."), *getattr(cause, "__notes__", ())])
    return PluginError(
        f"{subject}: {why}{outside_line(cause)}.\nTo go on without it, pass "
        f"options={{'disable': [{switch!r}]}} or set NEURONSIM_DISABLE={switch}."
    )


def suggest(name: object, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name, then all of them, or the first of very many."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.4)
    listed = ", ".join(names if len(names) <= 50 else [*names[:5], f"and {len(names) - 5} more"])
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from: {listed}."


def outside_line(error: BaseException) -> str:
    """The last line that the error passed through in code that is neither ours nor PyTorch's."""
    ours = {"torch", "torch_neuronsim", "neuronsim_passes", "neuronsim_codegen", "pluggy", "sympy"}
    lines = [
        f" (at {frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ours | sys.stdlib_module_names
    ]
    return lines[-1] if lines else ""

"""What the option `fallback` does about ops that run on the host."""

import warnings
from collections.abc import Sequence

from ..compiler.plan import Fallback
from ..errors import FallbackError, FallbackWarning


def apply_policy(policy: str, fallbacks: Sequence[Fallback], where: str) -> None:
    if fallbacks and policy == "error":
        listed = "\n".join(f"  {fallback}" for fallback in fallbacks)
        raise FallbackError(
            f"fallback='error' forbids host ops, and {where} has some:\n{listed}\n"
            "Rewrite those lines, add a lowering through a plugin, or pass fallback='warn'."
        )
    for fallback in fallbacks if policy == "warn" else ():
        warnings.warn(f"{fallback}. Pass fallback='allow' to silence this.", FallbackWarning, stacklevel=1)

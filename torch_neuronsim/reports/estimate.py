"""`estimate`: the profile of a run that computes no values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..frontend.estimate.dry_run import dry_run
from .profile import Profile
from .recording import profile_of


def estimate(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    train: bool = False,
) -> Profile:
    """The profile that a run would give, with no values computed. Weights may be on the meta device."""
    return profile_of(dry_run(model, args, kwargs, options, train))

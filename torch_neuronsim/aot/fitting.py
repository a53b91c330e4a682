"""Whether models fit a core's HBM. A footprint has the bytes of weights, state, activations and scratch."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from ..machine.targets import Target

Footprint: TypeAlias = Mapping[str, int]


class DoesNotFitError(RuntimeError):
    """A model needs more HBM than a core has."""


def side_by_side(footprints: Iterable[Footprint]) -> Footprint:
    """Models on one core keep their weights and state there, and take turns with the rest."""
    each = list(footprints)
    busiest = max(each, key=lambda footprint: footprint["activations"] + footprint["scratch"])
    return dict(busiest) | {role: sum(footprint[role] for footprint in each) for role in ("weights", "state")}


def check_fits(footprint: Footprint, target: Target, subject: str = "The model", alone: bool = True) -> None:
    if (needed := sum(footprint.values())) > (capacity := target.hbm_capacity(alone=alone)):
        parts = ", ".join(f"{name} {_size(nbytes)}" for name, nbytes in footprint.items())
        raise DoesNotFitError(
            f"{subject} does not fit: it needs {_size(needed)} of HBM ({parts}), and a {target.name} "
            f"core has {_size(capacity)}. Use more ranks, a narrower dtype or smaller inputs."
        )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.2f} MiB"

"""Normalizes indices, a size of -1 and named axes against a shape."""

import numbers
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from .errors import ProgramError

# Axes by name. A tuple of names is one axis made of those.
Named = Sequence[str | Sequence[str]]


def plain_indices(indices: Sequence[Any], shape: Sequence[int]) -> tuple[int | slice, ...]:
    """The same selection with no ellipsis and no negative number. Unlike NumPy's, a slice is not clipped."""
    given = [index for index in indices if index is not ...]
    if len(given) > len(shape):
        raise ProgramError(
            f"{len(given)} indices are given for shape {tuple(shape)}; give at most {len(shape)}"
        )
    if len(given) < len(indices):
        place = next(axis for axis, index in enumerate(indices) if index is ...)
        given[place:place] = [slice(None)] * (len(shape) - len(given))
    return tuple(_plain(index, axis, shape) for axis, index in enumerate(given))


def _plain(index: Any, axis: int, shape: Sequence[int]) -> int | slice:
    size = shape[axis]

    def position(given: int | None, default: int = 0) -> int:
        return default if given is None else int(given) + size * (given < 0)

    if isinstance(index, numbers.Integral):
        if 0 <= (start := position(int(index))) < size:
            return start
        shown = str(index)
    elif isinstance(index, slice):
        if index.step is not None and index.step < 1:
            raise ProgramError(f"a slice has step {index.step}; steps are 1 or more")
        if 0 <= (start := position(index.start)) <= (stop := position(index.stop, size)) <= size:
            return slice(start, stop, index.step)
        shown = f"{index.start or 0}:{size if index.stop is None else index.stop}"
    else:
        raise ProgramError(
            f"a tensor is indexed by integers and slices, not by {type(index).__name__}; "
            "for positions that a tile holds, use select or vector_select"
        )
    raise ProgramError(
        f"index {shown} is out of bounds for axis {axis} of shape {tuple(shape)}, which has {size} elements; "
        f"end the last tile at {size}"
    )


def inferred(shape: Sequence[int], total: int) -> tuple[int, ...]:
    """The shape with -1 replaced by what is left of `total` elements."""
    known = prod(size for size in shape if size != -1)
    return tuple(total // (known or 1) if size == -1 else size for size in shape)


def rearrangement(
    shape: Sequence[int], source: Named, result: Named, fixed: Mapping[str, int]
) -> tuple[list[int], list[int], list[int]]:
    """The shape with every named axis apart, the order to put those in, and the shape with them merged."""
    before, after = ([[x] if isinstance(x, str) else list(x) for x in named] for named in (source, result))
    names, wanted = ([name for group in groups for name in group] for groups in (before, after))
    if len(before) != len(shape) or sorted(names) != sorted(wanted):
        raise ProgramError(
            f"{source} to {result} does not rearrange shape {tuple(shape)}; name each axis once"
        )
    sizes: dict[str, int] = {}
    for group, size in zip(before, shape, strict=True):
        sizes.update(zip(group, inferred([fixed.get(name, -1) for name in group], size), strict=True))
    merged = [prod(sizes[name] for name in group) for group in after]
    return [sizes[name] for name in names], [names.index(name) for name in wanted], merged

"""Chooses buckets for a workload."""

import operator
from collections.abc import Callable, Iterable

import numpy as np


def suggest_buckets(
    lengths: Iterable[int],
    budget: int,
    *,
    cost: Callable[[int], float] = float,
    candidates: Iterable[int] | None = None,
) -> list[int]:
    """At most `budget` bucket sizes that hold all the lengths at the least total cost.

    `cost(size)` is that of one run at a size, such as the latency that `estimate` predicts. By default it
    is the size itself. It is asked once for each candidate, and those default to the distinct lengths.
    """
    ordered = np.sort([operator.index(length) for length in lengths])
    if not len(ordered) or ordered[0] < 1 or operator.index(budget) < 1:
        raise ValueError("suggest_buckets needs at least one length, and lengths and a budget of 1 or more.")
    sizes = np.unique(ordered if candidates is None else [operator.index(size) for size in candidates])
    if not len(sizes) or sizes[-1] < ordered[-1]:
        raise ValueError(f"No candidate holds the longest length, {ordered[-1]}; add one that does.")
    sizes = sizes[sizes >= ordered[0]]
    costs = np.array([cost(int(size)) for size in sizes], dtype=float)
    if not np.isfinite(costs).all():
        raise ValueError(f"The cost of size {sizes[~np.isfinite(costs)][0]} is not a finite number.")
    held = np.searchsorted(ordered, sizes, side="right")

    # For each size, the cheapest buckets that end with it. Each round allows one bucket more.
    totals, choices = held * costs, [[int(size)] for size in sizes]
    for _ in range(min(budget, len(sizes)) - 1):
        for last in range(len(sizes) - 1, 0, -1):
            extended = totals[:last] + (held[last] - held[:last]) * costs[last]
            best = extended.argmin()
            if extended[best] < totals[last]:
                totals[last], choices[last] = extended[best], [*choices[best], int(sizes[last])]
    return choices[np.where(held == len(ordered), totals, np.inf).argmin()]

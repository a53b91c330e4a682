"""The cores that this process sees, and which models occupy their HBM."""

import gc
import itertools
import os
import re
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..machine.targets import Target
from .fit import Footprint, check_fits, fits, side_by_side


class Request(NamedTuple):
    """Which cores to load on. A `start` of -1 asks for the least used cores, and a `count` of None for all."""

    start: int = -1
    count: int | None = 1  # type: ignore[assignment]


class _Placement(NamedTuple):
    target: str
    cores: tuple[int, ...]
    footprint: Footprint


_placements: weakref.WeakKeyDictionary[object, _Placement] = weakref.WeakKeyDictionary()
_turns = itertools.count()
_lock = threading.RLock()


def visible(target: Target) -> int:
    """How many cores there are: all of the largest instance's, unless a variable says fewer."""
    present = target.instance_cores // target.cores
    name = "NEURON_RT_VISIBLE_CORES"
    if text := os.environ.get(name):
        spans = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part) for part in text.split(",")]
        ends = [(int(span[1]), int(span[2] or span[1])) for span in spans if span]
        if len(ends) == len(spans) and all(first <= last < present for first, last in ends):
            return len({core for first, last in ends for core in range(first, last + 1)})
        remedy = f"an index or a range within 0-{present - 1}"
    else:
        name = "NEURON_RT_NUM_CORES"
        text = os.environ.get(name) or "0"
        if text.isdecimal() and int(text) <= present:
            return int(text) or present
        remedy = f"a number up to {present}"
    raise RuntimeError(
        f"The runtime cannot start: {name} is {text!r}, and {target.name} has {present} cores. Give {remedy}."
    )


def choose(request: Request | None, target: Target) -> tuple[int, ...]:
    """The cores for a model. With no request, models go round the cores in turn."""
    total = visible(target)
    if request is None:
        return (next(_turns) % total,)
    start, count = request.start, total if request.count is None else request.count
    if type(count) is not int or not 1 <= count <= total:
        raise ValueError(
            f"nc_count is {count!r}, and {total} cores are visible. Give 1 to {total}, or -1 for one."
        )
    if start == -1:
        with _lock:
            use = Counter(core for each in _placements.values() for core in each.cores)
        start = min(range(total - count + 1), key=lambda first: sum(use[first + n] for n in range(count)))
    return checked(range(start, start + count), target)


def checked(cores: Iterable[int], target: Target) -> tuple[int, ...]:
    cores, total = tuple(cores), visible(target)
    if absent := [core for core in cores if type(core) is not int or not 0 <= core < total]:
        raise ValueError(f"There is no core {absent[0]!r}: the visible ones are numbered 0 to {total - 1}.")
    return cores


def occupy(owner: object, cores: tuple[int, ...], footprint: Footprint, target: Target) -> None:
    """Move the owner to the cores, until it is collected. If one lacks room, it stays where it was."""

    def fullest_bank() -> Footprint:
        others = [x for model, x in _placements.items() if model is not owner and x.target == target.name]
        by_core = defaultdict[int, list[Footprint]](list)
        for each in (*others, placement):
            for core in set(each.cores):
                by_core[core].append(each.footprint)
        by_bank = defaultdict[int, Counter[str]](Counter)
        for core, footprints in by_core.items():
            by_bank[core // target.ranks_per_bank].update(side_by_side(footprints))
        return max((by_bank[core // target.ranks_per_bank] for core in cores), key=Counter.total)

    placement = _Placement(target.name, cores, footprint)
    with _lock:
        if not fits(fullest_bank(), target, alone=True):
            gc.collect()
            check_fits(fullest_bank(), target, "The model, with those on its core already,")
        _placements[owner] = placement


def occupied_by(owner: object) -> tuple[int, ...]:
    return _placements[owner].cores if owner in _placements else ()

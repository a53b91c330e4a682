"""The cores that this process sees, and which models occupy their HBM."""

import gc
import itertools
import os
import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple

from ..machine.targets import Target
from ..runtime.fit import Footprint, check_fits, side_by_side


class Request(NamedTuple):
    """A `start` of -1 asks for the least used cores, and a `count` of None for all."""

    start: int = -1
    count: int | None = 1  # type: ignore[assignment]


class _Tenancy(NamedTuple):
    cores: tuple[int, ...]
    footprint: Footprint


# What the enclosing block asks for the models that `torch.jit.load` reads.
requested: ContextVar[Request | None] = ContextVar("requested", default=None)

_tenants: weakref.WeakKeyDictionary[object, _Tenancy] = weakref.WeakKeyDictionary()
_turns = itertools.count()
_lock = threading.RLock()


def visible(target: Target) -> int:
    """How many cores there are: all of the largest instance's, unless a variable says fewer."""
    present = target.instance_cores // target.cores
    if text := os.environ.get(name := "NEURON_RT_VISIBLE_CORES"):
        spans = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part) for part in text.split(",")]
        ends = [(int(span[1]), int(span[2] or span[1])) for span in spans if span]
        if len(ends) == len(spans) and all(first <= last < present for first, last in ends):
            return len({core for first, last in ends for core in range(first, last + 1)})
        remedy = f"an index or a range within 0-{present - 1}"
    else:
        text = os.environ.get(name := "NEURON_RT_NUM_CORES") or "0"
        if text.isdecimal() and int(text) <= present:
            return int(text) or present
        remedy = f"a number up to {present}"
    raise RuntimeError(
        f"The runtime cannot start: {name} is {text!r}, and {target.name} has {present} cores. Give {remedy}."
    )


def choose(request: Request | None, target: Target) -> tuple[int, ...]:
    """With no request, models go round the cores in turn."""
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
            use = Counter(core for tenancy in _tenants.values() for core in tenancy.cores)
        start = min(range(total - count + 1), key=lambda first: sum(use[first + n] for n in range(count)))
    return checked(range(start, start + count), target)


def checked(cores: Iterable[int], target: Target) -> tuple[int, ...]:
    cores, total = tuple(cores), visible(target)
    if absent := [core for core in cores if type(core) is not int or not 0 <= core < total]:
        raise ValueError(f"There is no core {absent[0]!r}: the visible ones are numbered 0 to {total - 1}.")
    return cores


def occupy(owner: object, cores: tuple[int, ...], footprint: Footprint, target: Target) -> None:
    """Move the owner to the cores, until it is collected. If one lacks room, it stays where it was."""

    def load(core: int) -> Footprint:
        held = [t.footprint for tenant, t in _tenants.items() if tenant is not owner and core in t.cores]
        held += [footprint] * (core in cores)
        return side_by_side(held) if held else {}

    def fullest() -> Footprint:
        width = target.ranks_per_bank
        banks = (range(core - core % width, core - core % width + width) for core in cores)
        return max(
            (sum((Counter(load(core)) for core in bank), Counter()) for bank in banks), key=Counter.total
        )

    check_fits(footprint, target)
    with _lock:
        if sum(fullest().values()) > target.hbm_capacity(alone=True):
            gc.collect()
            check_fits(fullest(), target, "The model, with those on its core already,")
        _tenants[owner] = _Tenancy(cores, footprint)


def occupied_by(owner: object) -> tuple[int, ...]:
    return _tenants[owner].cores if owner in _tenants else ()

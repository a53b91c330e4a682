"""Collectives, and a rank's own number."""

from collections.abc import Sequence

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.compiler import collectives
from torch_neuronsim.machine.fabric import groups_of
from torch_neuronsim.machine.memory import View

from ..tiles.copies import copy
from .registry import routine


def _exchange(kind: str, out: View, x: View, op: str, ranks: Sequence[int], size: int) -> None:
    if not x.is_contiguous():
        dense = nl.ndarray(x.shape, x.dtype, nl.hbm)
        copy(dense, x)
        x = dense
    if out and out.size:
        nisa.collective(out, x, kind, op, groups_of(ranks, size))


def all_reduce(out: View, x: View, op: str, ranks: Sequence[int], size: int) -> None:
    _exchange("all_reduce", out, x, op, ranks, size)


def all_gather(out: View, x: View, ranks: Sequence[int], size: int) -> None:
    _exchange("all_gather", out, x, "add", ranks, size)


def reduce_scatter(out: View, x: View, op: str, ranks: Sequence[int], size: int) -> None:
    _exchange("reduce_scatter", out, x, op, ranks, size)


def all_to_all(out: View, x: View, ranks: Sequence[int], size: int) -> None:
    _exchange("all_to_all", out, x, "add", ranks, size)


def group_rank(out: View, ranks: Sequence[int], size: int) -> None:
    place = nl.ndarray((1, 1), nl.int32)
    nisa.rank_id(place, groups_of(ranks, size))
    nl.store(out, place)


for _rule in (all_reduce, all_gather, reduce_scatter, all_to_all, group_rank):
    routine(_rule, getattr(collectives, _rule.__name__))

"""`nki.collectives`: exchanges between ranks, from inside a kernel. The signatures are AWS's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..machine.fabric import Groups
from ..machine.instruction import require
from ..machine.isa.collective import Collective, CollectivePermute, RankId, VariableCollective
from ..machine.memory import Memory, View
from . import _context, _exports
from ._registers import VirtualRegister
from .isa._common import _emit, _Name, _Op, _op
from .isa._dma import _check_descriptors, dge_mode

_Tensors = Sequence[View]
_Priority = int | None
_Result = TypeVar("_Result")

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class ReplicaGroup:
    """Disjoint lists of ranks. A collective runs within each list."""

    ranks: Sequence[Sequence[int]]


def all_reduce(
    srcs: _Tensors,
    dsts: _Tensors,
    replica_group: ReplicaGroup,
    op: _Op,
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    for dst, src in _pairs(dsts, srcs, priority):
        _emit(Collective(dst, src, "all_reduce", _op(op), _groups(replica_group)))


def all_gather(
    srcs: _Tensors,
    dsts: _Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    for dst, src in _pairs(dsts, srcs, priority):
        _emit(Collective(dst, src, "all_gather", groups=_groups(replica_group), dim=collective_dim))


def reduce_scatter(
    srcs: _Tensors,
    dsts: _Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    op: _Op,
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    for dst, src in _pairs(dsts, srcs, priority):
        _emit(Collective(dst, src, "reduce_scatter", _op(op), _groups(replica_group), dim=collective_dim))


def all_to_all(
    srcs: _Tensors,
    dsts: _Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    for dst, src in _pairs(dsts, srcs, priority):
        _emit(Collective(dst, src, "all_to_all", groups=_groups(replica_group), dim=collective_dim))


def all_gather_v(
    srcs: _Tensors,
    dsts: _Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: View,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    require(not has_rdispls, "all_gather_v has no displacements for what it receives; leave has_rdispls out")
    pair = _only_pair(dsts, srcs, priority)
    _exchange_counted("all_gather", *pair, replica_group, metadata_tensor, recv_counts_known, has_rdispls)


def all_to_all_v(
    srcs: _Tensors,
    dsts: _Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: View,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    pair = _only_pair(dsts, srcs, priority)
    _exchange_counted("all_to_all", *pair, replica_group, metadata_tensor, recv_counts_known, has_rdispls)


def collective_permute(
    srcs: _Tensors,
    dsts: _Tensors,
    source_target_pairs: Sequence[Sequence[int]],
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    pairs = tuple((int(source), int(target)) for source, target in source_target_pairs)
    members = tuple(sorted({rank for pair in pairs for rank in pair}))
    _emit(CollectivePermute(*_only_pair(dsts, srcs, priority), groups=_groups([members]), pairs=pairs))


def collective_permute_implicit(
    srcs_by_channel: Sequence[_Tensors],
    dsts_by_channel: Sequence[_Tensors],
    replica_group: ReplicaGroup,
    channel_ids: Sequence[int] = (0,),
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    """Each rank sends to the next of its group, and the last to the first."""
    for dsts, srcs in _channels(channel_ids, dsts_by_channel, srcs_by_channel):
        _emit(CollectivePermute(*_only_pair(dsts, srcs, priority), groups=_groups(replica_group)))


def collective_permute_implicit_reduce(
    srcs0_by_channel: Sequence[_Tensors],
    srcs1_by_channel: Sequence[_Tensors],
    dsts_by_channel: Sequence[_Tensors],
    replica_group: ReplicaGroup,
    op: _Op,
    channel_ids: Sequence[int] = (0,),
    priority: _Priority = None,
    name: _Name = None,
) -> None:
    for dsts, srcs, others in _channels(channel_ids, dsts_by_channel, srcs0_by_channel, srcs1_by_channel):
        (dst, src), (_, other) = _only_pair(dsts, srcs, priority), _only_pair(dsts, others, priority)
        _emit(CollectivePermute(dst, src, op=_op(op), groups=_groups(replica_group), other=other))


def collective_permute_implicit_current_processing_rank_id(
    iteration_id: int, replica_group: ReplicaGroup, channel_id: int = 0, name: _Name = None
) -> VirtualRegister:
    """The rank whose data has come here after so many steps of the ring."""
    require(isinstance(iteration_id, int), "iteration_id is no integer; count the ring's steps with `range`")
    register = VirtualRegister()
    _emit(RankId(register.tile, _groups(replica_group), behind=iteration_id))
    return register


def rank_id(name: _Name = None) -> VirtualRegister:
    register = VirtualRegister()
    _emit(RankId(register.tile, ()))
    return register


def run_ranks(work: Callable[[int], _Result], world_size: int) -> list[_Result]:
    """Ours: `work(rank)` for each rank of a world in this process. Their kernels' collectives meet."""
    require(world_size > 0, f"world_size is {world_size}; give 1 or more")
    return _context.frontend().run_ranks(work, range(world_size))


def _groups(given: ReplicaGroup | Sequence[Sequence[int]]) -> Groups:
    lists = given.ranks if isinstance(given, ReplicaGroup) else given
    advice = "give disjoint lists of ranks of one length, as in ReplicaGroup([[0, 1], [2, 3]])"
    try:
        groups = tuple(tuple(map(int, group)) for group in lists)
    except TypeError:
        groups = ()
    ranks = [rank for group in groups for rank in group]
    is_even = len(set(map(len, groups))) == 1 and len(set(ranks)) == len(ranks)
    require(is_even and min(ranks, default=-1) >= 0, f"the replica group is {lists}; {advice}")
    return groups


def _pairs(dsts: _Tensors, srcs: _Tensors, priority: _Priority) -> list[tuple[View, View]]:
    _check_descriptors(dge_mode.unknown, priority)
    require(
        all(isinstance(each, Sequence) and all(isinstance(x, View) for x in each) for each in (dsts, srcs))
        and len(dsts) == len(srcs) > 0,
        "srcs and dsts must be lists of as many tensors, as in srcs=[x], dsts=[y]",
    )
    require(
        len(dsts) == 1 or all(x.memory is Memory.HBM for x in (*dsts, *srcs)),
        "only tensors in HBM can share a collective; make a call for each tile",
    )
    return list(zip(dsts, srcs, strict=True))


def _only_pair(dsts: _Tensors, srcs: _Tensors, priority: _Priority) -> tuple[View, View]:
    pairs = _pairs(dsts, srcs, priority)
    require(
        len(pairs) == 1, f"this collective takes one tensor, and is given {len(pairs)}; make a call for each"
    )
    return pairs[0]


def _channels(ids: Sequence[int], *by_channel: Sequence[_Tensors]) -> Iterator[tuple[_Tensors, ...]]:
    require(
        list(ids) == list(range(_MOST_CHANNELS))[: len(ids)] and all(len(x) == len(ids) for x in by_channel),
        f"channel_ids is {list(ids)}; count up to {_MOST_CHANNELS} channels from 0, with a list of tensors for each",
    )
    return zip(*by_channel, strict=True)


def _exchange_counted(
    kind: str,
    dst: View,
    src: View,
    replica_group: ReplicaGroup,
    metadata: View,
    counts_known: bool,
    placed: bool,
) -> None:
    groups, lane = _groups(replica_group), (1,) * (metadata.memory is not Memory.HBM)
    shapes = [(*lane, rows, len(groups[0])) for rows in range(3 + placed, 5)]
    require(metadata.shape in shapes, f"metadata_tensor has shape {metadata.shape}; make it {shapes[0]}")
    sent, received = (metadata.slice(-2, *rows) for rows in ((0, 2), (2, 3)))
    exchange = VariableCollective(dst, src, kind, groups=groups, sent=sent)
    exchange.received = None if counts_known else received
    exchange.places = metadata.slice(-2, 3, 4) if placed else None
    _emit(exchange)


__all__ = _exports.exports(globals())


def __dir__() -> list[str]:
    return __all__

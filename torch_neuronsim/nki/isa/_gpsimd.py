"""The functions of `nki.isa` for GpSimd and for random numbers, and our extensions."""

from ...machine.fabric import Groups as _Groups
from ...machine.instruction import Engine, Instruction
from ...machine.isa import collective as collectives
from ...machine.isa import cross_partition, gpsimd, random
from ...machine.memory import View
from ._common import _emit, _Name, _Op, _op, _Pattern, _Scalar


def iota(
    dst: View, pattern: _Pattern, offset: int = 0, channel_multiplier: int = 0, name: _Name = None
) -> Instruction:
    return _emit(gpsimd.Iota(dst, tuple(map(tuple, pattern)), offset, channel_multiplier), name)


def affine_select(
    dst: View,
    pattern: _Pattern,
    channel_multiplier: int,
    on_true_tile: View,
    on_false_value: float,
    cmp_op: _Op = "equal",
    offset: int = 0,
    name: _Name = None,
) -> Instruction:
    affine = (tuple(map(tuple, pattern)), channel_multiplier)
    return _emit(gpsimd.AffineSelect(dst, *affine, on_true_tile, on_false_value, _op(cmp_op), offset), name)


def nc_n_gather(dst: View, data: View, indices: View, name: _Name = None) -> Instruction:
    return _emit(gpsimd.NcNGather(dst, data, indices), name)


def local_gather(
    dst: View,
    src_buffer: View,
    index: View,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: _Name = None,
) -> Instruction:
    return _emit(
        cross_partition.LocalGather(dst, src_buffer, index, num_elem_per_idx, num_valid_indices), name
    )


def tensor_partition_reduce(dst: View, op: _Op, data: View, name: _Name = None) -> Instruction:
    return _emit(cross_partition.TensorPartitionReduce(dst, _op(op), data), name)


def sequence_bounds(dst: View, segment_ids: View, name: _Name = None) -> Instruction:
    return _emit(cross_partition.SequenceBounds(dst, segment_ids), name)


def nonzero_with_count(
    dst: View, src: View, index_offset: int = 0, padding_val: int = -1, name: _Name = None
) -> Instruction:
    return _emit(cross_partition.NonzeroWithCount(dst, src, index_offset, padding_val), name)


def topk(val_dst: View, idx_dst: View, src: View, n: int, name: _Name = None) -> Instruction:
    return _emit(cross_partition.Topk(val_dst, idx_dst, src, n), name)


def rng(dst: View, engine: Engine = Engine.vector, name: _Name = None) -> Instruction:
    return _emit(random.Rng(dst, engine=engine), name)


def rand2(dst: View, min: _Scalar, max: _Scalar, name: _Name = None) -> Instruction:
    return _emit(random.Rand2(dst, min, max), name)


def dropout(dst: View, data: View, prob: _Scalar, name: _Name = None) -> Instruction:
    return _emit(random.Dropout(dst, data, prob), name)


def set_rng_seed(src_seeds: View, name: _Name = None) -> Instruction:
    return _emit(random.SetRngSeed(src_seeds), name)


def rand_set_state(src_seeds: View, engine: Engine = Engine.gpsimd, name: _Name = None) -> Instruction:
    return _emit(random.RandSetState(src_seeds, engine=engine), name)


def rand_get_state(dst: View, engine: Engine = Engine.gpsimd, name: _Name = None) -> Instruction:
    return _emit(random.RandGetState(dst, engine=engine), name)


def gpsimd_function(
    dst: View, op: _Op, x: _Scalar, y: _Scalar | None = None, z: _Scalar | None = None
) -> Instruction:
    return _emit(gpsimd.GpsimdFunction(dst, _op(op), x, y, z))


def gpsimd_assert(condition: View, message: str = "") -> Instruction:
    return _emit(gpsimd.GpsimdAssert(condition, message))


def collective(
    dst: View, src: View, kind: str = "all_reduce", op: _Op = "add", groups: _Groups = ((0,),)
) -> Instruction:
    return _emit(collectives.Collective(dst, src, kind, _op(op), groups))


def rank_id(dst: View, groups: _Groups = ((0,),)) -> Instruction:
    return _emit(collectives.RankId(dst, groups))

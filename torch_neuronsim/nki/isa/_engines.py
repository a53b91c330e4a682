"""The functions of `nki.isa` for Tensor, Vector and Scalar."""

import enum
from collections.abc import Sequence

from ...machine.errors import warn
from ...machine.instruction import Engine, Instruction
from ...machine.isa import cross_partition, ranking, reduction, scalar, tensor, vector
from ...machine.isa.accumulator import ReduceCmd
from ...machine.memory import Memory, View
from ._common import _emit, _emit_reducing, _Name, _Op, _op, _Scalar

_ONLY_ON_GPSIMD = ("power", "rsqrt")


class matmul_perf_mode(enum.StrEnum):
    none = "none"
    double_row = "double_row"


def nc_matmul(
    dst: View,
    stationary: View,
    moving: View,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Sequence[int] = (),
    tile_size: Sequence[int] = (),
    perf_mode: matmul_perf_mode = matmul_perf_mode.none,
    name: _Name = None,
    *,
    rearranges: bool = False,
) -> Instruction:
    matmul = tensor.NcMatmul(dst, stationary, moving, is_stationary_onezero, is_moving_onezero, is_transpose)
    matmul.accumulate, matmul.rearranges = False if is_transpose else accumulate, rearranges or is_transpose
    matmul.tile_position, matmul.tile_size = tuple(tile_position), tuple(tile_size)
    matmul.double_row = perf_mode == "double_row"
    return _emit(matmul, name)


def nc_transpose(dst: View, data: View, engine: Engine = Engine.unknown, name: _Name = None) -> Instruction:
    if engine is Engine.unknown and (dst.memory is Memory.SBUF or data.memory is Memory.PSUM):
        engine = Engine.vector
    return _emit(tensor.NcTranspose(dst, data, engine=engine), name)


def tensor_copy(
    dst: View, src: View, engine: Engine = Engine.unknown, name: _Name = None, *, dtype: object = None
) -> Instruction:
    """`dtype` is left from a beta of AWS's, and that of dst holds."""
    return _emit(vector.TensorCopy(dst, src, engine=engine), name)


def memset(dst: View, value: float, engine: Engine = Engine.unknown, name: _Name = None) -> Instruction:
    return _emit(vector.Memset(dst, value, engine=engine), name)


def tensor_copy_predicated(
    dst: View, src: _Scalar, predicate: View, reverse_pred: bool = False, name: _Name = None
) -> Instruction:
    return _emit(vector.TensorCopyPredicated(dst, src, predicate, reverse_pred), name)


def tensor_tensor(
    dst: View, data1: View, data2: View, op: _Op, engine: Engine = Engine.unknown, name: _Name = None
) -> Instruction:
    instruction = vector.TensorTensor(dst, data1, data2, _op(op), engine=engine)
    if instruction.any_engine and instruction.prefers_gpsimd():
        instruction.engine = Engine.gpsimd
    return _emit(instruction, name)


def tensor_scalar(
    dst: View,
    data: View,
    op0: _Op,
    operand0: _Scalar | None,
    reverse0: bool = False,
    op1: _Op | None = None,
    operand1: _Scalar | None = None,
    reverse1: bool = False,
    engine: Engine = Engine.unknown,
    name: _Name = None,
) -> Instruction:
    first, second = _op(op0), None if _op(op1) == "bypass" else _op(op1)
    if engine is Engine.unknown and (first in _ONLY_ON_GPSIMD or second in _ONLY_ON_GPSIMD):
        engine = Engine.gpsimd
    # An operator with one argument ignores its operand, which may then be None.
    operand0, operand1 = 0 if operand0 is None else operand0, second and (0 if operand1 is None else operand1)
    instruction = _emit(
        vector.TensorScalar(dst, data, first, operand0, reverse0, second, operand1, reverse1, engine=engine),
        name,
    )
    for operand in (operand0, operand1):
        if type(operand) is View and operand.dtype in vector.HALVES:
            warn(
                instruction.site,
                f"a scalar operand is {operand.dtype}, and is widened here; AWS's reference asks for float32, so "
                "cast it",
            )
    return instruction


def scalar_tensor_tensor(
    dst: View,
    data: View,
    op0: _Op,
    operand0: _Scalar,
    op1: _Op,
    operand1: View,
    reverse0: bool = False,
    reverse1: bool = False,
    name: _Name = None,
    *,
    dtype: object = None,
) -> Instruction:
    """`dtype` is left from a beta of AWS's, and that of dst holds."""
    return _emit(
        vector.ScalarTensorTensor(dst, data, _op(op0), operand0, _op(op1), operand1, reverse0, reverse1), name
    )


def tensor_reduce(
    dst: View,
    op: _Op,
    data: View,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    name: _Name = None,
) -> Instruction:
    axes = tuple(each + data.ndim * (each < 0) for each in (axis if isinstance(axis, Sequence) else [axis]))
    return _emit(vector.TensorReduce(dst, _op(op), data, axes, negate), name)


def tensor_tensor_scan(
    dst: View,
    data0: View,
    data1: View,
    initial: _Scalar,
    op0: _Op,
    op1: _Op,
    reverse0: bool = False,
    reverse1: bool = False,
    name: _Name = None,
) -> Instruction:
    return _emit(
        vector.TensorTensorScan(dst, data0, data1, initial, _op(op0), _op(op1), reverse0, reverse1), name
    )


def reciprocal(dst: View, data: View, name: _Name = None) -> Instruction:
    return _emit(vector.Reciprocal(dst, data), name)


def tensor_scalar_reduce(
    dst: View,
    data: View,
    op0: _Op,
    operand0: _Scalar,
    reduce_op: _Op,
    reduce_res: View | None = None,
    reverse0: bool = False,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_init: _Scalar | None = None,
    reduce_res_negate: bool = False,
    name: _Name = None,
) -> Instruction:
    accumulation = (_op(reduce_op), reduce_res, reverse0, reduce_cmd, reduce_init, reduce_res_negate)
    return _emit_reducing(reduction.TensorScalarReduce(dst, data, _op(op0), operand0, *accumulation), name)


def tensor_scalar_cumulative(
    dst: View,
    src: View,
    op0: _Op,
    op1: _Op,
    imm0: _Scalar,
    imm1: _Scalar | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    name: _Name = None,
) -> Instruction:
    return _emit_reducing(
        reduction.TensorScalarCumulative(dst, src, _op(op0), _op(op1), imm0, imm1, reduce_cmd), name
    )


def select_reduce(
    dst: View,
    predicate: View,
    on_true: View,
    on_false: _Scalar,
    reduce_res: View | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    reduce_op: _Op = "maximum",
    reverse_pred: bool = False,
    name: _Name = None,
) -> Instruction:
    accumulation = (reduce_res, reduce_cmd, _op(reduce_op))
    return _emit_reducing(
        reduction.SelectReduce(dst, predicate, on_true, on_false, *accumulation, reverse_pred), name
    )


def range_select(
    dst: View,
    on_true_tile: View,
    comp_op0: _Op,
    comp_op1: _Op,
    bound0: View,
    bound1: View,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_res: View | None = None,
    reduce_op: _Op = "maximum",
    range_start: int = 0,
    on_false_value: float = reduction.FLOAT32_MIN,
    name: _Name = None,
) -> Instruction:
    tests, accumulation = (
        (_op(comp_op0), _op(comp_op1), bound0, bound1),
        (reduce_cmd, reduce_res, _op(reduce_op)),
    )
    return _emit_reducing(
        reduction.RangeSelect(dst, on_true_tile, *tests, *accumulation, range_start, on_false_value), name
    )


def exponential(
    dst: View,
    src: View,
    max_value: _Scalar = 0.0,
    reduce_res: View | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    reduce_init: _Scalar = 0.0,
    name: _Name = None,
) -> Instruction:
    return _emit_reducing(
        reduction.Exponential(dst, src, max_value, reduce_res, reduce_cmd, reduce_init), name
    )


def bn_stats(dst: View, data: View, name: _Name = None) -> Instruction:
    return _emit(reduction.BnStats(dst, data), name)


def bn_aggr(dst: View, data: View, name: _Name = None) -> Instruction:
    return _emit(reduction.BnAggr(dst, data), name)


def max8(dst: View, src: View, name: _Name = None) -> Instruction:
    return _emit(ranking.Max8(dst, src), name)


def nc_find_index8(dst: View, data: View, vals: View, name: _Name = None) -> Instruction:
    return _emit(ranking.NcFindIndex8(dst, data, vals), name)


def nc_match_replace8(
    dst: View, data: View, vals: View, imm: float, dst_idx: View | None = None, name: _Name = None
) -> Instruction:
    return _emit(ranking.NcMatchReplace8(dst, data, vals, imm, dst_idx), name)


def nc_stream_shuffle(dst: View, src: View, shuffle_mask: Sequence[int], name: _Name = None) -> Instruction:
    return _emit(cross_partition.NcStreamShuffle(dst, src, tuple(shuffle_mask)), name)


def activation(
    dst: View,
    op: _Op,
    data: View,
    bias: _Scalar | None = None,
    scale: _Scalar = 1.0,
    reduce_op: _Op | None = None,
    reduce_res: View | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    name: _Name = None,
) -> Instruction:
    return _emit_reducing(
        scalar.Activation(dst, _op(op), data, bias, scale, _op(reduce_op), reduce_res, reduce_cmd), name
    )


def activation_reduce(
    dst: View,
    op: _Op,
    data: View,
    reduce_op: _Op,
    reduce_res: View,
    bias: _Scalar | None = None,
    scale: _Scalar = 1.0,
    name: _Name = None,
) -> Instruction:
    """`activation` with `reduce_cmd.reset_reduce`."""
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, ReduceCmd.reset_reduce, name)


def activate2(
    dst: View,
    op: _Op,
    data: View,
    imm0: _Scalar,
    imm1: _Scalar,
    op0: _Op,
    op1: _Op,
    relu_param: _Scalar = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: _Op | None = None,
    reduce_res: View | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    name: _Name = None,
) -> Instruction:
    instruction = scalar.Activate2(dst, _op(op), data, imm1, imm0, _op(reduce_op), reduce_res, reduce_cmd)
    instruction.op0, instruction.op1 = _op(op0) or "bypass", _op(op1) or "bypass"
    instruction.relu_param, instruction.reverse0, instruction.reverse1 = relu_param, reverse0, reverse1
    return _emit_reducing(instruction, name)

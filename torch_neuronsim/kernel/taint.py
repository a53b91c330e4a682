"""How uninitialised values flow from an instruction's inputs to its results.

A taint has a number for each element of an operand: 0 for a real value, or that of the read which first met the stale
one. Where values decide what flows, as in a select or a gather, only what is certain is tainted.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..machine.instruction import Instruction
from ..machine.isa import (
    cross_partition,
    dma,
    gpsimd,
    indirect,
    mx,
    random,
    ranking,
    reduction,
    scalar,
    vector,
)
from ..machine.isa.accumulator import STARTING, ReduceCmd
from ..machine.isa.tensor import NcMatmul, NcTranspose
from ..machine.operators import BITWISE

Taint = np.ndarray
# By the names of operands. Those with only real values are left out.
Taints = Mapping[str, Taint]

CLEAN = np.zeros((1, 1), np.uint16)


def propagated(instruction: Instruction, inputs: Taints) -> Taints:
    """The taint of each operand that is written, in its shape."""
    results = _flow(instruction, inputs)
    shaped = {}
    for role, view in instruction.operands():
        if role.writes and (taint := results.get(role.name, CLEAN)).any():
            whole = (
                taint if taint.size == view.size else np.broadcast_to(taint, (view.shape[0], view.free_size))
            )
            shaped[role.name] = whole.reshape(view.shape)
    return shaped


def _rows(taint: Taint) -> Taint:
    return taint.reshape(len(taint), -1)


def _any(taints: Iterable[Taint]) -> Taint:
    return functools.reduce(np.maximum, map(_rows, taints), CLEAN)


def _both(inputs: Taints, first: str, second: str) -> Taint:
    return np.minimum(_rows(inputs.get(first, CLEAN)), _rows(inputs.get(second, CLEAN)))


def _only(inputs: Taints, *names: str) -> Taint:
    return _any(inputs[name] for name in names if name in inputs)


def _everywhere(instruction: Instruction, taint: Taint) -> Taints:
    return {role.name: taint for role, _ in instruction.operands()}


def _accumulated(instruction: Any, dst: Taint, inputs: Taints) -> Taints:
    command = getattr(instruction, "reduce_cmd", ReduceCmd.idle)
    total = _only(inputs, "reduce_init" if command in STARTING else "registers")
    if command not in (ReduceCmd.idle, ReduceCmd.reset):
        total = np.maximum(total, dst.max(1, keepdims=True))
    return {"dst": dst, "reduce_res": total, "registers": total}


@functools.singledispatch
def _flow(instruction: Instruction, inputs: Taints) -> Taints:
    """Without a rule, the results are tainted if all of an input is."""
    return _everywhere(instruction, _any(taint.min().reshape(1, 1) for taint in inputs.values()))


@_flow.register
def _elementwise(
    instruction: vector.TensorCopy
    | vector.TensorScalar
    | vector.ScalarTensorTensor
    | vector.Reciprocal
    | scalar.Activation
    | reduction.TensorScalarReduce
    | reduction.Exponential
    | gpsimd.GpsimdFunction
    | random.Dropout,
    inputs: Taints,
) -> Taints:
    return _accumulated(instruction, _only(inputs, *inputs.keys() - {"registers", "reduce_init"}), inputs)


@_flow.register
def _pairwise(instruction: vector.TensorTensor, inputs: Taints) -> Taints:
    """A zero masks an integer. It does not mask a float, which may be a NaN."""
    on_integers = not (instruction.data1.dtype.is_float or instruction.data2.dtype.is_float)
    may_mask = on_integers and (instruction.op == "multiply" or instruction.op in BITWISE)
    is_logical = instruction.op in ("logical_and", "logical_or")
    return {"dst": _both(inputs, "data1", "data2") if may_mask or is_logical else _any(inputs.values())}


@_flow.register
def _by_row(
    instruction: ranking.Max8 | ranking.NcFindIndex8 | reduction.BnStats | reduction.BnAggr, inputs: Taints
) -> Taints:
    return {"dst": _any(_rows(taint).max(1) for taint in inputs.values())}


@_flow.register
def _replacement(instruction: ranking.NcMatchReplace8, inputs: Taints) -> Taints:
    return {"dst": _only(inputs, "data"), "dst_idx": _only(inputs, "vals")}


@_flow.register
def _scan(instruction: vector.TensorTensorScan | reduction.TensorScalarCumulative, inputs: Taints) -> Taints:
    restarts = getattr(instruction, "reduce_cmd", None) in STARTING
    dst = np.maximum.accumulate(_only(inputs, *inputs.keys() - {"registers" * restarts}), axis=1)
    return {"dst": dst, "registers": dst[:, -1:]}


@_flow.register
def _reduce(instruction: vector.TensorReduce, inputs: Taints) -> Taints:
    return {"dst": inputs["data"].reshape(instruction.dst.size, -1).max(1)}


@_flow.register
def _partition_reduce(instruction: cross_partition.TensorPartitionReduce, inputs: Taints) -> Taints:
    return {"dst": inputs["data"].max(0)}


@_flow.register
def _predicated_copy(instruction: vector.TensorCopyPredicated, inputs: Taints) -> Taints:
    return {"dst": _any([_both(inputs, "dst", "src"), _only(inputs, "predicate")])}


@_flow.register
def _select(instruction: reduction.SelectReduce | reduction.RangeSelect, inputs: Taints) -> Taints:
    dst = _any([_both(inputs, "on_true", "on_false"), _only(inputs, "predicate", "bound0", "bound1")])
    return _accumulated(instruction, dst, inputs)


@_flow.register
def _affine_select(instruction: gpsimd.AffineSelect, inputs: Taints) -> Taints:
    return {"dst": _rows(inputs["on_true_tile"]) * _rows(instruction.kept().numpy())}


@_flow.register
def _shuffle(instruction: cross_partition.NcStreamShuffle, inputs: Taints) -> Taints:
    dst, moves = (
        np.zeros((instruction.dst.shape[0], instruction.dst.free_size), np.uint16),
        instruction.moves(),
    )
    dst[list(moves)] = _rows(inputs["src"])[list(moves.values())]
    return {"dst": dst}


@_flow.register
def _gather(instruction: gpsimd.NcNGather, inputs: Taints) -> Taints:
    return {"dst": _any([_only(inputs, "indices"), _only(inputs, "data").min(1)])}


@_flow.register
def _transpose(instruction: NcTranspose, inputs: Taints) -> Taints:
    return {"dst": _rows(inputs["data"]).T}


@_flow.register
def _matmul(instruction: NcMatmul, inputs: Taints) -> Taints:
    """An operand of ones and zeros picks rows of the other."""
    rows, columns = instruction.dst.shape[0], instruction.dst.free_size
    taints = [_only(inputs, "dst")]
    if (stationary := inputs.get("stationary")) is not None:
        stationary = stationary.reshape(-1, rows).T
        picks = instruction.is_moving_onezero or instruction.is_transpose
        is_transposed = instruction.is_transpose and stationary.shape[1] == columns
        taints.append(stationary if is_transposed else stationary.min(1) if picks else stationary.max(1))
    if (moving := inputs.get("moving")) is not None:
        moving = moving.reshape(-1, columns)
        taints.append((moving.min(0) if instruction.is_stationary_onezero else moving.max(0))[None])
    return {"dst": _any(taints)}


@_flow.register
def _mx_matmul(instruction: mx.NcMatmulMx, inputs: Taints) -> Taints:
    used, names = mx.scale_partitions(instruction.moving.shape[0]), ("stationary", "moving")
    scales = {name: inputs[key][used] for name in names if (key := f"{name}_scale") in inputs}
    return {"dst": _any(_matmul(instruction, each)["dst"] for each in (inputs, scales))}


@_flow.register
def _quantize(instruction: mx.QuantizeMx, inputs: Taints) -> Taints:
    """One stale value spoils its block's scale, and so the block."""
    blocks = inputs["src"].reshape(-1, mx.BLOCK_PARTITIONS, instruction.dst.free_size, 4).max((1, 3))
    return {"dst": blocks.repeat(mx.BLOCK_PARTITIONS, 0)}


@_flow.register(dma.DmaCopy)
@_flow.register(dma.DmaSum)
def _transfer(instruction: Instruction, inputs: Taints) -> Taints:
    return {"dst": _any(taint.ravel() for taint in inputs.values())}


@_flow.register
def _dma_transpose(instruction: dma.DmaTranspose, inputs: Taints) -> Taints:
    return {"dst": inputs["src"].swapaxes(0, -1)}


@_flow.register
def _dma_gather(instruction: indirect.DmaGather, inputs: Taints) -> Taints:
    count = instruction.index.size
    in_every_row = CLEAN if instruction.skips else _only(inputs, "src").min(0, keepdims=True)
    added_to = inputs["dst"].reshape(count, -1) if "dst" in inputs else CLEAN
    dst = _any([in_every_row, added_to, _only(inputs, "index")])
    return {"dst": np.broadcast_to(dst, (count, instruction.dst.size // count))}


@_flow.register
def _dma_scatter(instruction: indirect.DmaScatter, inputs: Taints) -> Taints:
    """No one row of the table is certain to be hit."""
    return {"dst": _only(inputs, "dst").min().reshape(1, 1)}


def escaping(instruction: Instruction, inputs: Taints) -> int:
    """A taint that takes effect where it cannot be followed: in some row of a table, or in the state of the core."""
    if isinstance(instruction, indirect.DmaScatter):
        names = ["index"] if instruction.skips else ["index", "src"]
    elif isinstance(instruction, dma.DevicePrint) or any(role.writes for role, _ in instruction.operands()):
        names = []
    else:
        names = list(inputs)
    return max((int(inputs[name].max()) for name in names if name in inputs), default=0)

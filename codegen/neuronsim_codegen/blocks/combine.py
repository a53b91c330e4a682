"""Joins two instructions into one, where the hardware has a form that does both in a single pass.

    t = x * s;  y = exp(t)    ->   y = activation(exp, x, scale=s)
    t = x * s;  y = t + z     ->   y = scalar_tensor_tensor(x, multiply, s, add, z)
    y = exp(x);  s = sum(y)   ->   y = activation(exp, x, reduce_res=s)

Only an fp32 intermediate is removed, so no rounding is lost. What a user wrote in `nki.isa` stays as it is.
"""

from dataclasses import replace

from torch_neuronsim.compiler.context import BlockContext
from torch_neuronsim.machine.dtypes import float32
from torch_neuronsim.machine.instruction import Engine, Instruction
from torch_neuronsim.machine.isa.accumulator import ReduceCmd
from torch_neuronsim.machine.isa.scalar import Activation
from torch_neuronsim.machine.isa.vector import (
    Memset,
    ScalarTensorTensor,
    TensorCopy,
    TensorReduce,
    TensorScalar,
    TensorTensor,
)
from torch_neuronsim.machine.memory import Memory, Tile, View, new_tile
from torch_neuronsim.machine.program import Block
from torch_neuronsim.machine.targets import Target

from .uses import Uses

_Elementwise = Activation | ScalarTensorTensor | TensorCopy | TensorScalar | TensorTensor
# Joining keeps the first instruction's inputs alive until the second, so only near neighbours join.
_FURTHEST = 6


def combine(block: Block, context: BlockContext) -> None:
    uses = Uses(block)
    slots = [[instruction] for instruction in block.instructions]
    for position, second in enumerate(block.instructions):
        if not isinstance(second, _Elementwise | TensorReduce) or second.as_written or second.stale:
            continue
        for role, view in second.operands():
            source = uses.only_writer(view) if role.reads else None
            if source is None or not 0 < position - source <= _FURTHEST or not slots[source]:
                continue
            first = slots[source][-1]
            if not isinstance(first, _Elementwise) or first.as_written or first.stale or first.dst != view:
                continue
            if isinstance(second, TensorReduce):
                if uses.only_writer(second.dst) == position and _absorb_sum(first, second):
                    slots[position] = []
            elif _is_removable(first, source, uses) and (
                joined := _join(first, second, role.name, context.target)
            ):
                joined[-1].site, joined[-1].checked = second.site, second.checked
                slots[source], slots[position] = slots[source][:-1], joined
                break
    block.instructions[:] = [instruction for slot in slots for instruction in slot]


def _is_removable(first: Instruction, position: int, uses: Uses) -> bool:
    """Whether its result has one reader, and its inputs will still be there for that reader."""
    (_, dst), *others = first.operands()
    unchanged = all(not role.writes and uses.is_settled(view, position) for role, view in others)
    return (
        unchanged and not any(_is_pinned(view) for _, view in others) and len(uses.readers[dst.storage]) == 1
    )


def _is_pinned(view: View) -> bool:
    """Whether another tile may be written over it."""
    return isinstance(view.storage, Tile) and view.storage.pinned


def _absorb_sum(first: Instruction, reduction: TensorReduce) -> bool:
    plain = (
        reduction.op == "add"
        and not reduction.negate
        and reduction.dst.free_size == 1
        and reduction.data.dtype is float32
    )
    if plain and isinstance(first, Activation) and first.reduce_res is None:
        first.reduce_op, first.reduce_res, first.reduce_cmd = "add", reduction.dst, ReduceCmd.reset_reduce
        return True
    return False


def _join(first: _Elementwise, second: Instruction, operand: str, target: Target) -> list[Instruction] | None:
    middle = first.operands()[0][1]
    if isinstance(second, TensorCopy):
        exact = middle.dtype is second.dst.dtype or (
            middle.dtype is float32 and not isinstance(first, TensorCopy)
        )
        reachable = first.engine != Engine.gpsimd or second.dst.memory is Memory.SBUF
        return (
            [replace(first, dst=second.dst)]
            if exact and reachable and middle.shape == second.dst.shape
            else None
        )
    if not (isinstance(first, TensorScalar) and first.engine == Engine.vector and middle.dtype is float32):
        return None
    if isinstance(second, Activation) and operand == "data" and second.scale == 1 and second.bias is None:
        return as_activation(first, second, target)
    if first.op1 is not None or second.engine != Engine.vector:
        return None
    if isinstance(second, TensorScalar) and operand == "data" and second.op1 is None:
        return [
            replace(first, dst=second.dst, op1=second.op0, operand1=second.operand0, reverse1=second.reverse0)
        ]
    if isinstance(second, TensorTensor):
        other = second.data2 if operand == "data1" else second.data1
        if not first.data.memory is other.memory is Memory.PSUM:
            stage = first.data, first.op0, first.operand0
            return [
                ScalarTensorTensor(second.dst, *stage, second.op, other, first.reverse0, operand == "data2")
            ]
    return None


def as_activation(affine: TensorScalar, then: Activation, target: Target) -> list[Instruction] | None:
    """`then` with a multiply and an add as its scale and bias, after whatever must prepare the bias."""
    stages = [(affine.op0, affine.operand0, affine.reverse0), (affine.op1, affine.operand1, affine.reverse1)]
    scale = stages.pop(0)[1] if affine.op0 == "multiply" else 1.0
    (op, bias, reverse), *rest = [stage for stage in stages if stage[0]] or [("add", None, False)]
    if (
        rest
        or not (op == "add" or (op == "subtract" and not reverse))
        or (then.op == "reciprocal" and bias is not None)
    ):
        return None
    before: list[Instruction] = []
    column = new_tile((then.dst.shape[0], 1), float32, Memory.SBUF)
    if isinstance(bias, View) and op == "subtract":
        before, bias = (
            [TensorScalar(column, bias, "multiply", -1.0, site=affine.site, stale=affine.stale)],
            column,
        )
    elif bias is not None and not isinstance(bias, View):
        bias = -bias if op == "subtract" else bias
        if target.generation < 3:
            before, bias = [Memset(column, bias, site=affine.site)], column
    assert scale is not None
    return [*before, replace(then, data=affine.data, scale=scale, bias=bias)]

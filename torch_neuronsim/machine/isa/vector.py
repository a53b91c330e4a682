"""The Vector engine. Some of these instructions can be sent to Scalar or GpSimd instead."""

from dataclasses import dataclass

import torch

from .. import dtypes
from ..instruction import (
    MIN_INTERVAL,
    ON_CHIP,
    Engine,
    Generators,
    Instruction,
    Meaning,
    reads,
    require,
    require_same_extent,
    require_scalar,
    updates,
    writes,
)
from ..memory import Memory, View
from ..operators import ARITHMETIC, FOLDS, GPSIMD_ARITHMETIC, Function
from ..targets import Target
from .gpsimd import GPSIMD_SETUP_CYCLES

_HALVES = (dtypes.bfloat16, dtypes.float16)


def _operators(engine: Engine) -> dict[str, Function]:
    return GPSIMD_ARITHMETIC if engine is Engine.gpsimd else ARITHMETIC


def _require_operators(engine: Engine, *names: str | None) -> None:
    for name in names:
        if name is not None and name not in _operators(engine):
            require(False, f"the {engine} engine has no operator {name!r}; it has {list(_operators(engine))}")


def _streaming_cycles(instruction: Instruction, dst: View, src: View, target: Target) -> float:
    """One element a cycle, or two or four in the 16-bit modes of v3 and later."""
    count = dst.free_size
    if instruction.engine is Engine.gpsimd:
        return GPSIMD_SETUP_CYCLES + 4 * count
    gain = 1
    if target.generation >= 3 and dst.dtype in _HALVES and src.dtype in _HALVES:
        if instruction.engine is Engine.scalar:
            gain = 2 if target.generation >= 4 else 1
        else:
            in_sbuf = dst.memory is src.memory is Memory.SBUF
            gain = 2 ** (in_sbuf + (dst.strides[-1] == src.strides[-1] == 1))
    return max(MIN_INTERVAL, count / gain)


def as_scalar(operand: View | float | None) -> torch.Tensor | None:
    """A constant as the engine holds it; None for a [P, 1] tile, which comes with each run."""
    return (
        None
        if operand is None or isinstance(operand, View)
        else torch.tensor(float(operand), dtype=torch.float32)
    )


def along(column: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A [P, 1] tile, shaped to broadcast over the free axes of `like`."""
    return column if column.dim() == like.dim() else column.reshape(-1, *[1] * (like.dim() - 1))


def shaped(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.shape == like.shape else tensor.reshape(like.shape)


@dataclass(eq=False, repr=False)
class TensorTensor(Instruction):
    """dst = data1 op data2."""

    name = "tensor_tensor"
    engines = (Engine.vector, Engine.gpsimd)

    dst: View = writes(ON_CHIP)
    data1: View = reads(ON_CHIP)
    data2: View = reads(ON_CHIP)
    op: str = "add"

    def check(self, target: Target) -> None:
        require_same_extent(self.dst, self.data1, self.data2)
        _require_operators(self.engine, self.op)
        both_in_psum = self.data1.memory is self.data2.memory is Memory.PSUM
        require(not both_in_psum, "both inputs are in PSUM; copy one to SBUF first")

    def cycles(self, target: Target) -> float:
        count, views = self.dst.free_size, (self.dst, self.data1, self.data2)
        if self.engine is Engine.gpsimd:
            return GPSIMD_SETUP_CYCLES + target.gpsimd_function_cycles * count
        if target.generation >= 3:
            packed = all(view.dtype in _HALVES for view in views)
        else:
            packed = self.op in ("add", "subtract", "multiply") and all(
                view.dtype is dtypes.bfloat16 and view.is_contiguous for view in views
            )
        two_ports = Memory.PSUM in (self.data1.memory, self.data2.memory)
        return max(MIN_INTERVAL, count if packed or two_ports else 2 * count)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        op = _operators(self.engine)[self.op]
        return self.in_lanes(lambda dst, x, y: op(shaped(x, dst), shaped(y, dst), out=dst), generators)


@dataclass(eq=False, repr=False)
class TensorScalar(Instruction):
    """dst = (data op0 operand0) op1 operand1. Each operand is a constant or a [P, 1] tile."""

    name = "tensor_scalar"
    engines = (Engine.vector, Engine.scalar, Engine.gpsimd)

    dst: View = writes(ON_CHIP)
    data: View = reads(ON_CHIP)
    op0: str = "add"
    operand0: View | float = reads(ON_CHIP, 0.0)
    reverse0: bool = False
    op1: str | None = None
    operand1: View | float | None = reads(ON_CHIP, None)
    reverse1: bool = False

    def check(self, target: Target) -> None:
        require_same_extent(self.dst, self.data)
        for scalar in (self.operand0, self.operand1):
            require_scalar(scalar, self.dst)
            require(
                not isinstance(scalar, View) or scalar.dtype is dtypes.float32, "a scalar must be float32"
            )
        _require_operators(self.engine, self.op0, self.op1)
        if self.engine is Engine.scalar:
            forms = (("multiply", None), ("add", None), ("multiply", "add"))
            require(
                target.generation >= 3 and (self.op0, self.op1) in forms,
                "the scalar engine only multiplies and then adds, from v3 on; use the vector engine",
            )

    def cycles(self, target: Target) -> float:
        return _streaming_cycles(self, self.dst, self.data, target)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        written = ((self.op0, self.operand0, self.reverse0), (self.op1, self.operand1, self.reverse1))
        stages = [(_operators(self.engine)[op], as_scalar(s), reverse) for op, s, reverse in written if op]

        def apply(dst: torch.Tensor, data: torch.Tensor, *columns: torch.Tensor) -> None:
            x, tiles = shaped(data, dst), iter(columns)
            for op, constant, reverse in stages:
                scalar = along(next(tiles), dst) if constant is None else constant
                x = op(scalar, x, out=dst) if reverse else op(x, scalar, out=dst)

        return self.in_lanes(apply, generators)


@dataclass(eq=False, repr=False)
class ScalarTensorTensor(Instruction):
    """dst = (data op0 operand0) op1 operand1. operand0 is a constant or a [P, 1] tile, operand1 a tile."""

    name = "scalar_tensor_tensor"
    engines = (Engine.vector,)

    dst: View = writes(ON_CHIP)
    data: View = reads(ON_CHIP)
    op0: str = "multiply"
    operand0: View | float = reads(ON_CHIP, 1.0)
    op1: str = "add"
    operand1: View = reads(ON_CHIP, None)
    reverse0: bool = False
    reverse1: bool = False

    def check(self, target: Target) -> None:
        require_same_extent(self.dst, self.data, self.operand1)
        require_scalar(self.operand0, self.dst)
        _require_operators(self.engine, self.op0, self.op1)
        both_in_psum = self.data.memory is self.operand1.memory is Memory.PSUM
        require(not both_in_psum, "both inputs are in PSUM; copy one to SBUF first")

    def cycles(self, target: Target) -> float:
        count = self.dst.free_size
        in_bf16 = self.data.dtype is self.operand1.dtype is dtypes.bfloat16
        packed = in_bf16 and (self.op0, self.op1) == ("subtract", "multiply") and count % 2 == 0
        return max(MIN_INTERVAL, count if packed else 2 * count)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        op0, op1, constant = ARITHMETIC[self.op0], ARITHMETIC[self.op1], as_scalar(self.operand0)
        order0, order1 = (-1 if reverse else 1 for reverse in (self.reverse0, self.reverse1))

        def apply(dst: torch.Tensor, data: torch.Tensor, *operands: torch.Tensor) -> None:
            scalar = along(operands[0], dst) if constant is None else constant
            first = op0(*(shaped(data, dst), scalar)[::order0]).float()
            op1(*(first, shaped(operands[-1], dst))[::order1], out=dst)

        return self.in_lanes(apply, generators)


@dataclass(eq=False, repr=False)
class TensorReduce(Instruction):
    """Fold the last free axes of data. There is no fold across partitions."""

    name = "tensor_reduce"
    engines = (Engine.vector,)

    dst: View = writes(ON_CHIP)
    op: str = "add"
    data: View = reads(ON_CHIP, None)
    axis: int | tuple[int, ...] = 1
    negate: bool = False
    keepdims: bool = False

    @property
    def _axes(self) -> list[int]:
        return sorted([self.axis] if isinstance(self.axis, int) else self.axis)

    def check(self, target: Target) -> None:
        first = self._axes[0]
        require(self.op in FOLDS, f"{self.op!r} cannot fold; use one of {list(FOLDS)}")
        require(
            first > 0 and self._axes == list(range(first, self.data.ndim)), "only the last free axes fold"
        )
        require_same_extent(self.dst, self.data[(slice(None),) * first + (0,) * len(self._axes)])

    def cycles(self, target: Target) -> float:
        packed = self.dst.dtype is self.data.dtype is dtypes.bfloat16 and self.op in ("add", "maximum")
        return max(MIN_INTERVAL, self.data.free_size / (2 if packed else 1))

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        fold, first, negate = FOLDS[self.op], self._axes[0], self.negate

        def reduce(dst: torch.Tensor, data: torch.Tensor) -> None:
            folded = fold(data.flatten(first), -1, keepdim=True)
            dst.copy_(shaped(folded.neg_() if negate else folded, dst))

        return self.in_lanes(reduce, generators)


@dataclass(eq=False, repr=False)
class TensorTensorScan(Instruction):
    """dst[i] = (data0[i] op0 dst[i - 1]) op1 data1[i], where dst[-1] is `initial`."""

    name = "tensor_tensor_scan"
    engines = (Engine.vector,)

    dst: View = writes(ON_CHIP)
    data0: View = reads(ON_CHIP)
    data1: View = reads(ON_CHIP)
    initial: View | float = reads(ON_CHIP)
    op0: str = "multiply"
    op1: str = "add"
    reverse0: bool = False
    reverse1: bool = False

    def check(self, target: Target) -> None:
        require_same_extent(self.dst, self.data0, self.data1)
        require_scalar(self.initial, self.dst)
        _require_operators(self.engine, self.op0, self.op1)

    def cycles(self, target: Target) -> float:
        return max(MIN_INTERVAL, 2 * self.dst.free_size)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        op0, op1, constant = ARITHMETIC[self.op0], ARITHMETIC[self.op1], as_scalar(self.initial)
        order0, order1 = (-1 if reverse else 1 for reverse in (self.reverse0, self.reverse1))
        neutral, running = _RUNNING.get((self.op0, self.op1), (0.0, None))

        def scan(dst: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *column: torch.Tensor) -> None:
            a, b = a.flatten(1), b.flatten(1)
            carried = column[0].flatten() if constant is None else constant.expand(len(a))
            if running and bool((a == neutral).all()):
                result = running(torch.cat([carried[:, None], b], 1), 1)[:, 1:]
            else:
                steps = []
                for x, y in zip(a.unbind(1), b.unbind(1), strict=True):
                    carried = op1(*(op0(*(x, carried)[::order0]), y)[::order1]).float()
                    steps.append(carried)
                result = torch.stack(steps, 1)
            dst.copy_(shaped(result, dst))

        return self.in_lanes(scan, generators)


# Where data0 holds only op0's neutral element, the scan is a running fold, which needs no Python loop.
_RUNNING: dict[tuple[str, str], tuple[float, Function | None]] = {
    ("multiply", "add"): (1.0, torch.cumsum),
    ("multiply", "multiply"): (1.0, torch.cumprod),
    ("multiply", "maximum"): (1.0, lambda x, axis: torch.cummax(x, axis).values),
    ("multiply", "minimum"): (1.0, lambda x, axis: torch.cummin(x, axis).values),
}


@dataclass(eq=False, repr=False)
class Reciprocal(Instruction):
    """dst = 1 / data, over the whole range of fp32."""

    name = "reciprocal"
    engines = (Engine.vector,)

    dst: View = writes(ON_CHIP)
    data: View = reads(ON_CHIP)

    def check(self, target: Target) -> None:
        require_same_extent(self.dst, self.data)

    def cycles(self, target: Target) -> float:
        return max(MIN_INTERVAL, 8 * self.dst.free_size)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return self.in_lanes(lambda dst, x: torch.reciprocal(shaped(x, dst), out=dst), generators)


@dataclass(eq=False, repr=False)
class TensorCopy(Instruction):
    """dst = src: the same bits for equal dtypes, otherwise through fp32. v2's Scalar always goes through."""

    name = "tensor_copy"
    engines = (Engine.vector, Engine.scalar, Engine.gpsimd)

    dst: View = writes(ON_CHIP)
    src: View = reads(ON_CHIP)

    def check(self, target: Target) -> None:
        require_same_extent(self.dst, self.src)

    def cycles(self, target: Target) -> float:
        return _streaming_cycles(self, self.dst, self.src, target)

    def moved(self, target: Target) -> View | None:
        damaged = self.engine is Engine.scalar and target.generation < 3 and not self.src.dtype.is_float
        return self.src if self.src.dtype is self.dst.dtype and not damaged else None

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return self.copying(self.src, self.moved(target) is not None, generators)


@dataclass(eq=False, repr=False)
class TensorCopyPredicated(Instruction):
    """dst = src where the predicate is nonzero (zero, if reversed); elsewhere dst stays."""

    name = "tensor_copy_predicated"
    engines = (Engine.vector,)

    dst: View = updates(ON_CHIP)
    src: View | float = reads(ON_CHIP)
    predicate: View = reads(ON_CHIP)
    reverse_pred: bool = False

    def check(self, target: Target) -> None:
        require_same_extent(self.dst, *(view for _, view in self.operands()))
        unsigned = (dtypes.bool_, dtypes.uint8, dtypes.uint16, dtypes.uint32)
        require(self.predicate.dtype in unsigned, "the predicate must be an unsigned integer")
        require(
            not isinstance(self.src, View) or self.src.dtype is self.dst.dtype, "src must have dst's dtype"
        )

    def cycles(self, target: Target) -> float:
        two_ports = any(view.memory is Memory.PSUM for _, view in self.operands()[1:])
        return max(MIN_INTERVAL, self.dst.free_size * (1 if two_ports else 2))

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        constant = None if isinstance(self.src, View) else _stored(self.src, self.dst.dtype)
        test = torch.eq if self.reverse_pred else torch.ne

        def select(dst: torch.Tensor, *operands: torch.Tensor) -> None:
            src = shaped(operands[0], dst) if constant is None else constant
            torch.where(shaped(test(operands[-1], 0), dst), src, dst, out=dst)

        return select


def _stored(value: float, dtype: dtypes.DType) -> torch.Tensor:
    stored = torch.empty((), dtype=dtype.storage)
    if dtype.is_float:
        dtypes.narrow(stored, torch.tensor(float(value), dtype=torch.float32), dtype)
        return stored
    return stored.fill_(value)


@dataclass(eq=False, repr=False)
class Memset(Instruction):
    """Fill dst with a constant."""

    name = "memset"
    engines = (Engine.vector, Engine.gpsimd)

    dst: View = writes(ON_CHIP)
    value: float = 0

    def cycles(self, target: Target) -> float:
        packed = self.value == 0 and self.dst.dtype in _HALVES
        return max(MIN_INTERVAL, self.dst.free_size / (2 if packed else 1))

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        value = _stored(self.value, self.dst.dtype)
        return lambda dst: dst.fill_(value)


@dataclass(eq=False, repr=False)
class SetRngSeed(Instruction):
    """Start Vector's generator from one 32-bit value."""

    name = "set_rng_seed"
    uses_generator = True
    engines = (Engine.vector,)

    src_seeds: View = reads(ON_CHIP)

    def check(self, target: Target) -> None:
        require(self.src_seeds.size == 1 and not self.src_seeds.dtype.is_float, "a seed is one integer")

    def cycles(self, target: Target) -> float:
        return MIN_INTERVAL

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return lambda seed: generators.values.manual_seed(int(seed) & 0xFFFFFFFF)


@dataclass(eq=False, repr=False)
class Rng(Instruction):
    """32 random bits for each element, of which dst keeps the low ones. The stream is not the chip's."""

    name = "rng"
    uses_generator = True
    engines = (Engine.vector,)

    dst: View = writes(ON_CHIP)

    def check(self, target: Target) -> None:
        require(not self.dst.dtype.is_float, "dst must be an integer")

    def cycles(self, target: Target) -> float:
        return max(MIN_INTERVAL, self.dst.free_size)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return lambda dst: dst.copy_(torch.randint(1 << 32, dst.shape, generator=generators.values))

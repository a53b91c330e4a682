"""The Tensor engine: a 128 x 128 array that multiplies from SBUF into PSUM."""

from dataclasses import dataclass, field

import torch

from .. import dtypes
from ..instruction import (
    MIN_INTERVAL,
    PSUM,
    SBUF,
    Engine,
    Generators,
    Instruction,
    Meaning,
    reads,
    require,
    writes,
)
from ..memory import View
from ..targets import PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS, Target


def _require_within_banks(dst: View, target: Target) -> None:
    banks = PSUM_BANKS if target.generation >= 4 else 1
    start, stop = dst.byte_range()
    covered = (stop - 1) // PSUM_BANK_BYTES - start // PSUM_BANK_BYTES + 1
    require(
        covered <= banks,
        f"dst covers {covered} PSUM banks and {target.name} allows {banks}; use at most "
        f"{banks * PSUM_BANK_BYTES // 4} columns",
    )


@dataclass(eq=False, repr=False)
class NcMatmul(Instruction):
    """dst[M, N] = stationary[K, M]^T @ moving[K, N], summed in fp32, and added to dst if `accumulate`."""

    name = "nc_matmul"
    engines = (Engine.tensor,)

    dst: View = writes(PSUM)
    stationary: View = reads(SBUF)
    moving: View = reads(SBUF)
    is_stationary_onezero: bool = False
    is_moving_onezero: bool = False
    accumulate: bool | None = field(default=None, kw_only=True)
    # Ours: a transpose or a broadcast done by multiplying, which adds nothing to the model's FLOPs.
    rearranges: bool = field(default=False, kw_only=True)

    @property
    def flops(self) -> int:
        return 0 if self.rearranges else 2 * self.moving.shape[0] * self.dst.size

    def check(self, target: Target) -> None:
        stationary, moving = self.stationary, self.moving
        rows, columns = stationary.free_size, moving.free_size
        require(rows <= PARTITIONS, f"stationary has {rows} columns and the array {PARTITIONS}; split it")
        if stationary.shape[0] != moving.shape[0] or (self.dst.shape[0], self.dst.free_size) != (
            rows,
            columns,
        ):
            require(False, f"{stationary.shape}^T @ {moving.shape} does not give dst's {self.dst.shape}")
        require(self.dst.dtype is dtypes.float32, "dst must be float32")
        require(stationary.dtype.is_float and moving.dtype.is_float, "the array takes no integers; cast them")
        require(
            (stationary.dtype.itemsize == 4) == (moving.dtype.itemsize == 4),
            "a 32-bit operand pairs only with another; cast one of them",
        )
        _require_within_banks(self.dst, target)

    def cycles(self, target: Target) -> float:
        # The next stationary loads behind this multiply, so the slower of the two sets the pace.
        wide = 2 if self.is_stationary_onezero or self.is_moving_onezero else 4
        passes = wide if dtypes.float32 in (self.stationary.dtype, self.moving.dtype) else 1
        return passes * max(min(MIN_INTERVAL, self.stationary.free_size), self.moving.free_size)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        # Operands may come with more than one axis ahead of their free axes: all of those are summed over.
        rows, columns, accumulate = self.dst.shape[0], self.dst.free_size, self.accumulate

        def multiply(dst: torch.Tensor, stationary: torch.Tensor, moving: torch.Tensor) -> None:
            left, right = stationary.reshape(-1, rows).t(), moving.reshape(-1, columns)
            if dst.dim() > 2:
                product = torch.mm(left, right).view(dst.shape)
                dst.add_(product) if accumulate else dst.copy_(product)
            elif accumulate:
                dst.addmm_(left, right)
            elif len(right) == 1:
                torch.mul(left, right, out=dst)
            else:
                torch.mm(left, right, out=dst)

        return self.in_lanes(multiply, generators)


@dataclass(eq=False, repr=False)
class NcTranspose(Instruction):
    """dst = data^T. Before v3 it is a matmul with an identity, so a NaN or Inf spreads along its row."""

    name = "nc_transpose"
    engines = (Engine.tensor,)

    dst: View = writes(PSUM)
    data: View = reads(SBUF)

    def check(self, target: Target) -> None:
        require(
            self.data.ndim == 2 and self.dst.shape == self.data.shape[::-1], "dst is not data's transpose"
        )
        require(self.data.dtype.is_float, "the array takes no integers; cast them")
        expected = transposed_dtype(self.data.dtype, target)
        require(self.dst.dtype is expected, f"on {target.name} dst must be {expected}")
        _require_within_banks(self.dst, target)

    def cycles(self, target: Target) -> float:
        passes = 1 if self.data.dtype is not dtypes.float32 else 2 if target.generation >= 3 else 4
        return passes * max(self.data.shape[0], min(MIN_INTERVAL, self.data.shape[1]))

    def moved(self, target: Target) -> View | None:
        exact = target.generation >= 3 and self.dst.dtype is self.data.dtype
        return self.data.permute((1, 0)) if exact else None

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        if self.moved(target):
            return lambda dst, data: dst.copy_(data.t())

        def through_identity(dst: torch.Tensor, data: torch.Tensor) -> None:
            if target.generation >= 3 or data.sum().isfinite():
                dst.copy_(data.t())
            else:
                torch.mm(data.t(), torch.eye(len(data), dtype=torch.float32), out=dst)

        return self.in_lanes(through_identity, generators)


def transposed_dtype(dtype: dtypes.DType, target: Target) -> dtypes.DType:
    """The dtype in which a transpose leaves its data in PSUM."""
    return dtype if target.generation >= 3 and dtype.itemsize > 1 else dtypes.float32

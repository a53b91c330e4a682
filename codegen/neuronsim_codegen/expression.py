"""The expression IR that lowerings build: values on tiles, with PyTorch's meaning for their dtypes.

Floats are computed in fp32 on Vector and Scalar. Integers go to GpSimd, where they are exact and wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from torch_neuronsim._torch import unset_fake_temporarily
from torch_neuronsim.machine import dtypes
from torch_neuronsim.machine.dtypes import DType, bool_, float32, int32, int64
from torch_neuronsim.machine.operators import COMPARISONS

_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), "logical_and"),
    "bitwise_xor": "logical_xor",
}


def _operator(name: str, reverse: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: binary(name, *((other, self) if reverse else (self, other)))


@dataclass(frozen=True, eq=False)
class Value:
    """A call in the generated source, on other values and on literals.

    `op` is the callee. One that starts with a dot is a method of the tile being computed, and "constant"
    and "product" are no calls. A value is `per_row` if it cannot vary along a row.
    """

    op: str
    args: tuple[Any, ...]
    dtype: DType
    per_row: bool = False
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def constant(self) -> Any:
        """The number, or the sympy expression in sizes, of a constant. None for any other value."""
        return self.args[0] if self.op == "constant" else None

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_float and self.dtype is not bool_

    __add__, __radd__ = _operator("add"), _operator("add", reverse=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reverse=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reverse=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    eq, ne = _operator("equal"), _operator("not_equal")
    maximum, minimum = _operator("maximum"), _operator("minimum")

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        if self.dtype.is_float:
            return activation("abs", self)
        return self.maximum(-self) if self.dtype.storage.is_signed else self

    def __invert__(self) -> Value:
        return self.eq(0) if self.dtype is bool_ else self ^ -1

    def __truediv__(self, other: Operand) -> Value:
        """By a reciprocal, which is fast and may be off in the last bit."""
        return self * reciprocal(lift(other, self.dtype))

    def __rtruediv__(self, other: Operand) -> Value:
        return reciprocal(self) if other == 1 else reciprocal(self) * other

    def __bool__(self) -> bool:
        raise TypeError("a value on the device has no truth at compile time; use where()")

    def to(self, dtype: DType) -> Value:
        """Convert as PyTorch does: floats truncate, integers wrap, and anything nonzero is True."""
        if dtype is self.dtype:
            return self
        if isinstance(self.constant, int | float) and dtype in dtypes.FROM_TORCH.values():
            return constant(self.constant, dtype)
        if dtype is bool_:
            return self.ne(0)
        if self.dtype is int64 or not dtype.is_float:
            return exact("convert", self, dtype=dtype)
        return call("nl.copy", self, dtype=dtype)

    def rounded(self, dtype: DType) -> Value:
        """Like `to`, for a value that nothing else uses: its instruction narrows on the way out, for free."""
        casts_on_write = self.op.startswith("nl.") and self.op != "nl.where" and self.dtype is float32
        return replace(self, dtype=dtype) if casts_on_write and dtype.is_float else self.to(dtype)

    def reduce(self, op: str) -> Value:
        """Reduce each row by add, multiply, maximum or minimum."""
        return Value(".reduce", (op, self), float32 if self.dtype.is_float else self.dtype, per_row=True)

    def scan(self, op: str) -> Value:
        """The running reduction along each row."""
        return Value(".scan", (op, self), float32 if self.dtype.is_float else self.dtype)


Operand = Value | int | float


def lift(operand: Any, dtype: DType) -> Value:
    return operand if isinstance(operand, Value) else Value("constant", (operand,), dtype, per_row=True)


def constant(number: Any, dtype: DType) -> Value:
    """A number, or an expression in sizes, as a tensor of the dtype would hold it."""
    if isinstance(number, sympy.Expr):
        own = int64 if number.is_integer else float32
        is_held_as_it_is = dtype is float32 or (own is int64 and dtype in (int32, int64))
        return lift(number, dtype) if is_held_as_it_is else lift(number, own).to(dtype)
    if isinstance(number, int | float) and dtype in dtypes.FROM_TORCH.values():
        with unset_fake_temporarily():
            is_real = isinstance(number, float) or dtype.is_float
            held = torch.tensor(number, dtype=torch.float64 if is_real else torch.int64)
            converted = held.to(torch.bool if dtype is bool_ else dtype.storage).item()
        # The engines round a float32 constant themselves, and the source keeps the digits that were written.
        number = float(number) if dtype is float32 else converted
    return lift(number, dtype)


def call(op: str, *args: Any, dtype: DType) -> Value:
    return Value(op, args, dtype, all(arg.per_row for arg in args if isinstance(arg, Value)))


def exact(op: str, *operands: Operand, dtype: DType | None = None) -> Value:
    """A function from GpSimd's closed list, in the dtype of the first operand that is a value."""
    kind = next(operand.dtype for operand in operands if isinstance(operand, Value))
    values = [lift(operand, kind) for operand in operands]
    if kind.is_float and op not in ("convert", "select"):
        kind = float32
        values = [lift(v.constant, kind) if v.op == "constant" else v.to(kind) for v in values]
    return call("tiles.exact", op, *values, dtype=dtype or kind)


def binary(op: str, x: Operand, y: Operand) -> Value:
    """The operands are both floats or of one dtype, or one is a number."""
    like = x if isinstance(x, Value) else y
    assert isinstance(like, Value)
    x, y = lift(x, like.dtype), lift(y, like.dtype)
    compares = op in COMPARISONS
    if x.dtype.is_float or y.dtype.is_float:
        return call(f"nl.{op}", x, y, dtype=bool_ if compares else float32)
    if x.dtype is bool_:
        return call(f"nl.{_ON_BOOLS.get(op, op)}", x, y, dtype=bool_)
    return exact(op, x, y, dtype=bool_ if compares else None)


def activation(op: str, x: Value) -> Value:
    """One of the Scalar engine's functions. The caller keeps x within its valid range."""
    return call(f"nl.{op}", x, dtype=float32)


def reciprocal(x: Value) -> Value:
    if x.op == "constant":
        return lift(math.copysign(math.inf, x.constant) if x.constant == 0 else 1 / x.constant, float32)
    return call("nl.reciprocal", x, dtype=float32)


def where(condition: Value, x: Operand, y: Operand) -> Value:
    kinds = {operand.dtype for operand in (x, y) if isinstance(operand, Value)}
    dtype = kinds.pop() if len(kinds) == 1 else float32
    x, y = lift(x, dtype), lift(y, dtype)
    if isinstance(condition.constant, int):
        return x if condition.constant else y
    if dtype is int64:
        return exact("select", x, y, condition)
    return call("nl.where", condition, x, y, dtype=dtype)


def is_nan(x: Value) -> Value:
    return x.ne(x)


def from_float8(stored: Value, kind: DType) -> Value:
    """The values of the bytes of an fp8 tensor."""
    return call("tiles.from_float8", stored, kind, dtype=float32)


def to_float8(x: Value, kind: DType) -> Value:
    """The bytes that hold x. A value that was only moved keeps its own."""
    if x.op == "tiles.from_float8" and x.args[1] is kind:
        return x.args[0]
    return call("tiles.to_float8", x if x.dtype.is_float else x.to(float32), kind, dtype=dtypes.uint8)


def column_index(dtype: DType) -> Value:
    """Each element's position in its row."""
    return Value(".column_index", (), dtype)


def product(routine: Callable[..., Any], *operands: Value, **keywords: Any) -> Value:
    """The tiles that a routine such as `tiles.matmul` leaves in PSUM. It reads its operands whole."""
    return Value("product", (routine, *operands), float32, keywords=keywords)

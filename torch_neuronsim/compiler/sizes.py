"""Sizes that stay symbolic until a call binds them."""

import functools
import math
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any, TypeAlias

import sympy
import torch

from .._torch import PythonPrinter

# An int where the size is fixed, which keeps static graphs clear of sympy's cost.
Size: TypeAlias = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def size_of(value: Any) -> Size:
    """A SymInt as a sympy expression, or as an int if it is one. Other values pass through."""
    if isinstance(value, SYMBOLIC):
        value = value.node.expr
    return int(value) if isinstance(value, sympy.Integer) else value


def hint_of(size: int | torch.SymInt) -> Any:
    """The value in the call being compiled, which adds no guard. None if it depends on a tensor's values."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def typical(size: Size, hints: Mapping[sympy.Symbol, Any]) -> int:
    """A value by which to order sizes: that in the call being compiled, with a few for what depends on data."""
    return (
        int(size.xreplace({s: hints.get(s, 8) for s in size.free_symbols}))
        if symbols_in([size])
        else int(size)
    )


def typical_of(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else typical(size_of(size), size.node.shape_env.backed_var_to_val)


def largest_value(size: int | torch.SymInt) -> int | None:
    """None if there is no bound."""
    upper = size if isinstance(size, int) else size_of(size.node.shape_env.bound_sympy(size.node.expr).upper)
    return upper if isinstance(upper, int) else None


def normalize(size: Size) -> Size:
    """A form in which equal polynomials compare equal."""
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    return size_of(sympy.expand(size))


def product(sizes: Iterable[Size]) -> Size:
    return normalize(math.prod(sizes))


def symbols_in(sizes: Iterable[Size]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols}


class _Printer(PythonPrinter):
    """PyTorch's own knows no fractions, which a lowering makes when it divides by a size."""

    def _print_Pow(self, expr: sympy.Expr) -> str:
        if expr.exp >= 0:
            return super()._print_Pow(expr)
        divisor = self._print(1 / expr)
        return (
            f"(1 / ({divisor}))" if expr.base.is_nonzero else f"(1 / ({divisor}) if {divisor} else math.inf)"
        )

    def _print_Rational(self, expr: sympy.Expr) -> str:
        return repr(float(expr))


@functools.lru_cache(maxsize=4096, typed=True)
def to_source(size: Size) -> str:
    """Python source, which may use the modules `math` and `torch`."""
    return _Printer().doprint(size) if isinstance(size, sympy.Basic) else repr(size)


@functools.lru_cache(maxsize=4096)
def _compiled(size: sympy.Basic) -> CodeType:
    return compile(to_source(size), "<size>", "eval")


class Bindings(dict[Size, Any]):
    """The values of symbols in one call. Indexing with any expression evaluates it, once."""

    def __init__(self, symbols: Mapping[str, Any]) -> None:
        self._names: dict[str, Any] = {"math": math, "torch": torch, **symbols}

    def __missing__(self, size: Size) -> Any:
        value = self[size] = eval(_compiled(size), self._names) if isinstance(size, sympy.Basic) else size
        return value

    def define(self, name: str, value: int) -> None:
        self._names[name] = value

    def extended(self, symbols: dict[str, Any]) -> "Bindings":
        return Bindings(self._names | symbols)

    def all(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple([size if type(size) is int else self[size] for size in sizes])

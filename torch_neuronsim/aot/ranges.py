"""Input sizes that may vary: from `dynamic_shapes=` to conditions, which are saved and checked at each call.

The n-th dynamic axis, counted through the inputs, is the symbol `axis(n)`.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .. import _torch
from .._torch.capturing import ConstantSource
from .._torch.capturing import size_functions as functions
from . import structure
from .specs import Spec

_FUNCTIONS = {
    function.__name__: function
    for module, names in (
        (sympy, "Add Mul Pow Eq Ne Lt Le Gt Ge And Or Not Abs floor ceiling"),
        (functions, "FloorDiv CleanDiv Mod PythonMod Max Min CeilToInt FloorToInt TruncToInt RoundToInt"),
        (functions, "IntTrueDiv FloatTrueDiv ToFloat PowByNatural FloatPow"),
    )
    for function in (getattr(module, name) for name in names.split())
}


def axis(number: int) -> sympy.Symbol:
    return sympy.Symbol(f"axis{number}", integer=True)


def dims_by_tensor(given: Any, names: Sequence[str], arguments: Sequence[Any]) -> list[dict[int, Any]]:
    """For each input tensor, the Dim of each axis that varies. `given` is as for `torch.export.export`."""
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"dynamic_shapes names {unknown}, and the inputs are {list(names)}.")
        given = [given.get(name) for name in names]
    return _dims(given, arguments)


def _dims(given: Any, item: Any) -> list[dict[int, Any]]:
    if given is None:
        return [{} for _ in structure.flatten(item)[0]]
    if isinstance(item, torch.Tensor) and isinstance(given, Mapping | list | tuple):
        dims = dict(given if isinstance(given, Mapping) else enumerate(given))
        if all(isinstance(n, int) and -item.dim() <= n < item.dim() for n in dims):
            return [dict(sorted((n % item.dim(), d) for n, d in dims.items() if _varies(d, item.shape[n])))]
    elif isinstance(item, Mapping) and isinstance(given, Mapping) and given.keys() <= item.keys():
        return [dims for key, part in item.items() for dims in _dims(given.get(key), part)]
    elif isinstance(item, list | tuple) and isinstance(given, list | tuple) and len(given) == len(item):
        return [dims for pair in zip(given, item, strict=True) for dims in _dims(*pair)]
    raise ValueError(
        f"dynamic_shapes has {given!r}, which does not match its input. Give one entry for each input, "
        "as in ({1: torch.export.Dim('length', max=512)},)."
    )


def _varies(dim: Any, size: int) -> bool:
    if dim is None or isinstance(dim, int) or dim == Dim.STATIC:
        return False
    if not isinstance(dim, Dim | type(Dim.AUTO)):
        raise ValueError(f"dynamic_shapes has {dim!r} for an axis; give a torch.export.Dim, or None.")
    return size > 1 or must_vary(dim)


def must_vary(dim: Any) -> bool:
    return getattr(dim, "type", None) != Dim.AUTO.type


def declared(dims: Sequence[Any]) -> list[sympy.Basic]:
    """The bounds of each Dim, and what ties together the axes that share one."""
    conditions, roots = [], dict[str, sympy.Expr]()
    for number, dim in enumerate(dims):
        size = axis(number)
        conditions.append(size >= max(dim.min or 1, 1))
        if isinstance(dim.max, int):
            conditions.append(size <= dim.max)
        if isinstance(dim, Dim):
            derive = getattr(dim, "fn", lambda root: root)
            start, step = derive(0), derive(1) - derive(0)
            name = getattr(dim, "root", dim).__name__
            root = roots.setdefault(name, functions.FloorDiv(size - start, step))
            conditions.append(sympy.Eq(size, step * root + start))
    return [each for each in conditions if each is not sympy.true]


def bound(sizes: Iterable[Any]) -> dict[sympy.Symbol, Any]:
    return {axis(number): sympy.sympify(size, strict=True) for number, size in enumerate(sizes)}


def first_unmet(conditions: Iterable[sympy.Basic], sizes: Iterable[int]) -> sympy.Basic | None:
    values = bound(sizes)
    return next((each for each in conditions if each.xreplace(values) is not sympy.true), None)


class _BranchingShapeEnv(ShapeEnv):
    """Notes each test of a size that Python outside PyTorch branches on.

    Guards do not tell of those that hold for all sizes but 1, which a symbol is taken never to be.
    """

    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self.branches: list[sympy.Basic] = []

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().evaluate_sym_node(sym_node, *args, **kwargs)
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") == type(sym_node).__module__:
            frame = frame.f_back
        caller = str(frame.f_back.f_globals.get("__name__"))
        if frame.f_code.co_name == "__bool__" and caller.partition(".")[0] != "torch":
            self.branches.append(sym_node.expr if result else sympy.Not(sym_node.expr))
        return result


class Symbols:
    """A fake mode in which the dynamic axes are symbols that meet the conditions. A size of 1 stays fixed."""

    def __init__(self, sizes: Sequence[int], conditions: Sequence[sympy.Basic]) -> None:
        self._env = _BranchingShapeEnv()
        self.mode = _torch.FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True, static_shapes=True)
        self._made = [
            self._env.create_symbol(size, ConstantSource(f"axis{n}"), DimDynamic.DYNAMIC)
            for n, size in enumerate(sizes)
        ]
        self.sizes = [self._env.create_symintnode(s, hint=n) for s, n in zip(self._made, sizes, strict=True)]
        for condition in conditions:
            self._env.evaluate_expr(condition.xreplace(bound(self._made)))

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return {made for made in self._made if made.is_Symbol}

    def assumed(self) -> list[sympy.Basic]:
        """The guards that tracing has added so far."""
        return self._on_axes(guard.expr for guard in self._env.guards)

    def branches(self) -> list[sympy.Basic]:
        """The outcome of each test of a size that the model's own Python has made so far."""
        return self._on_axes(dict.fromkeys(self._env.branches))

    def _on_axes(self, conditions: Iterable[sympy.Basic]) -> list[sympy.Basic]:
        axes = {made: axis(n) for n, made in enumerate(self._made) if made.is_Symbol}
        return [each.xreplace(axes) for each in conditions if set() < each.free_symbols <= axes.keys()]

    def fakes(self, specs: Iterable[Spec]) -> list[torch.Tensor]:
        sizes = iter(self.sizes)
        with self.mode:
            return [torch.empty(spec.shape_with(sizes), dtype=spec.dtype, device="cpu") for spec in specs]


def encode(expression: sympy.Basic) -> Any:
    if expression.is_Symbol:
        return ["axis", int(expression.name.removeprefix("axis"))]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if (name := type(expression).__name__) not in _FUNCTIONS:
        raise ValueError(f"The model needs {expression} of its sizes, which cannot be saved. Fix that axis.")
    return [name, *map(encode, expression.args)]


def decode(tree: Any) -> sympy.Basic:
    """Builds from a closed list of functions. sympy never sees a string, which it would evaluate."""
    match tree:
        case int() | float():
            return sympy.Number(tree)
        case ["axis", int(number)]:
            return axis(number)
        case [str(name), *operands] if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(decode, operands))
    raise ValueError(f"{tree!r} is no condition on sizes")

"""Guards that the compiler adds to Dynamo's, each with the pass that added it and why."""

from __future__ import annotations

import re
from typing import NamedTuple

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, StrictMinMaxConstraint

from .sizes import size_of, to_source

_UNEXPLAINED = "it used the value of a symbolic size without context.guard"


class Guard(NamedTuple):
    guard: str
    added_by: str
    reason: str


class Condition(NamedTuple):
    """A guard as an expression over symbols, which another compile of the same graph can add again."""

    expression: sympy.Basic
    added_by: str
    reason: str


class Guards:
    """What one graph's compile has assumed about sizes. A backward graph's are `closed` to additions."""

    def __init__(self, shape_env: ShapeEnv | None, closed: bool) -> None:
        self._env, self._closed = shape_env or ShapeEnv(), closed
        self._seen = len(self._env.guards)
        self.conditions: list[Condition] = []
        self.bounded = set() if closed else _bounded_by_user(self._env)

    def decide(self, condition: sympy.Basic, added_by: str, reason: str) -> bool:
        """The condition's truth at this call's sizes or, if it cannot be a guard, at every size."""
        known, symbols = self._env.bound_sympy(condition), condition.free_symbols
        unknowable = not symbols <= self._env.backed_var_to_val.keys()
        if known.is_singleton() or self._closed or unknowable or symbols & self.bounded:
            return bool(known.lower)
        self.attribute(added_by)
        holds = bool(self._env.evaluate_expr(condition))
        self.attribute(added_by, reason)
        return holds

    def attribute(self, added_by: str, reason: str = _UNEXPLAINED) -> None:
        """Record the guards that have appeared since the last call."""
        new, self._seen = self._env.guards[self._seen :], len(self._env.guards)
        self.conditions += [Condition(each.expr, added_by, reason) for each in new]

    def restore(self, conditions: list[Condition]) -> bool:
        """Add the guards of an earlier compile, if all of them hold at this call's sizes."""
        if any(each.expression.xreplace(self._env.backed_var_to_val) != sympy.true for each in conditions):
            return False
        for expression, added_by, reason in conditions:
            self._env.evaluate_expr(expression)
            self.attribute(added_by, reason)
        return True

    def sources(self, condition: Condition) -> dict[str, str]:
        """For each symbol's name, the Python by which Dynamo reads it from the frame."""
        found = {symbol: self._env.var_to_sources.get(symbol) for symbol in condition.expression.free_symbols}
        return {symbol.name: each[0].name if each else symbol.name for symbol, each in found.items()}

    def describe(self, condition: Condition) -> Guard:
        sources = self.sources(condition)
        text = re.sub(r"\w+", lambda word: sources.get(word[0], word[0]), to_source(condition.expression))
        return Guard(readable(text), condition.added_by, condition.reason)


def readable(source: str) -> str:
    """Dynamo's `L['x'].size()[1]` as `x.size()[1]`."""
    return re.sub(r"\bL\['(\w+)'\]", r"\1", source)


def _bounded_by_user(env: ShapeEnv) -> set[sympy.Symbol]:
    """Symbols that `mark_dynamic` gave bounds. Dynamo refuses any guard that narrows those."""
    return {
        symbol
        for tracked in env.tracked_fakes or ()
        for axis, constraint in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", None) or ())
        if isinstance(constraint, StrictMinMaxConstraint)
        for symbol in getattr(size_of(tracked.fake.shape[axis]), "free_symbols", ())
    }

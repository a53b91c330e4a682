"""What the functions of `nki.isa` share."""

from collections.abc import Callable, Sequence
from typing import Any

from ...kernel.builder import current
from ...machine.instruction import Instruction
from ...machine.isa.accumulator import STARTING, ReduceCmd
from ...machine.memory import View

# An operator is the function of that name, from `nki.language` or NumPy, or the name itself.
_Op = Callable[..., Any] | str
_Scalar = View | float
_Name = str | None
_Pattern = Sequence[Sequence[int]]

_SYNONYMS = {"max": "maximum", "amax": "maximum", "min": "minimum", "amin": "minimum", "absolute": "abs"}
_SYNONYMS |= {"sum": "add", "prod": "multiply"}


def _op(op: _Op | None) -> Any:
    name = getattr(op, "__name__", op)
    return _SYNONYMS.get(name, name)  # type: ignore[arg-type]


def _emit(instruction: Instruction, name: _Name = None) -> Instruction:
    if name:
        current().named[name].append(instruction)
    return current().emit(instruction)


def _emit_reducing(instruction: Any, name: _Name = None) -> Instruction:
    """Emit an instruction with the accumulator that its `reduce_cmd` and `reduce_res` ask for."""
    command = instruction.reduce_cmd
    if command != ReduceCmd.idle or getattr(instruction, "reduce_res", None):
        current().use_accumulator(instruction, resets=command in STARTING)
    return _emit(instruction, name)

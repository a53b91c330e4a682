"""A user's registers, and the loops that they steer.

A register is one integer in SBUF, so it can offset a DMA as any tile does. A loop reads its count through HBM.
"""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from ..kernel.builder import current
from ..machine.control import Affine, Assumption
from ..machine.dtypes import int32
from ..machine.instruction import require
from ..machine.isa.gpsimd import GpsimdFunction
from ..machine.memory import Memory, View, new_tile

_WHILE = re.compile(r"\s*while\s*\(?[\w.]+\)?\s*:")


class VirtualRegister:
    """32 bits whose value is known only as the kernel runs. `while register:` is a loop on the core."""

    def __init__(self, state: Any = None, frozen: bool = False) -> None:
        self._tile, self.is_read = new_tile((1, 1), int32, Memory.SBUF, "a register"), False
        if state is not None:
            self.assign(state)

    @property
    def tile(self) -> View:
        self.is_read = True
        return self._tile

    def assign(self, value: int | View | VirtualRegister) -> None:
        current().assign(self._tile, _one_element(value) if isinstance(value, View) else _operand(value))

    def store(self, dst: View) -> None:
        current().assign(_one_element(dst), self.tile)

    def __bool__(self) -> bool:
        """Python asks before the body and again after it, so the body is traced once."""
        frame, waiting = sys._getframe(1), current().open_whiles
        if waiting and waiting[-1].place == (frame, frame.f_lineno):
            waiting.pop().close(self)
            return False
        if not _WHILE.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
            raise TypeError(
                "a register has no value while the kernel is traced; use `while register:` or nl.while_loop"
            )
        waiting.append(_While(self, frame))
        return True


def _one_element(view: View) -> View:
    require(view.size == 1, f"a register holds one element, and this tensor has shape {view.shape}; slice it")
    return view.ap([(1, 1), (1, 1)] if view.memory is Memory.HBM else [(view.pitch, 1), (1, 1)])


def _operand(value: int | VirtualRegister) -> View | int:
    require(isinstance(value, int | VirtualRegister), f"{value!r} is neither an integer nor a register")
    return value.tile if isinstance(value, VirtualRegister) else value


def _computed(op: str, x: View | int, y: View | int) -> View:
    result = new_tile((1, 1), int32, Memory.SBUF)
    current().emit(GpsimdFunction(result, op, x, y))
    return result


def _read(tile: View, into: Affine | None = None) -> Affine:
    builder = current()
    builder.assign(word := builder.new_scratch((1, 1), int32), tile)
    return builder.read(word, into=into)


def _one_turn(frame: FrameType) -> Assumption:
    return Assumption((1,), f"that the loop at {frame.f_code.co_filename}:{frame.f_lineno} runs once")


class _While:
    def __init__(self, condition: VirtualRegister, frame: FrameType) -> None:
        self.place, self._body = (frame, frame.f_lineno), ExitStack()
        self._flag = _read(_computed("not_equal", condition.tile, 0))
        self._body.enter_context(current().loop(lambda counter: counter + self._flag, _one_turn(frame)))

    def close(self, condition: VirtualRegister) -> None:
        _read(_computed("not_equal", condition.tile, 0), into=self._flag)
        self._body.close()


def repeat_while(
    init: VirtualRegister, body: Callable[[VirtualRegister], VirtualRegister], caller: FrameType
) -> None:
    condition = VirtualRegister(init)
    loop = _While(condition, caller)
    condition.assign(body(condition))
    loop.close(condition)


@contextmanager
def counted_loop(start: Any, stop: Any, step: int, caller: FrameType) -> Iterator[VirtualRegister]:
    require(isinstance(step, int) and step > 0, f"step is {step!r}; give a positive integer")
    first, last, builder = _operand(start), _operand(stop), current()
    turns: Affine | int
    if isinstance(first, int) and isinstance(last, int):
        turns, assumption = len(range(first, last, step)), None
    else:
        span = last if first == 0 else _computed("subtract", last, first)
        span = span if step == 1 else _computed("floor_divide", _computed("add", span, step - 1), step)
        turns, assumption = _read(span), _one_turn(caller)  # type: ignore[arg-type]
    index = VirtualRegister(start)
    with builder.loop(turns, assumption):
        yield index
        if index.is_read:
            builder.emit(GpsimdFunction(index.tile, "add", index.tile, step))

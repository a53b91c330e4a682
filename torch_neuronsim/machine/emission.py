"""The builder of the kernel being traced, as views and instructions see it."""

from contextvars import ContextVar
from typing import Any, Protocol

from .errors import ProgramError


class Emitter(Protocol):
    def assign(self, dst: Any, value: Any) -> None:
        """Emit what copies a view, or a number, into the view `dst`."""

    def keep_in_order(self, *instructions: Any) -> None: ...


active: ContextVar[Emitter] = ContextVar("emitter")


def current() -> Emitter:
    try:
        return active.get()
    except LookupError:
        raise ProgramError(
            "the kernel language is used outside a kernel; put it in a function under @nki.jit"
        ) from None

"""The functions of `nki.isa` for registers."""

from ...machine.memory import View
from .._registers import VirtualRegister
from ._common import _Name


def register_alloc(x: int | View | None = None, name: _Name = None) -> VirtualRegister:
    return VirtualRegister(x)


def register_move(dst: VirtualRegister, src: int | VirtualRegister, name: _Name = None) -> None:
    dst.assign(src)


def register_load(dst: VirtualRegister, src: View, name: _Name = None) -> None:
    dst.assign(src)


def register_store(dst: View, src: VirtualRegister, name: _Name = None) -> None:
    src.store(dst)

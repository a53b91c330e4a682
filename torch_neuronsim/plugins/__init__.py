"""Finds the plugins, and gathers their answers into what one compile uses."""

from .discovery import guard_open_blocks
from .toolchain import Toolchain

__all__ = ["Toolchain", "guard_open_blocks"]

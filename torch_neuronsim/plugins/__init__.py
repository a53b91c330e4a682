"""Finds the plugins, and gathers their answers into what one compile uses."""

from .toolchain import Toolchain

__all__ = ["Toolchain"]

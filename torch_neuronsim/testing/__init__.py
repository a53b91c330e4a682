"""Assertions for the authors of plugins and the owners of models. pytest's `neuronsim` fixture is this module."""

from .compiled import Compiled, compile
from .conformance import check_pass

__all__ = ["Compiled", "check_pass", "compile"]

"""The language's context: the current target, and what launches a kernel."""

import importlib
from types import ModuleType

from ..kernel import builder
from ..machine.targets import Target


def frontend() -> ModuleType:
    """What runs a kernel, or puts it in a graph. It needs the compiler, which itself runs kernels of this language."""
    return importlib.import_module("...frontend.kernels.launch", __name__)


def target() -> Target:
    """That of the kernel being traced, or outside one the default."""
    return builder.current().target if builder.is_building() else frontend().default_target()

"""The functions that a graph may call on sizes and scalars, by the names that files know them by."""

import math
import operator
from typing import Any

import torch

FUNCTIONS: dict[str, Any] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in (
        (math, dir(math)),
        (torch, [name for name in dir(torch) if name.startswith(("sym_", "_sym_"))]),
        (
            operator,
            ("getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"),
        ),
        (operator, ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "not_", "lshift", "rshift")),
    )
    for name in names
    if not name.startswith("__") and callable(getattr(module, name))
} | {"round": round}
NAMES = {function: name for name, function in FUNCTIONS.items()}

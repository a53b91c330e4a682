"""The instruction budget, which stops a runaway loop in a user's kernel long before the limit on instructions.

The trip count of a Python loop cannot be known ahead, but a kernel's progress through its tensors can be watched.
Each instruction spends from the budget, and each new part of a tensor refills some, never past its full size.
"""

import math
import os
from collections.abc import Hashable

from ..machine.memory import View
from . import limits

_VARIABLE = "NEURONSIM_LONG_KERNELS"


class InstructionBudget:
    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._full = math.inf if os.environ.get(_VARIABLE) == "1" else limits.INSTRUCTION_BUDGET
        self._left = self._full
        self._reached: set[Hashable] = set()

    def reach(self, tensor: Hashable, part: View, whole: View) -> None:
        """A whole tensor is worth twice the limit, so a kernel within it may go unevenly or use only a half."""
        if (place := (tensor, part.offset)) not in self._reached:
            self._reached.add(place)
            share = part.size / max(1, whole.size)
            self._left = min(self._full, self._left + 2 * share * limits.MAX_INSTRUCTIONS)

    def spend(self, instructions: int) -> None:
        self._left -= instructions
        if self._left < 0:
            raise limits.LimitError(
                f"{self._kernel} has written more than {self._full:,} instructions with little or no progress "
                f"through its tensors, and at that pace would pass the simulator's limit of "
                f"{limits.MAX_INSTRUCTIONS:,}; check the bounds of its loops, or use larger tiles. If it does "
                f"end within the limit, set {_VARIABLE}=1"
            )

"""The state of attention's online softmax."""

from __future__ import annotations

from typing import NamedTuple

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.memory import View

from .matrix import Matrix


class Softmax(NamedTuple):
    """Some rows, as far as the keys so far: minus their largest score, the sum of weights, and the weighted values."""

    shift: View
    total: View
    result: View

    def after(self, earlier: Softmax | None, is_last: bool) -> Softmax:
        """This one with the keys before it, to whose sums it is added in place. Its shift already covers them."""
        if earlier is None:
            return self if is_last else self._replace(result=nl.copy(self.result))
        _, total, result = earlier
        decay = nl.ndarray(self.shift.shape, nl.float32)
        nisa.activation(decay, nl.exp, earlier.shift, self.shift, -1.0)
        nisa.tensor_scalar(total, total, nl.multiply, decay, op1=nl.add, operand1=self.total)
        nisa.scalar_tensor_tensor(result, result, nl.multiply, decay, nl.add, self.result)
        return earlier._replace(shift=self.shift)

    def take_shift(self, later: Softmax) -> None:
        nisa.tensor_copy(self.shift, later.shift)

    def store(self, out: View | None, log_sum: View | None, rows: range) -> None:
        # The largest weight is 1, so a smaller total means that the row is fully masked.
        total, width = nl.maximum(self.total, 1.0), self.result.shape[1]
        if out:
            normalised = nl.multiply(self.result, nl.reciprocal(total), dtype=out.dtype)
            Matrix.of(out, width).store(rows, range(width), normalised)
        if log_sum:
            Matrix.of(log_sum, 1).store(rows, range(1), nl.subtract(nl.log(total), self.shift))


# A row with no key to attend to keeps this finite shift, so its weights are zero and not NaN.
NO_SHIFT = nl.float32.largest

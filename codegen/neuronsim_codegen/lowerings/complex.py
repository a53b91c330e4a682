"""Complex numbers, as pairs of floats along the last axis."""

from torch.fx import Node

from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.machine.dtypes import float32

from ..expression import Value
from .registry import reduction


def _last_two(node: Node) -> list[int]:
    return [-2, -1][-graph.value(node).dim() :]


# It takes whole rows, as a scan does, so that no tile parts a pair and no DMA has to.
@reduction(primitives.complex_mul, axes=_last_two)
def complex_mul(z: Value, w: Value | None, conjugates: bool) -> Value:
    return Value(".complex_product", (z, w, conjugates), float32)

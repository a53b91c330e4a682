"""The Scalar engine: a multiply, an add and a nonlinear function, in one pass."""

from dataclasses import dataclass

import torch

from .. import dtypes
from ..instruction import (
    MIN_INTERVAL,
    ON_CHIP,
    Engine,
    Generators,
    Instruction,
    Meaning,
    reads,
    require,
    require_same_extent,
    require_scalar,
    writes,
)
from ..memory import View
from ..operators import ACTIVATIONS
from ..targets import Target
from .vector import along, as_scalar, shaped


@dataclass(eq=False, repr=False)
class Activation(Instruction):
    """dst = op(data * scale + bias). If `reduce_res` is given, it gets each partition's sum of those."""

    name = "activation"
    engines = (Engine.scalar,)

    dst: View = writes(ON_CHIP)
    op: str = "copy"
    data: View = reads(ON_CHIP, None)
    bias: View | float | None = reads(ON_CHIP, None)
    scale: View | float = reads(ON_CHIP, 1.0)
    reduce_op: str | None = None
    reduce_res: View | None = writes(ON_CHIP, None)

    def check(self, target: Target) -> None:
        require(self.op in ACTIVATIONS, f"there is no activation {self.op!r}; there are {list(ACTIVATIONS)}")
        require_same_extent(self.dst, self.data)
        for scalar in (self.bias, self.scale, self.reduce_res):
            require_scalar(scalar, self.dst)
        if target.generation < 3 and self.bias is not None:
            require(isinstance(self.bias, View), f"on {target.name} a bias is a [P, 1] tile, not a constant")
            require(self.op != "reciprocal", f"on {target.name} reciprocal takes no bias")
        require(
            self.reduce_op == (None if self.reduce_res is None else "add"), "reduce_res needs reduce_op=add"
        )

    def cycles(self, target: Target) -> float:
        return max(MIN_INTERVAL, self.dst.free_size) + (0 if self.reduce_res is None else MIN_INTERVAL)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        function, scale, bias = ACTIVATIONS[self.op], as_scalar(self.scale), as_scalar(self.bias)
        scaled, biased = isinstance(self.scale, View) or self.scale != 1, self.bias is not None
        kinds = {role.name: view.dtype for role, view in self.operands()}

        def activate(dst: torch.Tensor, *tensors: torch.Tensor) -> None:
            given = dict(zip(kinds, (dst, *tensors), strict=True))

            def column(name: str, constant: torch.Tensor | None) -> torch.Tensor:
                return along(dtypes.widen(given[name], kinds[name]), dst) if constant is None else constant

            direct = kinds["dst"] is dtypes.float32
            out = dst if direct else torch.empty(dst.shape, dtype=torch.float32)
            x = shaped(dtypes.widen(given["data"], kinds["data"]), dst)
            if scaled:
                x = torch.mul(x, column("scale", scale), out=out)
            if biased:
                x = torch.add(x, column("bias", bias), out=out)
            function(x, out=out)
            if not direct:
                dtypes.narrow(dst, out, kinds["dst"], generators.rounding)
            if "reduce_res" in given:
                total = shaped(out.flatten(1).sum(1, keepdim=True), given["reduce_res"])
                dtypes.narrow(given["reduce_res"], total, kinds["reduce_res"], generators.rounding)

        return activate

"""Refuses a random number that tracing would draw once, and that every step would then reuse."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.proxy import TraceError

from .. import _torch
from .._torch.training import TorchDispatchMode

aten = torch.ops.aten


class RandomDraws(TorchDispatchMode):
    """Follows the tensors that random ops make while it is on, and all that is computed from them."""

    def __init__(self) -> None:
        super().__init__()
        # By the `id` of their storage, which views share.
        self._drawn: dict[int, Any] = {}
        self._uniform: list[torch.UntypedStorage] = []

    def refuse(self, value: Any) -> None:
        if self._is_drawn(value):
            raise TraceError(
                "The code around the model's layers uses a random number, which would be the same at every step. "
                "Draw it in a submodule, or with an op that takes an input, such as torch.rand_like(x)."
            )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in op.tags:
            self.refuse(args)
        result = op(*args, **kwargs or {})
        # LayerDrop at a rate of 0 asks whether `rand([]) < 0`, which never holds.
        if op is aten.lt.Scalar and _storages(args) == self._uniform and args[1] <= 0:
            return result
        if torch.Tag.nondeterministic_seeded in op.tags or self._is_drawn((args, kwargs)):
            self._drawn |= {id(storage): storage for storage in _storages(result)}
            if not op.is_view:
                self._uniform = _storages(result) if op is aten.rand.default else []
        return result

    def _is_drawn(self, values: Any) -> bool:
        return bool(self._drawn) and any(id(storage) in self._drawn for storage in _storages(values))


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (x for x in _torch.tree_leaves(values) if isinstance(x, Tensor))
    return [x.untyped_storage() for x in tensors if x.layout is torch.strided]

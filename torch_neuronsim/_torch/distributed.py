"""PyTorch's private names for collectives."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.fx.node import _side_effectful_functions

c10d = torch.ops._c10d_functional


def ranks_of_group(group: Any) -> list[int]:
    """For a process group, or the name that a graph has for one."""
    return dist.get_process_group_ranks(_resolve_process_group(group) if isinstance(group, str) else group)


@contextmanager
def without_side_effects(ops: Collection[Any]) -> Iterator[None]:
    """Undoes `torch.fx.has_side_effect` inside the block."""
    _side_effectful_functions.difference_update(ops)
    try:
        yield
    finally:
        _side_effectful_functions.update(ops)

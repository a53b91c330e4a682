"""PyTorch's private names for collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

c10d = torch.ops._c10d_functional


def ranks_of_group(group: Any) -> list[int]:
    """For a process group, or the name that a graph has for one."""
    return dist.get_process_group_ranks(_resolve_process_group(group) if isinstance(group, str) else group)

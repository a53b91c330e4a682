"""PyTorch's private names for collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group

c10d = torch.ops._c10d_functional


def ranks_of_group(group: Any) -> list[int]:
    """For a process group, or the name that a graph has for one."""
    resolved = _resolve_process_group(GroupName(group)) if isinstance(group, str) else group
    return dist.get_process_group_ranks(resolved)


def pose_as(rank: int, world_size: int) -> None:
    """Open a process group that has no other process behind it."""
    # Importing this registers the backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())

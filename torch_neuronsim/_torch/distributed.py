"""PyTorch's private names for collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group

c10d = torch.ops._c10d_functional
POSING = "posing"


def ranks_of_group(group: Any) -> list[int]:
    """For a process group, or the name that a graph has for one."""
    resolved = _resolve_process_group(GroupName(group)) if isinstance(group, str) else group
    return dist.get_process_group_ranks(resolved)


class _Unjoined(dist.ProcessGroup):
    """A group whose other ranks do not exist. PyTorch's fake one would make up their values."""

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        return None

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            f"This process only poses as one of {self.size()} ranks, so torch.distributed has no one to exchange "
            "tensors with. Use the mappings of the parallel layers, or start the script with torchrun."
        )

    allreduce = allreduce_coalesced = broadcast = reduce = gather = scatter = send = recv = _refuse
    allgather = _allgather_base = allgather_into_tensor_coalesced = all_gather_single = _refuse
    reduce_scatter = _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single = _refuse
    alltoall = alltoall_base = all_to_all_single = _refuse

    def getBackendName(self) -> str:
        return POSING

    # PyTorch keeps a group's name in its backends, and this group has none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name


def _posing_group(store: dist.Store, rank: int, size: int, timeout: Any) -> Any:
    return _Unjoined(rank, size) if size > 1 else FakeProcessGroup._create_internal(rank, size)  # type: ignore[call-arg]


def pose_as(rank: int, world_size: int) -> None:
    """Open a process group that has no other process behind it."""
    if POSING not in dist.Backend.backend_list:
        dist.Backend.register_backend(POSING, _posing_group, devices=["cpu"])
    dist.init_process_group(POSING, rank=rank, world_size=world_size, store=dist.HashStore())

"""The fabric of a process that is one rank of torch.distributed's world."""

import torch
import torch.distributed as dist

from ..machine.errors import ProgramError
from ..machine.fabric import Groups, combined, own_group
from . import channels, processes


class ProcessFabric:
    @property
    def rank(self) -> int:
        return dist.get_rank()

    def exchange(self, kind: str, op: str, values: torch.Tensor, groups: Groups) -> torch.Tensor:
        group = own_group(groups)
        if max(group) >= dist.get_world_size():
            raise ProgramError(f"an {kind} needs rank {max(group)}, in a world of {dist.get_world_size()}")
        parts = processes.gather(f"{kind} ({op})", {self.rank: values}, group)
        return combined(kind, op, parts)[group.index(self.rank)]

    def send(self, data: torch.Tensor, peer: int, channel: int) -> None:
        # The channel holds what it is given until the step ends, and the tensor itself may die at once.
        channels.post(data.clone(), peer, channel)


def if_joined() -> ProcessFabric | None:
    return ProcessFabric() if processes.are_joined() else None

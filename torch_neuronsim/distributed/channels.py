"""Ordered channels of bytes between processes, on torch.distributed. Sending does not wait for the receiver."""

import torch
import torch.distributed as dist

from . import processes

# Above the tags of a script's own sends, and below those of collectives.
_FIRST_TAG = 1 << 29

_under_way: list[tuple[int, dist.Work]] = []


def post(data: torch.Tensor, peer: int, channel: int) -> None:
    with processes.reaching(peer, "a send"):
        _under_way.append((peer, dist.isend(data, peer, tag=_FIRST_TAG + channel)))  # type: ignore[arg-type]


def take(nbytes: int, peer: int, channel: int, purpose: str) -> torch.Tensor:
    """What was posted next. Its size must be known."""
    data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    with processes.reaching(peer, purpose):
        dist.irecv(data, peer, tag=_FIRST_TAG + channel).wait(processes.timeout())  # type: ignore[union-attr]
    return data


def settle() -> None:
    """Wait until all that was posted has been taken."""
    try:
        for peer, work in _under_way:
            with processes.reaching(peer, "a send"):
                work.wait(processes.timeout())
    finally:
        _under_way.clear()

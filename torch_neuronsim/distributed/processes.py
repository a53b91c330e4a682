"""Reaching ranks in other processes, through torch.distributed. No wait here lasts longer than `timeout()`."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ..machine.errors import ProgramError, RankError

_TIMEOUT_VARIABLE = "NEURONSIM_RANK_TIMEOUT"
_DEFAULT_TIMEOUT = timedelta(minutes=5)
_SIGNATURE_BYTES = 512
# Far above the tags of a script's own sends.
_FIRST_TAG = 1 << 30
_TAGS_A_RANK = 1 << 15


def are_joined() -> bool:
    """Whether there is a process group that moves data. One that only poses as a world does not."""
    return dist.is_available() and dist.is_initialized() and dist.get_backend() != "posing"


def join() -> bool:
    """Set up the process group if a launcher such as torchrun has described one. Says whether there is one."""
    if (
        not dist.is_initialized()
        and {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    ):
        dist.init_process_group("gloo", timeout=timeout())
    return are_joined()


def timeout(given: timedelta | None = None) -> timedelta:
    """The variable's seconds, or else a timeout that the script gave `init_process_group`, or else the default."""
    if text := os.environ.get(_TIMEOUT_VARIABLE):
        if not text.replace(".", "", 1).isdecimal() or float(text) < 0.001:
            raise ValueError(f"{_TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}")
        return timedelta(seconds=float(text))
    if given is None and are_joined():
        given = dist.group.WORLD.get_group_store().timeout  # type: ignore[union-attr]
    return _DEFAULT_TIMEOUT if given in (None, dist.constants.default_pg_timeout) else given


@contextmanager
def reaching(peer: int, purpose: str) -> Iterator[None]:
    """Turns a failure of torch.distributed inside the block into an error that names the other process."""
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            f"Process {dist.get_rank()} could not reach process {peer} for {purpose}. That one has died, is "
            f"waiting elsewhere, or is more than {timeout().total_seconds():g} s behind. Look at its output; "
            f"if it is only slow, set {_TIMEOUT_VARIABLE} to more seconds."
        ) from error


def gather(
    signature: str,
    own: Mapping[int, torch.Tensor],
    group: Sequence[int],
    hosts: Mapping[int, int] | None = None,
) -> list[torch.Tensor]:
    """The tensor of every rank in the group, given this process's. Without `hosts`, a rank is a process.

    Signatures are compared before any tensor moves, since gloo aborts on a message of another size. Sends between
    pairs need no process group for each set of ranks, which a compiled graph would have no moment to make.
    """
    here, members = [rank for rank in group if rank in own], dict[int, list[int]]()
    if len(here) == len(group):
        return [own[rank] for rank in group]
    for rank in group:
        if rank not in own:
            members.setdefault(hosts[rank] if hosts else rank, []).append(rank)
    like = own[here[0]]
    signature = f"{signature} of {like.dtype}{list(like.shape)} among ranks {list(group)}"
    header = torch.frombuffer(
        bytearray(signature.encode()[:_SIGNATURE_BYTES].ljust(_SIGNATURE_BYTES)), dtype=torch.uint8
    )
    headers = {peer: torch.empty_like(header) for peer in members}
    _swap(header, headers, here[0], members, signature)
    for peer, theirs in headers.items():
        if not torch.equal(theirs, header):
            raise ProgramError(
                f"rank {here[0]} is at {signature}, and rank {members[peer][0]} at "
                f"{bytes(theirs.tolist()).decode(errors='replace').strip()}; "
                "every rank of a group must run the same collectives in the same order"
            )
    received = {peer: like.new_empty((len(ranks), *like.shape)) for peer, ranks in members.items()}
    if like.numel():
        _swap(torch.stack([own[rank] for rank in here]).contiguous(), received, here[0], members, signature)
    parts = {
        rank: x for peer, ranks in members.items() for rank, x in zip(ranks, received[peer], strict=True)
    }
    return [own[rank] if rank in own else parts[rank] for rank in group]


def gather_from_all(signature: str, own: torch.Tensor) -> list[torch.Tensor]:
    return gather(signature, {dist.get_rank(): own}, range(dist.get_world_size()))


def find_hosts(local: range, world_size: int) -> dict[int, int]:
    """The process of each rank of a model. All processes ask together; successive ones may hold replicas."""
    claims = gather_from_all("the first call of a model", torch.tensor([local.start, local.stop]))
    hosts: dict[int, int] = {}
    for process, claim in enumerate(claims):
        ranks = dict.fromkeys(range(*claim.tolist()), process)
        if hosts.keys() & ranks.keys():
            break
        hosts |= ranks
        if hosts.keys() == set(range(world_size)):
            if process >= dist.get_rank():
                return hosts
            hosts = {}
    raise ProgramError(
        f"the processes hold the ranks {[list(range(*claim.tolist())) for claim in claims]}, which do not make up "
        f"a world of {world_size}; give each its own start_rank and local_ranks_size"
    )


def _swap(
    out: torch.Tensor,
    into: Mapping[int, torch.Tensor],
    rank: int,
    members: Mapping[int, list[int]],
    purpose: str,
) -> None:
    deadline, pending = time.monotonic() + timeout().total_seconds(), []
    for peer, (other, *_) in members.items():
        # A rank is at one collective at a time, so a tag for each pair keeps a process's threads apart.
        tag = _FIRST_TAG + min(rank, other) * _TAGS_A_RANK + max(rank, other)
        with reaching(peer, purpose):
            pending += [(peer, dist.irecv(into[peer], peer, tag=tag)), (peer, dist.isend(out, peer, tag=tag))]
    for peer, work in pending:
        with reaching(peer, purpose):
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))  # type: ignore[union-attr]

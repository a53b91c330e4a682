"""How ZeRO-1 cuts a parameter, and the state that goes with it, into a slice for each replica."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..parallel.base import padded_to


def padded(x: Tensor, count: int) -> Tensor:
    """With rows of zeros, so that `count` divides their number."""
    x = torch.atleast_1d(x)
    return padded_to(x, 0, len(x) + -len(x) % count)


def shard_of(x: Tensor, place: int, count: int) -> Tensor:
    return padded(x, count).tensor_split(count)[place]


def reshard(states: Sequence[Mapping[str, Any]], place: int, count: int) -> dict[str, Any]:
    """The state dict of one of `count` replicas, from those of all of another number."""
    first = states[0]

    def reshard_entry(number: int, pieces: list[Any]) -> Any:
        if not isinstance(pieces[0], Tensor) or pieces[0].dim() == 0:
            return pieces[0]
        whole, shape = torch.cat(pieces), first["shape_info"][number] or [1]
        if whole.shape != padded(torch.empty(shape, device="meta"), len(states)).shape:
            raise ValueError(
                f"This optimizer's state is not element by element, so it loads only on {len(states)} replicas"
            )
        return shard_of(whole[: shape[0]], place, count).clone()

    return {
        **first,
        "base_state": {
            n: {name: reshard_entry(n, [each["base_state"][n][name] for each in states]) for name in state}
            for n, state in first["base_state"].items()
        },
        "sharded_master_weights": {
            n: reshard_entry(n, [each["sharded_master_weights"][n] for each in states])
            for n in first["sharded_master_weights"]
        },
        "slice": [place, count],
    }

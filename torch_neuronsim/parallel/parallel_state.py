"""AWS's functions for setting up the grid of ranks, and for asking about it."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .grid import Grid, grid, optional_grid, swap_grid


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    skip_collective_init: bool = False,
    lnc_size: int = 1,
    mesh_only: bool = False,
) -> Grid | None:
    """Cut the world of torch.distributed into groups. With `mesh_only`, return the cut and set nothing up."""
    if not dist.is_initialized():
        raise AssertionError(
            "torch.distributed is not initialized. Call init_process_group first, or use NxDParallelState(...)."
        )
    new = Grid.of(
        dist.get_world_size(),
        dist.get_rank(),
        tensor_model_parallel_size,
        pipeline_model_parallel_size,
        context_parallel_size,
        expert_model_parallel_size,
    )
    if mesh_only:
        return new
    new.open_process_groups()
    swap_grid(new)
    return None


def model_parallel_is_initialized() -> bool:
    return optional_grid() is not None


def destroy_model_parallel() -> None:
    swap_grid(None)


def _getters(
    axis: str,
) -> tuple[Callable[[], int], Callable[[], int], Callable[..., Any], Callable[[], list[list[int]]]]:
    """AWS's four getters for one axis of the grid."""

    def size() -> int:
        return grid().axes[axis].size

    def rank() -> int:
        return grid().place(axis)

    def group(as_list: bool = False) -> Any:
        if as_list:
            return replica_groups()
        # The world of one that a layer sets up leaves torch.distributed alone.
        return grid().process_groups[axis] if grid().process_groups else dist.ProcessGroup(0, 1)  # type: ignore[call-arg]

    def replica_groups() -> list[list[int]]:
        return grid().axes[axis].as_lists()

    return size, rank, group, replica_groups


(
    get_tensor_model_parallel_size,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_replica_groups,
) = _getters("tensor")
(
    get_pipeline_model_parallel_size,
    get_pipeline_model_parallel_rank,
    get_pipeline_model_parallel_group,
    get_pipeline_model_parallel_replica_groups,
) = _getters("pipeline")
(
    get_data_parallel_size,
    get_data_parallel_rank,
    get_data_parallel_group,
    get_data_parallel_replica_groups,
) = _getters("data")
(
    get_context_model_parallel_size,
    get_context_model_parallel_rank,
    get_context_model_parallel_group,
    get_context_model_parallel_replica_groups,
) = _getters("context")
(
    get_expert_model_parallel_size,
    get_expert_model_parallel_rank,
    get_expert_model_parallel_group,
    get_expert_model_parallel_replica_groups,
) = _getters("expert")


def _rank_at_offset(axis: str, steps: int) -> int:
    groups, rank = grid().axes[axis], grid().rank
    return groups.members(rank)[(groups.place(rank) + steps) % groups.size]


def get_tensor_model_parallel_src_rank() -> int:
    return _rank_at_offset("tensor", -get_tensor_model_parallel_rank())


def get_data_parallel_src_rank() -> int:
    return _rank_at_offset("data", -get_data_parallel_rank())


def get_pipeline_model_parallel_next_rank() -> int:
    return _rank_at_offset("pipeline", 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    return _rank_at_offset("pipeline", -1)


def rmsg(msg: object) -> str:
    """The message, after this process's ranks."""
    own = optional_grid()
    if own is None:
        return f"[rank_{dist.get_rank() if dist.is_initialized() else 0}] {msg}"
    pp, tp, dp = (own.place(axis) for axis in ("pipeline", "tensor", "data"))
    return f"[rank_{own.rank}_pp{pp}_tp{tp}_dp{dp}] {msg}"


__all__ = ["rmsg"]
__all__ += [name for name in dir() if "_parallel" in name]

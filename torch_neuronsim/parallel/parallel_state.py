"""Which rank this process is, and how the world is cut for tensor, pipeline, data and other parallelism."""

import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from ..machine import processes
from .groups import Groups


@dataclass
class Grid:
    world_size: int
    rank: int
    axes: dict[str, Groups]
    lnc_size: int = 1
    initializes_weights: bool = True
    process_groups: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(
        world_size: int, rank: int, tensor: int = 1, pipeline: int = 1, context: int = 1, expert: int = 1
    ) -> "Grid":
        """Ranks lie row-major as [pipeline, data, context, tensor]. Experts subdivide the middle two."""
        sizes = {"tensor": tensor, "pipeline": pipeline, "context": context, "expert": expert}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"The {name}-parallel size must be 1 or more, not {size}")
        tensor, pipeline, context, expert = (min(size, world_size) for size in sizes.values())
        for name, size in (("context", context), ("expert", expert)):
            if world_size % (tensor * pipeline * size):
                raise RuntimeError(
                    f"The world size ({world_size}) is not divisible by the product of the tensor ({tensor}), "
                    f"pipeline ({pipeline}) and {name} ({size}) parallel sizes"
                )
        data = world_size // (tensor * pipeline * context)
        axes = {
            "tensor": Groups.strided(world_size, tensor),
            "context": Groups.strided(world_size, context, tensor),
            "expert": Groups.strided(world_size, expert, tensor),
            "data": Groups.strided(world_size, data, tensor * context),
            "pipeline": Groups.strided(world_size, pipeline, tensor * context * data),
        }
        return Grid(world_size, rank, axes)

    def place(self, axis: str) -> int:
        return self.axes[axis].place(self.rank)

    def open_process_groups(self) -> None:
        opened = {}
        for groups in dict.fromkeys(self.axes.values()):
            own, _ = dist.new_subgroups_by_enumeration(groups.as_lists(), timeout=processes.timeout())
            opened[groups], _groups_behind[id(own)] = own, groups
            weakref.finalize(own, _groups_behind.pop, id(own), None)
        self.process_groups = {name: opened[groups] for name, groups in self.axes.items()}


_grid: Grid | None = None
# By `id`, because that is the one use of a process group for which Dynamo adds a guard.
_groups_behind: dict[int, Groups] = {}


def grid() -> Grid:
    if _grid is None:
        raise AssertionError(
            "Model parallelism is not initialized. Enter NxDParallelState(...), or call initialize_model_parallel()."
        )
    return _grid


def swap_grid(new: Grid | None) -> Grid | None:
    global _grid
    old, _grid = _grid, new
    return old


def grid_for_layer() -> Grid:
    if _grid is None:
        warnings.warn(
            "Model parallelism is not initialized, so this layer sets up a world of one rank. "
            "To shard it, build it inside NxDParallelState(...).",
            stacklevel=4,
        )
        swap_grid(Grid.of(1, 0))
    return grid()


def groups_of(process_group: Any) -> Groups:
    """All the groups of which this is one. `None` stands for the tensor-parallel group."""
    if process_group is None:
        return grid().axes["tensor"]
    if isinstance(process_group, Groups):
        return process_group
    if id(process_group) in _groups_behind:
        return _groups_behind[id(process_group)]
    if process_group.size() == 1:
        return Groups.strided(grid().world_size, 1)
    members, world_size = dist.get_process_group_ranks(process_group), dist.get_world_size()
    stride = members[1] - members[0]
    groups = Groups.strided(world_size, len(members), stride)
    if world_size % (stride * len(members)) or members not in groups.as_lists():
        raise ValueError(
            f"One graph serves all ranks, so groups like {members} must tile the world of {world_size}; "
            "use evenly spaced ranks"
        )
    return groups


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
    new.lnc_size = lnc_size
    if mesh_only:
        return new
    new.open_process_groups()
    swap_grid(new)
    return None


def model_parallel_is_initialized() -> bool:
    return _grid is not None


def destroy_model_parallel() -> None:
    swap_grid(None)


def _getters(axis: str) -> tuple[Any, Any, Any, Any]:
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


def _neighbour(axis: str, steps: int) -> int:
    groups, rank = grid().axes[axis], grid().rank
    return groups.members(rank)[(groups.place(rank) + steps) % groups.size]


def get_tensor_model_parallel_src_rank() -> int:
    return _neighbour("tensor", -get_tensor_model_parallel_rank())


def get_data_parallel_src_rank() -> int:
    return _neighbour("data", -get_data_parallel_rank())


def get_pipeline_model_parallel_next_rank() -> int:
    return _neighbour("pipeline", 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    return _neighbour("pipeline", -1)


def rmsg(msg: object) -> str:
    """The message, after this process's ranks."""
    if _grid is None:
        return f"[rank_{dist.get_rank() if dist.is_initialized() else 0}] {msg}"
    pp, tp, dp = (_grid.place(axis) for axis in ("pipeline", "tensor", "data"))
    return f"[rank_{_grid.rank}_pp{pp}_tp{tp}_dp{dp}] {msg}"

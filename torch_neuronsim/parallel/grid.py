"""Which rank this process is, and how the world is cut for tensor, pipeline, data and other parallelism."""

import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from ..distributed import processes
from .groups import Groups


@dataclass
class Grid:
    world_size: int
    rank: int
    axes: dict[str, Groups]
    initializes_weights: bool = True
    process_groups: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(
        world_size: int, rank: int, tensor: int = 1, pipeline: int = 1, context: int = 1, expert: int = 1
    ) -> "Grid":
        """Ranks lie row-major as [pipeline, data, context, tensor]. Experts subdivide the middle two."""
        if not 0 <= rank < world_size:
            raise ValueError(f"A world of {world_size} has no rank {rank}; pass 0 <= rank < world_size")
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

    @property
    def replicas(self) -> Groups:
        """The ranks that hold the same weights: the data and context axes together."""
        size = self.axes["data"].size * self.axes["context"].size
        return Groups.strided(self.world_size, size, self.axes["tensor"].size)

    def open_process_groups(self) -> None:
        opened = {}
        for groups in dict.fromkeys(self.axes.values()):
            own, _ = dist.new_subgroups_by_enumeration(groups.as_lists(), timeout=processes.timeout())
            opened[groups], _groups_by_process_group[id(own)] = own, groups
            weakref.finalize(own, _groups_by_process_group.pop, id(own), None)
        self.process_groups = {name: opened[groups] for name, groups in self.axes.items()}


_grid: Grid | None = None
# By `id`, because that is the one use of a process group for which Dynamo adds a guard.
_groups_by_process_group: dict[int, Groups] = {}


def optional_grid() -> Grid | None:
    return _grid


def grid(error: type[Exception] = AssertionError) -> Grid:
    """AWS's classes differ in the `error` that they raise when there is no parallel state."""
    if _grid is None:
        raise error(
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
    if id(process_group) in _groups_by_process_group:
        return _groups_by_process_group[id(process_group)]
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

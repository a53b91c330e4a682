"""A world cut into equal groups, as plain data: it outlives its process group, and can be copied and traced."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..machine import fabric


@dataclass(frozen=True)
class Groups:
    """`ranks` lists all the groups one after another, `size` ranks each."""

    ranks: tuple[int, ...]
    size: int
    # What graphs are given. Dynamo would look at each rank of a large world.
    abbreviated: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "abbreviated", tuple(fabric.abbreviated(self.ranks)))

    @staticmethod
    def strided(world_size: int, size: int, stride: int = 1) -> "Groups":
        """Groups whose members lie `stride` apart: one axis of a row-major grid."""
        firsts = [rank for rank in range(world_size) if rank // stride % size == 0]
        return Groups(tuple([first + step * stride for first in firsts for step in range(size)]), size)

    @staticmethod
    def listed(groups: Sequence[Sequence[int]]) -> "Groups":
        ranks = tuple([rank for group in groups for rank in group])
        if len({len(group) for group in groups}) > 1 or len(set(ranks)) < len(ranks):
            raise ValueError(f"Groups must be of one size and have no rank in common, unlike {groups}")
        return Groups(ranks, len(groups[0]))

    def as_lists(self) -> list[list[int]]:
        return [list(self.ranks[start : start + self.size]) for start in range(0, len(self.ranks), self.size)]

    def place(self, rank: int) -> int:
        """A rank's index within its group."""
        return 0 if self.size == 1 else self.ranks.index(rank % len(self.ranks)) % self.size

    def members(self, rank: int) -> list[int]:
        return self.as_lists()[self.ranks.index(rank) // self.size]

    def reordered(self, places: Sequence[int] | None) -> "Groups":
        """The same groups, with member `i` of each moved to `places[i]`."""
        if places is None:
            return self
        if sorted(places) != list(range(self.size)):
            raise ValueError(f"rank_ordering must hold each of 0 to {self.size - 1} once, not {list(places)}")
        order = sorted(range(self.size), key=places.__getitem__)
        return replace(self, ranks=tuple(group[member] for group in self.as_lists() for member in order))

    def subdivided(self, size: int) -> "Groups":
        """Each group split round-robin into groups of `size`."""
        order = Groups.strided(self.size, size, self.size // size).ranks
        return Groups(tuple(group[member] for group in self.as_lists() for member in order), size)

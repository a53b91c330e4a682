"""The counters of the timeline. Saved profiles hold them too, so this module imports neither torch nor the machine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

ENGINES = ("tensor", "vector", "scalar", "gpsimd", "dma")


class Work(NamedTuple):
    """What adds up over instructions. Busy times are summed over cores.

    A saved profile lists the fields in this order, so a change to them is a new version of its format.
    """

    instructions: int = 0
    matmul_flops: int = 0
    hbm_read_bytes: int = 0
    hbm_write_bytes: int = 0
    collective_ps: int = 0
    tensor_ps: int = 0
    vector_ps: int = 0
    scalar_ps: int = 0
    gpsimd_ps: int = 0
    dma_ps: int = 0

    @classmethod
    def total(cls, parts: Iterable[Work]) -> Work:
        return cls(*map(sum, zip(*parts, strict=True)))

    def times(self, factor: int) -> Work:
        return Work(*(factor * amount for amount in self))

    @property
    def active_ps(self) -> dict[str, int]:
        return {engine: getattr(self, f"{engine}_ps") for engine in ENGINES}

    @property
    def hbm_bytes(self) -> int:
        return self.hbm_read_bytes + self.hbm_write_bytes

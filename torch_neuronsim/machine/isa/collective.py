"""Collectives. A collective core drives the DMA engines between the HBM of the ranks in a group."""

from dataclasses import dataclass

import torch

from .. import dtypes, fabric, links
from ..instruction import HBM, SBUF, Engine, Generators, Instruction, Meaning, reads, require, writes
from ..memory import View
from ..targets import Target
from .dma import Transfer
from .gpsimd import GPSIMD_SETUP_CYCLES


class LinkTransfer(Transfer):
    """A transfer between ranks, whose time is that of its stages on the links."""

    def _stages(self, target: Target) -> list[links.Stage]:
        raise NotImplementedError

    def transfer_ns(self, target: Target) -> float:
        return sum(stage.transfer_ns for stage in self._stages(target))

    def latency_ns(self, target: Target) -> float:
        return super().latency_ns(target) + sum(stage.latency_ns for stage in self._stages(target))


@dataclass(eq=False, repr=False)
class Collective(LinkTransfer):
    """dst = the all_reduce, all_gather, reduce_scatter or all_to_all of src over this rank's group, summed in fp32."""

    name = "collective"

    dst: View = writes(HBM)
    src: View = reads(HBM)
    kind: str = "all_reduce"
    op: str = "add"
    groups: fabric.Groups = ((0,),)

    def ends(self) -> tuple[View, View]:
        return self.dst, self.src

    def check(self, target: Target) -> None:
        target.check_ranks(max(map(max, self.groups)) + 1)
        count, (dst, src) = len(self.groups[0]), self.ends()
        expected = {
            "all_reduce": src.size,
            "all_to_all": src.size,
            "all_gather": src.size * count,
            "reduce_scatter": src.size / count,
        }
        require(dst.size == expected.get(self.kind), f"{self.kind} of {src.size} elements does not fill dst")
        require(self.op in fabric.COMBINE, f"{self.op!r} is not one of {list(fabric.COMBINE)}")
        require(
            dst.is_contiguous() and src.is_contiguous() and dst.dtype is src.dtype,
            "both must be dense and alike",
        )

    def _stages(self, target: Target) -> list[links.Stage]:
        """An all-reduce is a reduce-scatter and then an all-gather."""
        nbytes = max(self.dst.size, self.src.size) * self.src.dtype.itemsize
        return links.stages(nbytes, self.groups[0], target) * (2 if self.kind == "all_reduce" else 1)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        def exchange(dst: torch.Tensor, src: torch.Tensor) -> None:
            result = (
                fabric.current().exchange(self.kind, self.op, src.reshape(-1), self.groups).view(dst.shape)
            )
            if result.dtype is dst.dtype:
                dst.copy_(result)
            else:
                dtypes.narrow(dst, result, self.dst.dtype)

        return exchange


@dataclass(eq=False, repr=False)
class RankId(Instruction):
    """Fill dst with this rank's place in its group."""

    name = "rank_id"
    engines = (Engine.gpsimd,)

    dst: View = writes(SBUF)
    groups: fabric.Groups = ((0,),)

    def cycles(self, target: Target) -> float:
        return GPSIMD_SETUP_CYCLES + self.dst.free_size

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return lambda dst: dst.fill_(fabric.own_group(self.groups).index(fabric.current().rank))

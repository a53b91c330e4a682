"""Collectives. A collective core drives the DMA engines between the HBM of the ranks in a group."""

import math
from dataclasses import dataclass

import torch

from .. import dtypes, fabric
from ..instruction import HBM, SBUF, Engine, Generators, Instruction, Meaning, reads, require, writes
from ..memory import View
from ..targets import Target
from .dma import Transfer
from .gpsimd import GPSIMD_SETUP_CYCLES


@dataclass(eq=False, repr=False)
class Collective(Transfer):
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
            dst.is_contiguous and src.is_contiguous and dst.dtype is src.dtype, "both must be dense and alike"
        )

    def _stages(self, target: Target) -> list[tuple[int, float, float]]:
        """Within an instance and then between instances: how many take part, a hop's time, and bytes a ns."""
        group, per_instance = self.groups[0], target.instance_cores // target.cores
        instances = len({rank // per_instance for rank in group})
        local = len(group) // instances
        # All of an instance's groups share its network.
        network = target.network_bytes_per_ns * local / per_instance
        link = target.link_bytes_per_ns * target.cores * target.link_efficiency
        return [(local, target.link_hop_ns, link), (instances, target.network_hop_ns, network)]

    @property
    def _passes(self) -> int:
        """An all-reduce is a reduce-scatter and then an all-gather."""
        return 2 if self.kind == "all_reduce" else 1

    def transfer_ns(self, target: Target) -> float:
        nbytes = max(self.dst.size, self.src.size) * self.src.dtype.itemsize
        return self._passes * sum(
            nbytes * (count - 1) / count / rate for count, _, rate in self._stages(target)
        )

    def latency_ns(self, target: Target) -> float:
        """By recursive doubling and halving."""
        hops = sum(math.ceil(math.log2(count)) * hop for count, hop, _ in self._stages(target))
        return super().latency_ns(target) + self._passes * hops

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

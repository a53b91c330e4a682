"""Point-to-point transfers, which carry activations and gradients between the stages of a pipeline."""

from dataclasses import dataclass

from .. import messages
from ..instruction import HBM, Generators, Meaning, reads, require
from ..memory import View
from ..targets import Target
from .dma import Transfer


@dataclass(eq=False, repr=False)
class Send(Transfer):
    """Write src into the HBM of rank `peer`, after all that `rank` has sent on the same channel."""

    name = "send"

    src: View = reads(HBM)
    rank: int = 0
    peer: int = 0
    channel: int = 0

    def check(self, target: Target) -> None:
        require(self.src.is_contiguous(), "src must be dense")

    def hbm_bytes(self) -> tuple[int, int]:
        return self.src.size * self.src.dtype.itemsize, 0

    def _leaves_instance(self, target: Target) -> bool:
        ranks = target.instance_cores // target.cores
        return self.rank // ranks != self.peer // ranks

    def transfer_ns(self, target: Target) -> float:
        """The ranks of an instance send at the same time, and so share its network."""
        network = target.network_bytes_per_ns / target.instance_cores
        link = target.link_bytes_per_ns * target.link_efficiency
        return self.hbm_bytes()[0] / (target.cores * (network if self._leaves_instance(target) else link))

    def latency_ns(self, target: Target) -> float:
        hop_ns = target.network_hop_ns if self._leaves_instance(target) else target.link_hop_ns
        return super().latency_ns(target) + hop_ns

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return lambda src: messages.post(src, self.peer, self.channel)

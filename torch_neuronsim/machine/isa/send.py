"""Point-to-point transfers, which carry activations and gradients between the stages of a pipeline."""

from dataclasses import dataclass

from .. import messages
from ..instruction import HBM, Generators, Meaning, reads, require
from ..memory import View
from ..targets import Target
from .collective import stages_of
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
        require(self.src.is_contiguous, "src must be dense")

    def hbm_bytes(self) -> tuple[int, int]:
        return self.src.size * self.src.dtype.itemsize, 0

    def _hop(self, target: Target) -> tuple[int, float, float]:
        """The link within an instance, or the network if the two ranks share none."""
        return max(stages_of((self.rank, self.peer), target))

    def transfer_ns(self, target: Target) -> float:
        _, _, bytes_per_ns = self._hop(target)
        return self.hbm_bytes()[0] / bytes_per_ns

    def latency_ns(self, target: Target) -> float:
        _, hop_ns, _ = self._hop(target)
        return super().latency_ns(target) + hop_ns

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return lambda src: messages.post(src, self.peer, self.channel)

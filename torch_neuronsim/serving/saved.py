"""What a saved `NxDModel` holds. The envelope, with its version and checksum, is `aot.archive`'s."""

from __future__ import annotations

from typing import NamedTuple

from ..aot import archive
from ..aot.executable import Executable
from ..aot.specs import Checkpoints
from .artifacts import Hlo, Metaneff
from .buckets import Bucket
from .signature import ModelParamInfo

KIND = "NxDModel"


class Contents(NamedTuple):
    world_size: int
    start_rank: int
    local_ranks_size: int
    parameters: list[ModelParamInfo]
    buckets: dict[str, Bucket]
    as_stored: set[str]
    # For each local rank. The state is what a script's own initializer gave, since its code is not saved.
    weights: Checkpoints | None
    initial_state: Checkpoints | None

    def of_ranks(self, ranks: range) -> tuple[Checkpoints | None, Checkpoints | None]:
        """The weights and the initial state of these ranks."""
        first, end = ranks.start - self.start_rank, ranks.stop - self.start_rank
        if (self.weights or self.initial_state) and not 0 <= first < end <= self.local_ranks_size:
            raise AssertionError(
                f"The file holds tensors for {self.local_ranks_size} ranks from rank {self.start_rank} on, "
                f"and ranks {list(ranks)} were asked for."
            )
        return self.weights and self.weights[first:end], self.initial_state and self.initial_state[first:end]

    def to_bytes(self) -> bytes:
        buckets = {
            key: (
                each.executable.to_bytes(),
                each.metaneff.skipped_weights,
                each.metaneff.written_parameters,
                each.metaneff.traced_state,
            )
            for key, each in self.buckets.items()
        }
        plain = {"buckets": buckets, "as_stored": sorted(self.as_stored)}
        return archive.pack(KIND, self._asdict() | plain)

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Contents:
        with archive.unpacked(data, KIND, name) as fields:
            buckets = {}
            for key, (neff, skipped, written, *rest) in fields["buckets"].items():
                executable = Executable.from_bytes(neff, f"its bucket {key!r}")
                graph = executable.captured
                # Version 1 has no values from the trace.
                metaneff = Metaneff.of(graph, skipped, written, dict(*rest))
                buckets[key] = Bucket(Hlo(graph), metaneff, executable)
            parameters = [ModelParamInfo(*each) for each in fields["parameters"]]
            return cls(**fields)._replace(
                parameters=parameters, buckets=buckets, as_stored=set(fields["as_stored"])
            )
